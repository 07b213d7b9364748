"""Classifiers, bare decoders, and a user's module around a model."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.models.auto import modeling_auto

import deepspeed_alst
from deepspeed_alst.models.structure.families import EXACT, verdicts
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    oracle,
    same_gradients,
    since,
    start_engine,
    tiny,
    weights,
    with_lora,
)

POOLED, TOKEN = AutoModelForSequenceClassification, AutoModelForTokenClassification
NAMES = {
    POOLED: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    TOKEN: modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
}


def rows_for(kind, seed, lengths=(3, 17, 8)):
    """Padded on the right. The first row ends in the first shard."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = batch(len(lengths), max(lengths), seed)["input_ids"] * mask
    labels = {POOLED: {"labels": ids[:, 0] % 3}, TOKEN: {"labels": (ids % 3).masked_fill(~mask, -100)}}
    return {"input_ids": ids, "attention_mask": mask.long(), **labels.get(kind, {})}


def loss_of(model, rows):
    output = model(**rows, use_cache=False)
    if "labels" in rows:
        return output.loss
    states = output.last_hidden_state[rows["attention_mask"].bool()]
    return (states * torch.arange(states.shape[1]).sin()).sin().mean()


def classifier(kind, family="llama", layers=2):
    config = tiny(family, layers)
    config.num_labels, config.get_text_config().pad_token_id = 3, 0
    model = build(config, kind=kind)
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
    return model


def trains_like(plain, steps, loss, config):
    model, start = copy.deepcopy(plain), weights(plain)
    engine, losses = start_engine(model, config), []
    for rows in deepspeed_alst.wrap_loader(steps, engine.mpu, per_rank=False):
        losses.append(loss(engine, rows))
        engine.backward(losses[-1])
        engine.step()
    update, expected, _ = oracle(plain, steps, loss)
    assert [each.item() for each in losses] == pytest.approx(expected, rel=1e-4)
    assert_close(since(start, model), update)


def _head(kind, family, stage, lora=False, **section):
    plain = classifier(kind, family)
    plain = with_lora(plain, task_type="SEQ_CLS") if lora else plain
    steps = [rows_for(kind, 0), rows_for(kind, 1, (5,)), rows_for(kind, 2)]
    trains_like(plain, steps, loss_of, ds_config(2, stage, **section))


@pytest.mark.parametrize(
    ("kind", "family", "stage", "options"),
    [
        (POOLED, "llama", 3, {}),
        (POOLED, "gpt2", 2, {"ring_size": 2}),
        (POOLED, "qwen3", 3, {"lora": True}),
        (TOKEN, "llama", 3, {}),
        (TOKEN, "gpt2", 0, {}),
        (AutoModel, "llama", 3, {}),
        (AutoModel, "mixtral", 1, {}),
    ],
)
def test_update(ranks, kind, family, stage, options):
    ranks(2).run(_head, kind, family, stage, **options)


def _planned(kind):
    plain = classifier(kind)
    model = copy.deepcopy(plain)
    config = {**ds_config(), "sequence_parallel": {"size": 2, "activation_memory": 3_000_000}}
    deepspeed_alst.prepare(model, config)
    same_gradients(plain, model, lambda model: loss_of(model, rows_for(kind, 0, (100, 120))))


@pytest.mark.parametrize("kind", NAMES)
def test_a_budget_is_planned_for_each_head(ranks, kind):
    ranks(2).run(_planned, kind)


def _pooling():
    plain, seen = classifier(POOLED), []
    model = copy.deepcopy(plain)
    deepspeed_alst.prepare(model, ds_config())
    rows = rows_for(AutoModel, 0)
    left = {key: value.flip(1) for key, value in rows.items()}
    model(**rows)
    model.score.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    for each in (left, {"input_ids": rows["input_ids"]}, rows):
        torch.testing.assert_close(model(**each).logits, plain(**each).logits, atol=1e-4, rtol=1e-4)
    embeds = plain.get_input_embeddings()(rows["input_ids"])
    by_mask = model(inputs_embeds=embeds, attention_mask=rows["attention_mask"]).logits
    torch.testing.assert_close(by_mask, plain(**rows).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="no language-model head"):
        deepspeed_alst.token_logprobs(model, rows["input_ids"])
    return seen[-1]


def test_a_pooled_head_scores_only_each_rows_last_token(ranks):
    assert ranks(2).run(_pooling) == [1, 2]


def _mean_pooled():
    model = classifier(POOLED)
    forward = model.forward

    def pooled(**kwargs):
        output = forward(**kwargs)
        output.logits = output.logits * 0.5
        return output

    model.forward = pooled
    deepspeed_alst.prepare(model, ds_config())
    model(**rows_for(AutoModel, 0))


