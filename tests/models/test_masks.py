"""A model's mask function must agree with the description that stands in for it."""

import pytest
import torch
from transformers.masking_utils import sliding_window_causal_mask_function

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.models.intercept.masks import overlay_error


@pytest.mark.parametrize(
    ("window", "described", "refused"),
    [
        (4, 4, False),
        (0, 0, False),
        (4, 5, True),
        (4, None, True),
        (5000, None, True),  # This window is longer than the shard.
    ],
)
def test_a_window_must_be_the_described_one(window, described, refused):
    options = {"q_length": 9, "batch_size": 1, "device": "cpu"}
    options["mask_function"] = sliding_window_causal_mask_function(window)
    assert bool(overlay_error(MaskSpec(window=described), options, torch.arange(9)[None])) == refused
