"""The `deepspeed-alst` command."""
