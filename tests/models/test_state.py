"""What was learned about a model is learned again when the model changes."""

import pytest
from torch import nn

from deepspeed_alst.models.state import FindingsCache
from tests.harness import build, tiny

CHANGES = {
    "nothing": lambda mlp: None,
    "a hook": lambda mlp: mlp.register_forward_hook(print),
    "a backward hook": lambda mlp: mlp.register_full_backward_hook(print),
    "a forward": lambda mlp: setattr(mlp, "forward", print),
    "a child": lambda mlp: mlp.add_module("up_proj", nn.Linear(1, 1)),
    "a weight": lambda mlp: setattr(mlp.up_proj, "weight", nn.Parameter(mlp.up_proj.weight.clone())),
    "the mode": lambda mlp: mlp.train(not mlp.training),
    "a dropout rate": lambda mlp: setattr(mlp, "dropout", 0.5),
    "the dtype": lambda mlp: mlp.bfloat16(),
    "the trained weights": lambda mlp: mlp.up_proj.weight.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_finding_lasts_until_the_model_changes(change):
    model = build(tiny(layers=1))
    cache = FindingsCache()
    cache.current(model).get("question", lambda: "old")
    CHANGES[change](model.model.layers[0].mlp)
    assert cache.current(model).get("question", lambda: "new") == ("old" if change == "nothing" else "new")
