"""Tests the training command and the Trainers on vision-language models."""

import importlib.util
import json
import re
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl

import deepspeed_alst
from deepspeed_alst.train.model import set_up_tower
from deepspeed_alst.verifier.samples import Samples, collate_padded
from tests.commands import ONE_ROW_A_STEP, flags, metrics, run
from tests.harness import assert_close, ds_config, same_gradients, since, weights
from tests.integrations.test_trainer import SFTTrainer
from tests.launching import on_cpu_ranks
from tests.vision import chat, picture, save_vlm, vlm

QWENS = ["qwen2_5_vl", "qwen3_vl", "qwen3_5"]
with_torchvision = pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="The processor needs it.")


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def as_tensors(changes):
    return {name: torch.tensor(change) for name, change in changes.items()}


@pytest.mark.parametrize(
    ("family", "stage", "extra_flags"),
    [
        ("gemma3", 3, []),
        pytest.param("llava", 2, ["--freeze-tower", "--lora-rank=2"], marks=pytest.mark.extended),
        *(pytest.param(family, 3, [], marks=with_torchvision) for family in QWENS),
    ],
)
def test_command(ranks, tmp_path, family, stage, extra_flags):
    processor = save_vlm(tmp_path / "model", family)
    chats = [chat({"path": f"{number}.png"}, "?") for number in range(2)]
    for number in range(2):
        picture(number).save(tmp_path / f"{number}.png")
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in chats))
    data_flags = "--max-length=80", f"--eval-data={tmp_path / 'data.jsonl'}"
    argv = flags(tmp_path, "run", *data_flags, *extra_flags, stage=stage, steps=2, top={"train_batch_size": 2})
    printed = ranks(2).run(run, argv, with_forecast=True)[0]
    assert "Images: 2." in printed and re.search(r"Plan: 80 tokens fit.* full of images of \d\d patches", printed, re.S)

    def loss(model):
        text = processor.apply_chat_template(chats)
        batch = processor(text=text, images=[[picture(0)], [picture(1)]], padding=True, return_tensors="pt")
        labels = batch["input_ids"].clone()
        after = batch["attention_mask"].flip(1).cumsum(1).flip(1)
        labels[(after > len("Grey.") + 1) | (batch["attention_mask"] == 0)] = -100
        return model(**batch, labels=labels).loss.item()

    before, after = load(tmp_path / "model"), load(tmp_path / "run/final")
    assert metrics(tmp_path / "run")[0] == pytest.approx(loss(before), rel=1e-4)
    assert metrics(tmp_path / "run", "eval_loss")[-1] == pytest.approx(loss(after), rel=1e-4)
    changed = {name.split(".")[1] for name, change in since(weights(before), after).items() if change.any()}
    assert {"multi_modal_projector", "visual"} & changed and bool({"vision_tower", "visual"} & changed) == (
        not extra_flags
    )
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path / "run/final")) is type(processor)


def test_a_model_with_no_tower_to_freeze_is_refused():
    with pytest.raises(ValueError, match="Leave out --freeze-tower"):
        set_up_tower(vlm("gemma4_unified"), ["image"], trains_on_media=True, freeze_tower=True, config=ds_config())


def test_text_alone_keeps_the_tower(ranks, tmp_path):
    argv = flags(tmp_path, "run", "--weight-decay=0.5", steps=1, top=ONE_ROW_A_STEP)
    vlm("qwen3_5", 2).save_pretrained(tmp_path / "model")
    ranks(2).run(run, argv)
    changes = since(weights(load(tmp_path / "model")), load(tmp_path / "run/final"))
    assert {"visual" in name for name, change in changes.items() if change.any()} == {False}


