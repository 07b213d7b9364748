"""Picks the plan of each pass of a running job. It may import `measuring`, `costs` and `search`."""
