"""The estimate of a tower's memory, against what the plain tower takes."""

import pytest
import torch

from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.measuring.ledger import Ledger
from tests.vision import vlm

IMAGES = 4
PATCH_SIZE = 14
SIDE_IN_PATCHES = 16
SIDE_IN_PIXELS = SIDE_IN_PATCHES * PATCH_SIZE
PATCHES = IMAGES * SIDE_IN_PATCHES**2


def build_model(family):
    if "qwen" in family:
        shape = {"depth": 4, "num_heads": 2, "window_size": 8 * PATCH_SIZE}
    else:
        shape = {"num_hidden_layers": 4, "num_attention_heads": 2, "image_size": SIDE_IN_PIXELS}
    return vlm(family, 3, hidden_size=128, intermediate_size=512, patch_size=PATCH_SIZE, **shape)


def encoder_inputs(model, dtype):
    if "qwen" not in model.config.model_type:
        return [torch.ones(IMAGES, 3, SIDE_IN_PIXELS, SIDE_IN_PIXELS, dtype=dtype)]
    values_per_patch = 3 * model.config.vision_config.temporal_patch_size * PATCH_SIZE**2
    grids = torch.tensor([[1, SIDE_IN_PATCHES, SIDE_IN_PATCHES]] * IMAGES)
    return [torch.ones(PATCHES, values_per_patch, dtype=dtype), grids]


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_the_estimate_errs_high_by_a_bounded_factor(family, attention, dtype):
    model = build_model(family).to(dtype).train()
    model.set_attn_implementation(attention)
    tower = Tower.of(model)
    with Ledger("cpu") as ledger:
        inputs = encoder_inputs(model, dtype)
        features = torch.cat(list(tower.encoder("image")(*inputs).pooler_output))
        graph_bytes = ledger.live
        features.sum().backward()
    estimate = tower.estimate_memory(PATCHES, largest=SIDE_IN_PATCHES**2, tokens=len(features))
    assert 1 <= estimate.graph / graph_bytes <= 4
    assert 1 <= (estimate.fixed + PATCHES * estimate.per_patch) / ledger.peak <= 4
