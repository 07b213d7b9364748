"""Holds launchers, process groups, the mpu, collectives and index arithmetic."""
