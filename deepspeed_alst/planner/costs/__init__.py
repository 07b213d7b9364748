"""Gives the memory and time of any plan at any length, by formula. It may import `measuring`."""
