"""The training command and the Trainers, on vision-language models."""

import json

import datasets
import pytest
import torch
import transformers
import trl

from tests.commands import flags, metrics, run
from tests.harness import assert_close, since, weights
from tests.integrations.test_trainer import SFTTrainer, on_cpu_ranks
from tests.vision import chat, picture, save_vlm, vlm


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "stage", "more"),
    [("gemma3", 3, []), pytest.param("llava", 2, ["--freeze-tower", "--lora-rank=2"], marks=pytest.mark.extended)],
)
def test_command(ranks, tmp_path, family, stage, more):
    processor, chats = save_vlm(tmp_path / "model", family), [chat({"path": f"{at}.png"}, "?") for at in range(2)]
    for at in range(2):
        picture(at).save(tmp_path / f"{at}.png")
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in chats))
    argv = flags(
        tmp_path, "run", "--max-length=80", f"--eval-data={tmp_path / 'data.jsonl'}", *more, stage=stage, steps=3
    )
    assert "Images: 2." in ranks(2).run(run, argv)[0]

    def loss(model):
        text = processor.apply_chat_template(chats)
        batch = processor(text=text, images=[[picture(0)], [picture(1)]], return_tensors="pt")
        labels = batch["input_ids"].clone()
        labels[:, : -len("Grey.") - 1] = -100
        return model(**batch, labels=labels).loss.item()

    before, after = load(tmp_path / "model"), load(tmp_path / "run/final")
    assert metrics(tmp_path / "run")[0] == pytest.approx(loss(before), rel=1e-4)
    assert metrics(tmp_path / "run", "eval_loss")[-1] == pytest.approx(loss(after), rel=1e-4)
    changed = {name.split(".")[1] for name, change in since(weights(before), after).items() if change.any()}
    assert "multi_modal_projector" in changed and ("vision_tower" in changed) == (not more)
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path / "run/final")) is type(processor)


def test_text_alone_keeps_the_tower(ranks, tmp_path):
    argv = flags(tmp_path, "run", "--weight-decay=0.5", steps=2)
    vlm("qwen3_5", 2).save_pretrained(tmp_path / "model")
    ranks(2).run(run, argv)
    changes = since(weights(load(tmp_path / "model")), load(tmp_path / "run/final"))
    assert {"visual" in name for name, change in changes.items() if change.any()} == {False}


@on_cpu_ranks
def _sft(model_folder, folder, ours):
    model = load(model_folder)
    rows = [
        {"messages": chat(*[{}] * (at % 2 + 1), "?" * at), "images": [picture(at)] * (at % 2 + 1)} for at in range(8)
    ]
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
    runs = [ranks(world).run(_sft, tmp_path / "model", tmp_path / "out", world == 4)[0] for world in (4, 2)]
    assert_close(*({name: torch.tensor(change) for name, change in each.items()} for each in runs))
