"""Gives the answers of `deepspeed-alst plan`. It may import `measuring`, `costs` and `search`."""
