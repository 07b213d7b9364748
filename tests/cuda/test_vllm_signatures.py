"""The stand-ins for vLLM have the names and signatures of its own source, which is read and never imported."""

import ast
import dataclasses
import inspect
import sys
from pathlib import Path

import pytest

from tests.integrations import vllm_stand_ins as stand_ins

VLLM = Path(sys.prefix) / "vllm/vllm"


def definition(file, *names):
    node = ast.parse((VLLM / file).read_text())
    for name in names:
        node = [child for child in node.body if getattr(child, "name", None) == name][-1]  # Overloads come first.
    return node


def fields_of(file, name):
    return {child.target.id for child in definition(file, name).body if isinstance(child, ast.AnnAssign)}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        *(
            ("entrypoints/llm.py", f"LLM.{name}")
            for name in vars(stand_ins.LLM)
            if name[0] != "_" and name != "sampler"
        ),
        ("entrypoints/llm.py", "LLM.__init__"),
        ("utils/network_utils.py", "get_ip"),
        ("distributed/weight_transfer/nccl_common.py", "trainer_init"),
        ("distributed/weight_transfer/packed_tensor.py", "packed_nccl_broadcast_producer"),
    ],
)
def test_a_call_that_a_stand_in_takes_fits_the_real_function(file, name):
    real = definition(file, *name.split(".")).args
    stand_in = stand_ins
    for part in name.split("."):
        stand_in = getattr(stand_in, part)
    own = inspect.getfullargspec(stand_in)
    positional = [argument.arg for argument in real.args]
    assert own.args == positional[: len(own.args)]
    assert len(own.args) - len(own.defaults or ()) >= len(positional) - len(real.defaults)
    assert set(own.kwonlyargs) <= {argument.arg for argument in real.kwonlyargs}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("sampling_params.py", "SamplingParams"),
        ("logprobs.py", "Logprob"),
        ("outputs.py", "SamplingMask"),
        ("outputs.py", "CompletionOutput"),
    ],
)
def test_a_stand_in_s_fields_are_real(file, name):
    assert {field.name for field in dataclasses.fields(getattr(stand_ins, name))} <= fields_of(file, name)


def test_the_engine_s_further_arguments_are_real():
    assert set(stand_ins.ENGINE_ARGUMENTS) <= fields_of("engine/arg_utils.py", "EngineArgs")


def test_the_server_s_routes_are_real():
    routers = "".join(
        path.read_text() for path in (VLLM / "entrypoints").rglob("*.py") if "@router." in path.read_text()
    )
    with stand_ins.Server(sampler=None, fault=None) as server:
        assert [path for path in server.routes if f'"{path}"' not in routers] == []