def _prepare(kind, family):
    deepspeed_alst.prepare(build(tiny(family), kind=kind), ds_config())


def test_other_heads_are_refused(ranks):
    fails_everywhere(ranks(2), "The head of Electra", _prepare, POOLED, "electra")
    fails_everywhere(ranks(2), "not its head's results", _mean_pooled)
    fails_everywhere(ranks(2), "The head of Llama", _prepare, transformers.AutoModelForQuestionAnswering, "llama")


class ActorCritic(nn.Module):
    """It has weights before the model and after it, and uses the model's own in both places."""

    def __init__(self, lm):
        super().__init__()
        self.lm, self.value = lm, nn.Linear(64, 1)
        self.prompt = nn.Embedding(2, 64)

    def forward(self, ids):
        prompt = self.prompt(torch.arange(2)).expand(len(ids), -1, -1)
        embeds = torch.cat([prompt, self.lm.get_input_embeddings()(ids)], 1)
        output = self.lm(inputs_embeds=embeds, labels=F.pad(ids, (2, 0), value=-100), output_hidden_states=True)
        states = output.hidden_states[-1]
        again = self.lm(inputs_embeds=states.flip(1), logits_to_keep=1).logits
        values = self.value(states + embeds)
        return output.loss + values.square().mean() + (self.lm.lm_head(states[:, -1]) + again[:, 0]).sin().mean()


class Scorer(transformers.PreTrainedModel):
    def __init__(self, backbone):
        super().__init__(transformers.PreTrainedConfig())
        self.backbone, self.value = backbone, nn.Linear(64, 1)

    def forward(self, ids):
        return self.value(self.backbone(ids).last_hidden_state.mean(1)).sin().mean()


def _wrapped(size, stage, kind, lora=False):
    inner = build(tiny()) if kind is ActorCritic else build(tiny(), kind=AutoModel)
    plain, steps = kind(with_lora(inner) if lora else inner), [batch(2, 9, seed)["input_ids"] for seed in range(2)]
    trains_like(plain, steps, lambda model, ids: model(ids), ds_config(size, stage))


@pytest.mark.parametrize(
    ("size", "stage", "kind", "lora"),
    [(2, 0, ActorCritic, False), (4, 2, ActorCritic, True), (2, 3, ActorCritic, False), (2, 3, Scorer, False)],
)
def test_a_module_around_the_model(ranks, size, stage, kind, lora):
    ranks(size).run(_wrapped, size, stage, kind, lora)


def _value_head(whole):
    def loss(module):
        states = module["lm"](batch()["input_ids"], output_hidden_states=True).hidden_states[-1]
        return module["value"](states).square().mean() + module["lm"](**batch()).loss

    plain = nn.ModuleDict({"lm": build(tiny()), "value": nn.Linear(64, 1)})
    module = copy.deepcopy(plain)
    if whole:
        value = module.pop("value")
        deepspeed_alst.prepare(module, ds_config())
        module["value"] = value
        module = copy.deepcopy(module)
    else:
        deepspeed_alst.prepare(module["lm"], ds_config())
        for param in module["value"].parameters():
            param.register_hook(lambda grad: grad / 2)
    same_gradients(plain, module, loss)


@pytest.mark.parametrize("whole", [True, False], ids=["added later and copied", "divided by hand"])
def test_a_value_head(ranks, whole):
    ranks(2).run(_value_head, whole)


def _exact_or_refused(kind, family):
    plain = classifier(kind, family, None)
    model = copy.deepcopy(plain)
    rows = rows_for(kind, 0, (13, 9))
    try:
        deepspeed_alst.prepare(model, ds_config())
        loss_of(model, rows)
    except ValueError as error:
        return str(error)
    model.zero_grad()
    loss_of(model, rows).backward()
    loss_of(plain, rows).backward()
    got, expected = (
        {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in it.named_parameters()}
        for it in (model, plain)
    )
    for grad in got.values():
        torch.distributed.all_reduce(grad)
    assert_close(got, expected, 1e-3)
    return None


FAMILIES = [
    key for key, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if verdicts().get(name) == EXACT
]


# `AutoModel` builds no bare decoder from their default configs.
FAMILIES = [family for family in FAMILIES if family not in ("emu3", "gemma3n", "llama4")]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "family"), [(kind, each) for kind in NAMES for each in FAMILIES if each in NAMES[kind]]
)
def test_every_family_is_exact_or_refused(ranks, kind, family):
    if refusal := ranks(2).run(_exact_or_refused, kind, family)[0]:
        pytest.skip(refusal)
