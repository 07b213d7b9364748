"""The training command: `deepspeed --module deepspeed_alst.train`."""
