"""Holds the maths of mixers: passing a state along a sharded sequence, by recurrence or by convolution."""
