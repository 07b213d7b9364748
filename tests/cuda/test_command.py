"""The training command itself runs at full size, as the first of eight ranks."""

import contextlib
import io
import json
import logging
import math
import os
import warnings
from unittest import mock

import pytest
import torch
import transformers
from deepspeed.ops.op_builder import FusedAdamBuilder, builder

from benchmarks.real_models import real_config
from deepspeed_alst.planner.job import budget
from deepspeed_alst.planner.measuring.meta_model import build_on_meta
from deepspeed_alst.train import __main__ as command
from deepspeed_alst.train import forecast
from deepspeed_alst.train.source_weights import SourceWeights
from mock_h100.card import card
from mock_h100.triton_tuning import take_first_configs
from mock_h100.values import SMALL, Values
from tests.commands import metrics
from tests.cuda.jobs import (
    GIB,
    README_CONFIG,
    K,
    assert_predicted,
    assert_tuned_at_length,
    recorded_steps,
    run_as_first_rank,
)
from tests.harness import ROOT, tiny
from tests.vision import TEMPLATE, chat, letter_tokenizer, picture

CONFIGS = {"README": README_CONFIG, "eight_gpus": json.loads((ROOT / "ds_configs/eight_gpus.json").read_text())}


def save_without_values(config, folder):
    """Saves a model whose weights are zeros in sparse files. Each file is small enough to be mapped."""
    weights = list(build_on_meta(config, torch.bfloat16).named_parameters())
    files = {}
    config.save_pretrained(folder)
    for first in range(0, len(weights), 32):
        path = folder / f"model-{first}.safetensors"
        header = {"__metadata__": {"format": "pt"}}
        size = 0
        for name, weight in weights[first : first + 32]:
            header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [size, size + weight.nbytes]}
            size += weight.nbytes
            files[name] = path.name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(path, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def with_text(folder, name, tokens):
    save_without_values(real_config(name, max_position_embeddings=tokens), folder / "model")
    lengths = [tokens, tokens // 2, tokens // 4 - 7, 300]
    (folder / "data.jsonl").write_text("\n".join(json.dumps({"input_ids": [5] * length}) for length in lengths))


def with_images(folder, name, tokens):
    """Saves Qwen3-VL-8B, and chats with images of about a thousand tokens each."""
    names = {"image_token": "<image>", "video_token": "<video>", "vision_start_token": "<boi>"}
    specials = ["<pad>", "<image>", "<video>", "</s>", "<boi>", "<eoi>"]
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        letter_tokenizer(specials, vision_end_token="<eoi>", **names),
        transformers.Qwen3VLVideoProcessor(),
        chat_template=TEMPLATE.replace("MARK", "'<boi><image><eoi>'"),
    )
    ids = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 4, "vision_end_token_id": 5}
    text = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config={"out_hidden_size": 4096}, **ids)
    save_without_values(config, folder / "model")
    processor.save_pretrained(folder / "model")
    picture(0).resize((1024, 992)).save(folder / "page.png")
    # The mock takes the other ranks to do what the first does, so each rank must have one image to encode.
    messages = chat(*[{"path": "page.png"}] * 8, "?", answer="Grey. " * (tokens // 16))
    (folder / "data.jsonl").write_text("\n".join([json.dumps({"messages": messages})] * 4))


def _run(folder, config, tokens, liger=False, hub_kernels="0", steps=2):
    """Returns the command's output and warnings, its steps' records, and Triton's tuned lengths and launches."""
    (folder / "ds_config.json").write_text(json.dumps(config))
    flags = ["--deepspeed_config=ds_config.json", "--model=model", "--data=data.jsonl", "--output-dir=out"]
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    tuned = take_first_configs()
    said = io.StringIO()
    free_on_host = mock.Mock(return_value=1900 * GIB)
    logging.getLogger("deepspeed_alst").addHandler(logging.StreamHandler(said))
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ, USE_HUB_KERNELS=hub_kernels),
        contextlib.redirect_stdout(said),
        warnings.catch_warnings(record=True) as caught,
        mock.patch("sys.argv", ["train", *flags, f"--max-length={tokens}", f"--steps={steps}"]),
        mock.patch.object(budget, "free_on_host", free_on_host),
        mock.patch.object(forecast, "free_on_host", free_on_host),
        mock.patch.object(SourceWeights, "write", return_value=False),
        Values(SMALL),
        recorded_steps() as records,
    ):
        command.main()
    ours = [str(warning.message) for warning in caught if warning.filename.startswith(str(ROOT / "deepspeed_alst"))]
    return said.getvalue(), ours, records, tuned, card().triton_launches


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("name", "write", "tokens", "liger"),
    [
        pytest.param("Llama-8B", with_text, 256 * K, False, id="Llama-8B"),
        pytest.param("Llama-8B", with_text, 256 * K, True, id="Llama-8B with Liger"),
        pytest.param("Qwen3.5-9B", with_text, 128 * K, False, id="Qwen3.5-9B"),
        pytest.param("Qwen3-30B-A3B", with_text, 64 * K, False, id="Qwen3-30B-A3B"),
        pytest.param("Qwen3-VL-8B", with_images, 32 * K, False, id="Qwen3-VL-8B"),
    ],
)
def test_the_command_trains_on_the_tuned_path(tmp_path, config, name, write, tokens, liger):
    write(tmp_path, name, tokens)
    said, warned, records, tuned, triton_launches = run_as_first_rank(_run, tmp_path, CONFIGS[config], tokens, liger)
    assert f"Plan: {tokens:,} tokens fit" in said and "runs on cudnn for long documents, and torch_flash" in said
    assert not warned and "Saved out/final" in said and (tmp_path / "out/final/config.json").exists()
    assert all(map(math.isfinite, metrics(tmp_path / "out"))) and metrics(tmp_path / "out", "skipped_steps") == [0, 0]
    assert all(mfu > 0 for mfu in metrics(tmp_path / "out", "mfu"))
    assert bool(triton_launches) == (liger or name == "Qwen3.5-9B")
    if name == "Qwen3.5-9B":
        assert_tuned_at_length(tuned)
    else:
        assert not any(tuned.values())
    if write is with_text:  # The tower's memory is an estimate, and no part of the record.
        assert_predicted(max(records, key=lambda record: record.added))


