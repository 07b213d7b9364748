"""This package joins a model to a DeepSpeed engine: `prepare`, the guard against NaN, and per-token results."""
