"""Runs a module many times while ZeRO sees one call."""
