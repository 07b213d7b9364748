"""accelerate, the transformers Trainer, and TRL. It may import `runtime` and all above."""