@on_cpu_ranks
def _sft(model_folder, folder, ours):
    model = load(model_folder)
    rows = []
    for number in range(8):
        images = [picture(number)] * (number % 2 + 1)
        rows.append({"messages": chat(*[{} for _ in images], "?" * number), "images": images})
    config = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    config |= {"zero_optimization": {"stage": 2, "reduce_bucket_size": 9999}, "sequence_parallel": {"size": 2}}
    options = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 100.0, "max_steps": 2, "max_length": None}
    options |= {"per_device_train_batch_size": 2, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
    start, processor = weights(model), transformers.AutoProcessor.from_pretrained(model_folder)
    (SFTTrainer if ours else trl.SFTTrainer)(
        model,
        trl.SFTConfig(folder, deepspeed=config, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=processor,
    ).train()
    return {name: change.tolist() for name, change in since(start, model).items()}


@pytest.mark.extended
def test_trl_sft(ranks, tmp_path):
    save_vlm(tmp_path / "model", "gemma3")
    ours = ranks(4).run(_sft, tmp_path / "model", tmp_path / "out", ours=True)[0]
    plain = ranks(2).run(_sft, tmp_path / "model", tmp_path / "out", ours=False)[0]
    assert_close(as_tensors(ours), as_tensors(plain))


def _processors_batch(folder):
    plain = load(folder).train()
    model = load(folder).train()
    processor = transformers.AutoProcessor.from_pretrained(folder)
    deepspeed_alst.prepare(model, ds_config())
    clip = torch.randint(255, (6, 3, 16, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    batch = processor(
        text=["Both <boi><image><eoi> and <boi><video><eoi> show", "<boi><image><eoi> is grey"],
        images=[picture(1), picture(14)],
        videos=[clip],
        video_metadata=[{"fps": 1.5, "total_num_frames": 6, "frames_indices": list(range(6))}],
        do_sample_frames=False,
        padding=True,
        return_tensors="pt",
    )
    labels = batch["input_ids"].masked_fill(batch["input_ids"] < 3, -100)
    same_gradients(plain, model, lambda it: it(**batch, labels=labels).loss)


@with_torchvision
@pytest.mark.parametrize("family", QWENS)
def test_a_processors_batch_with_a_video(ranks, tmp_path, family):
    save_vlm(tmp_path, family)
    ranks(2).run(_processors_batch, tmp_path)


def _trainer(kind, folder, **extra_options):
    model = vlm("qwen3_vl", 3)
    samples = Samples(model)
    media = [[], ["image"], ["image", "image", "video"], ["image", "image"]]
    rows = [samples.document(2, *items, 3 + number) for number, items in enumerate(media)]
    config = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    config |= {"zero_optimization": {"stage": 2, "reduce_bucket_size": 9999}, "sequence_parallel": {"size": 2}}
    options = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 100.0, "max_steps": 2, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 4, "disable_tqdm": True, "remove_unused_columns": False}
    return kind(
        model,
        transformers.TrainingArguments(folder, deepspeed=config, **options, **extra_options),
        collate_padded,
        rows * 2,
    )


@on_cpu_ranks
def _fit(folder, ours):
    trainer = _trainer(deepspeed_alst.Trainer if ours else transformers.Trainer, folder)
    start = weights(trainer.model)
    trainer.train()
    if ours:  # Another device shows what would be moved.
        loader = trainer.get_train_dataloader()
        loader.device = torch.device("meta")
        with mock.patch.object(type(trainer.args), "device", loader.device):
            for batch in (next(iter(loader)), trainer._prepare_inputs(collate_padded(trainer.train_dataset))):
                assert {key for key in batch if batch[key].is_cpu} == {key for key in batch if "pixel" in key} != set()
    return {name: change.tolist() for name, change in since(start, trainer.model).items()}


@on_cpu_ranks
def _smoothed_losses(folder):
    trainer = _trainer(deepspeed_alst.Trainer, folder, label_smoothing_factor=0.1)
    trainer.train()
    trainer.model_wrapped.eval()
    batch = collate_padded(trainer.train_dataset[:4])
    tiled, whole = (trainer.prediction_step(trainer.model_wrapped, dict(batch), only) for only in (True, False))
    logits, labels = whole[1][:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    return (
        tiled[0].item(),
        whole[0].item(),
        torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).item(),
    )


@pytest.mark.extended
def test_label_smoothing_predicts_next_tokens_with_whole_logits_too(ranks, tmp_path):
    *losses, expected = ranks(2).run(_smoothed_losses, tmp_path)[0]
    assert losses == pytest.approx([expected] * 2, rel=1e-5)


def test_trainer_leaves_pixels_in_host_memory(ranks, tmp_path):
    ours = ranks(4).run(_fit, tmp_path, ours=True)[0]
    plain = ranks(2).run(_fit, tmp_path, ours=False)[0]
    assert_close(as_tensors(ours), as_tensors(plain))
