"""The estimate of a tower's memory, against what the plain tower takes."""

import pytest
import torch

from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.ledger import Ledger
from tests.vision import vlm

IMAGES, SIDE, PATCH = 4, 16, 14  # SIDE is in patches.
SQUARE = {"num_hidden_layers": 4, "num_attention_heads": 2, "image_size": SIDE * PATCH}
GRID = {"depth": 4, "num_heads": 2, "window_size": 8 * PATCH}


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_the_estimate_errs_high_by_a_bounded_factor(family, attention, dtype):
    shape, patches = GRID if "qwen" in family else SQUARE, IMAGES * SIDE**2
    model = vlm(family, 3, hidden_size=128, intermediate_size=512, patch_size=PATCH, **shape).to(dtype).train()
    model.set_attn_implementation(attention)
    tower = Tower.of(model)
    with Ledger("cpu") as ledger:
        if shape is GRID:
            values = 3 * model.config.vision_config.temporal_patch_size * PATCH**2
            inputs = torch.ones(patches, values, dtype=dtype), torch.tensor([[1, SIDE, SIDE]] * IMAGES)
        else:
            inputs = (torch.ones(IMAGES, 3, SIDE * PATCH, SIDE * PATCH, dtype=dtype),)
        features = torch.cat(list(tower.encoder("image")(*inputs).pooler_output))
        graph = ledger.live
        features.sum().backward()
    need = tower.need(patches, SIDE**2, len(features))
    assert 1 <= need.graph / graph <= 4
    assert 1 <= (need.fixed + patches * need.per_patch) / ledger.peak <= 4
