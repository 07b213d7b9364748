"""This package makes accelerate, the transformers Trainer and TRL treat each replica as one device."""
