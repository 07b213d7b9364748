"""Finds the fastest plan that fits. It may import `measuring` and `costs`."""
