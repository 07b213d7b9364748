"""What several of the tests of models share."""

import pytest

from tests.harness import batch, ds_config

DOWN_PROJECTION = "model.layers.1.mlp.down_proj"


def extended(*values, **options):
    """Returns a case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.extended, **options)


def planned_config(size=2, stage=0, **section):
    """Returns a config that pins no tiles, so the planner chooses them as it does for a user."""
    return {**ds_config(size, stage), "sequence_parallel": {"size": size, **section}}


def loss_on_one_row(model):
    return model(**batch(1, 23)).loss


def own_loss(model, batches):
    """Returns the model's own loss on a step of one batch, for the oracle."""
    return model(**batches[0], use_cache=False).loss


def change_output(model, module_name, function):
    """Hooks `function` onto the output of a module, and returns the hook's handle."""
    return model.get_submodule(module_name).register_forward_hook(lambda module, args, output: function(output))
