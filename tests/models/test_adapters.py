"""PEFT's adapters train exactly, or are refused by name."""

import functools

import peft
import pytest
import torch

from tests.harness import batch, fails_everywhere, matches_oracle, tiny, with_lora
from tests.models.helpers import extended, own_loss, planned_config


def with_adapter(model, config_name, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, getattr(peft, config_name)(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_adapters_on_other_weights_pass_the_check(ranks, family, options):
    adapt = functools.partial(with_lora, **options)
    ranks(2).run(matches_oracle, [batch(length=13)], model=tiny(family), adapt=adapt)


@pytest.mark.parametrize("family", ["opt", extended("ctrl"), extended("gemma2")])
def test_frozen_mlps_pass_gradients_on(ranks, family):
    """In a frozen MLP with a ReLU, no weight gradient shows the trace that the GEMM before the ReLU is needed."""
    adapt = functools.partial(with_lora, target_modules=["q_proj", "v_proj", "Wq", "Wv"])
    batches = [batch(2, 9), batch(1, seed=1, documents=[9, 6])]
    ranks(2).run(matches_oracle, batches, model=tiny(family), adapt=adapt)


def test_a_learned_prompt_predicts_each_row_s_first_label(ranks):
    adapt = functools.partial(with_adapter, config_name="PromptTuningConfig", num_virtual_tokens=3)
    batches = [batch(2), batch(2, seed=1, labelled=[0, 5])]
    ranks(2).run(matches_oracle, batches, planned_config(), adapt=adapt, loss=own_loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "activated LoRA"),
        ({"velora_config": {"init_type": "batch_average"}}, "averages over tokens"),
    ],
)
def test_loras_that_depend_on_other_tokens_are_refused(ranks, options, message):
    fails_everywhere(ranks(2), message, matches_oracle, [batch()], adapt=functools.partial(with_lora, **options))


@pytest.mark.parametrize(
    ("config_name", "options", "message"),
    [
        ("AdaLoraConfig", {"total_step": 9}, "orth_reg_weight to 0"),
        ("PrefixTuningConfig", {"num_virtual_tokens": 3}, "is a prefix"),
        ("AdaptionPromptConfig", {"adapter_len": 2, "adapter_layers": 1}, "is an adaption prompt"),
    ],
)
def test_other_adapters_are_refused_by_name(ranks, config_name, options, message):
    adapt = functools.partial(with_adapter, config_name=config_name, **options)
    fails_everywhere(ranks(2), message, matches_oracle, [batch()], adapt=adapt)
