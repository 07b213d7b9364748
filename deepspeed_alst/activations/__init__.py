"""Says what each decoder layer keeps for backward, and where it waits until then."""