def test_the_command_trains_qwen4_at_a_million_tokens(tmp_path):
    """The model has one layer of each kind and two more, as all forty take the mock nine minutes."""
    save_without_values(real_config("Qwen4", num_hidden_layers=4, max_position_embeddings=1024 * K), tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(json.dumps({"input_ids": [5] * 1024 * K}))
    said, warned, (record,), _, _ = run_as_first_rank(_run, tmp_path, README_CONFIG, 1024 * K, steps=1)
    assert "Plan: 1,048,576 tokens fit" in said and "Saved out/final" in said and not warned
    assert_predicted(record)


def _error_of(folder, **options):
    save_without_values(tiny(), folder / "model")
    (folder / "data.jsonl").write_text(json.dumps({"input_ids": [5] * 20}))
    with pytest.raises(SystemExit) as stop:
        _run(folder, README_CONFIG | {"sequence_parallel": {"size": 2}}, 32, **options)
    return stop.value.code


def _without_a_cuda_toolkit(folder):
    FusedAdamBuilder.load = lambda self, verbose=False: builder.installed_cuda_version()
    with mock.patch("torch.utils.cpp_extension.CUDA_HOME", None):
        return _error_of(folder)


def test_an_optimizer_that_does_not_compile_gets_its_cure(tmp_path):
    message = run_as_first_rank(_without_a_cuda_toolkit, tmp_path)
    assert '"torch_adam": true' in message and "CUDA_HOME does not exist" in message


def _without_the_hub(folder):
    with mock.patch("kernels.LayerRepository.load", side_effect=ConnectionError("no route to host")):
        return _error_of(folder, hub_kernels="1")


def test_a_node_that_cannot_fetch_hub_kernels_gets_its_cure(tmp_path):
    message = run_as_first_rank(_without_the_hub, tmp_path)
    assert "no route to host" in message and "USE_HUB_KERNELS=0" in message
