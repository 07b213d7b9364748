"""The real Triton kernels of flash-linear-attention, mamba-ssm and Liger-Kernel run in Triton's interpreter.

Two ranks train a tiny model on them in fp32, and its updates are compared with plain transformers on the CPU.
"""

import contextlib
import copy
import sys
from unittest import mock

import pytest
import triton
from triton.runtime.interpreter import InterpretedFunction

from deepspeed_alst.recurrence import tuning
from deepspeed_alst.verifier.ranks import Ranks
from mock_h100.packages import import_mamba_without_its_extension
from mock_h100.triton_tuning import take_first_configs
from mock_h100.values import Values
from tests.harness import assert_close, batch, build, ds_config, oracle, since, start_engine, tiny, train, weights

MODELS = {
    "delta rule": lambda: tiny("qwen3_next", layer_types=["linear_attention", "full_attention"]),
    "Mamba-2": lambda: tiny("mamba2", 1, n_groups=1, chunk_size=16, state_size=16),
    "Liger": tiny,
}


class Counter(int):
    """A `Counter` is a loop index in the interpreter. Kernels convert indices with `.to`, which a plain int lacks."""

    def to(self, dtype):
        return self


def _keeping_its_type(name):
    def operation(self, other):
        result = getattr(int, name)(self, other)
        return result if result is NotImplemented else Counter(result)

    return operation


for _name in ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__floordiv__", "__mod__"):
    setattr(Counter, _name, _keeping_its_type(_name))


def _updates(name):
    import_mamba_without_its_extension()
    plain = build(MODELS[name]())
    rows = batch(documents=[3, 26, 11])
    take_first_configs()
    for module_name, module in sys.modules.items():
        if module_name.startswith("fla.ops."):
            module.range = lambda *bounds: [Counter(index) for index in range(*bounds)]
    model = copy.deepcopy(plain)
    start = weights(plain)
    expected = oracle(plain, [[rows]])[0]
    if name == "Liger":
        from liger_kernel.ops import rms_norm
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        rms_norm.rsqrt = lambda values: triton.language.rsqrt(values)  # The interpreter lacks CUDA's libdevice.
        apply_liger_kernel_to_llama(model=model, swiglu=False)  # The interpreter cannot cast its float argument.
    spy = mock.patch.object(InterpretedFunction, "run", autospec=True, side_effect=InterpretedFunction.run)
    with Values(), mock.patch.object(tuning, "_call_every_form"), spy as launch:
        train(start_engine(model, ds_config(2, 2, tiled_mlp=12, tiled_loss=64)), [rows])
        assert_close(since(start, model), expected, 1e-3)
    return {call.args[0].fn.__name__ for call in launch.call_args_list}


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("delta rule", "chunk_gated_delta_rule_bwd"), ("Mamba-2", "_state_passing_bwd"), ("Liger", "_rms_norm_backward")],
)
def test_updates_on_the_real_kernels(monkeypatch, name, kernel):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with contextlib.closing(Ranks(2, cuda=True)) as ranks:
        launched = ranks.run(_updates, name, timeout=500)[0]
    assert any(function.startswith(kernel) for function in launched), launched
