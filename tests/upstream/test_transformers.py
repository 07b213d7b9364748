"""What we assume of the private names of transformers and accelerate."""

import inspect

import accelerate
import pytest
import torch
import transformers

from deepspeed_alst.upstream import transformers as upstream
from tests.harness import batch, build, tiny
from tests.vision import vlm


def test_attn_implementation_internal():
    model, seen = build(tiny()), []

    def attention(module, q, *args, **kwargs):
        seen.append(module)
        return q.transpose(1, 2), None

    transformers.AttentionInterface.register("contract", attention)
    with upstream.with_attention(model.config, "contract"):
        model(**batch())
    model(**batch())
    assert len(seen) == 2


def test_loss_function():
    model = build(tiny())
    with upstream.with_loss_function(model, lambda **options: torch.tensor(77.0)):
        assert model(**batch()).loss == 77
    assert upstream.custom_loss_function(model) is None
    model.loss_function = print
    assert upstream.custom_loss_function(model) is print


def test_generate_s_options_override_the_model_s_and_the_rest_goes_to_the_model():
    model = build(tiny())
    model.generation_config.update(do_sample=True, top_k=7, temperature=0.5)
    config, for_model = upstream.effective_generation_config(model, None, {"top_k": 3, "pixel_values": 1})
    assert (config.top_k, config.temperature, for_model) == (3, 0.5, {"pixel_values": 1})
    assert model.generation_config.top_k == 7


def test_can_set_attn_implementation():
    assert upstream.uses_attention_interface(transformers.LlamaForCausalLM)
    assert not upstream.uses_attention_interface(transformers.BloomForCausalLM)


def test_active_collector():
    model, seen = build(tiny()), []
    model.model.norm.register_forward_pre_hook(lambda *args: seen.append(dict(upstream.active_recordings())))
    model(**batch(), output_hidden_states=True)
    assert len(seen[0]["hidden_states"]) == 3 and not upstream.active_recordings()
    with upstream.recording_into(mine := {"hidden_states": []}):
        assert upstream.active_recordings() is mine


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (transformers.Trainer, "_get_num_items_in_batch", ["batch_samples", "device"]),
        (transformers.Trainer, "_track_num_input_tokens", ["inputs"]),
        (transformers.Trainer, "_prepare_input", ["data"]),
        (transformers.Trainer, "get_tp_size", []),
        (accelerate.Accelerator, "_prepare_deepspeed", ["args"]),
        (accelerate.Accelerator, "_prepare_device_mesh", []),
        (accelerate.Accelerator, "prepare_data_loader", ["data_loader", "device_placement", "slice_fn_for_dispatch"]),
    ],
)
def test_methods_that_we_replace_are_called(owner, name, parameters):
    assert list(inspect.signature(getattr(owner, name)).parameters)[1:] == parameters
    assert f"self.{name}(" in inspect.getsource(inspect.getmodule(owner))


def test_the_hooks_that_a_tower_gets():
    model = vlm("llava")
    tower = model.model.vision_tower
    upstream.install_recording_hooks(tower)
    before = [dict(part._forward_hooks) for part in tower.modules()]
    model.model.get_image_features(torch.ones(1, 3, 16, 16))
    assert any(before) and before == [dict(part._forward_hooks) for part in tower.modules()]
    model.gradient_checkpointing_enable()
    assert any(map(upstream.is_input_gradient_hook, tower.get_input_embeddings()._forward_hooks.values()))
