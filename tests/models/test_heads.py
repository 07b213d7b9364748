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
from deepspeed_alst.verifier.cases import gradients_of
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
from tests.models.helpers import extended, planned_config

POOLED = AutoModelForSequenceClassification
TOKEN = AutoModelForTokenClassification
FAMILIES_OF = {
    POOLED: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    TOKEN: modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
}


def rows_for(auto_class, seed=0, lengths=(3, 17, 8)):
    """Returns right-padded rows, with labels if the class has a head. The first row ends in the first shard."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = batch(len(lengths), max(lengths), seed)["input_ids"].masked_fill(~mask, 0)
    rows = {"input_ids": ids, "attention_mask": mask.long()}
    if auto_class is POOLED:
        rows["labels"] = ids[:, 0] % 3
    elif auto_class is TOKEN:
        rows["labels"] = (ids % 3).masked_fill(~mask, -100)
    return rows


def loss_of(model, rows):
    output = model(**rows, use_cache=False)
    if "labels" in rows:
        return output.loss
    states = output.last_hidden_state[rows["attention_mask"].bool()]
    return (states * torch.arange(states.shape[1]).sin()).sin().mean()


def build_with_head(auto_class, family="llama", layers=2):
    config = tiny(family, layers)
    config.num_labels = 3
    config.get_text_config().pad_token_id = 0
    model = build(config, kind=auto_class)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def assert_trains_like(plain, steps, loss_function, config):
    model = copy.deepcopy(plain)
    start = weights(plain)
    engine = start_engine(model, config)
    losses = []
    for rows in deepspeed_alst.wrap_loader(steps, engine.mpu, per_rank=False):
        loss = loss_function(engine, rows)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    expected_update, expected_losses, _ = oracle(plain, steps, loss_function)
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert_close(since(start, model), expected_update)


def _train_with_head(auto_class, family, config, has_lora):
    plain = build_with_head(auto_class, family)
    if has_lora:
        plain = with_lora(plain, task_type="SEQ_CLS")
    assert_trains_like(plain, [rows_for(auto_class), rows_for(auto_class, seed=1, lengths=(5,))], loss_of, config)


@pytest.mark.parametrize(
    ("auto_class", "family", "config", "has_lora"),
    [
        extended(POOLED, "llama", ds_config(2, 3), False),
        (POOLED, "gpt2", ds_config(2, 2, ring_size=2), False),
        (POOLED, "qwen3", planned_config(2, 3), True),
        (TOKEN, "llama", planned_config(2, 3), False),
        extended(TOKEN, "gpt2", ds_config(2, 0), False),
        (AutoModel, "llama", ds_config(2, 3), False),
        (AutoModel, "mixtral", planned_config(2, 1), False),
    ],
)
def test_update(ranks, auto_class, family, config, has_lora):
    ranks(2).run(_train_with_head, auto_class, family, config, has_lora)


def _train_within_a_budget(auto_class):
    plain = build_with_head(auto_class)
    model = copy.deepcopy(plain)
    deepspeed_alst.prepare(model, planned_config(activation_memory=3_000_000))
    same_gradients(plain, model, lambda model: loss_of(model, rows_for(auto_class, lengths=(100, 120))))


@pytest.mark.parametrize("auto_class", [POOLED, extended(TOKEN), AutoModel])
def test_a_budget_is_planned_for_each_head(ranks, auto_class):
    ranks(2).run(_train_within_a_budget, auto_class)


def _tokens_scored_by_a_pooled_head():
    plain = build_with_head(POOLED)
    model = copy.deepcopy(plain)
    deepspeed_alst.prepare(model, planned_config())
    right_padded = rows_for(AutoModel)
    left_padded = {name: value.flip(1) for name, value in right_padded.items()}
    without_mask = {"input_ids": right_padded["input_ids"]}
    scored_tokens = []
    model.score.register_forward_pre_hook(lambda _, args: scored_tokens.append(args[0].shape[1]))
    for rows in (left_padded, without_mask, right_padded):
        torch.testing.assert_close(model(**rows).logits, plain(**rows).logits, atol=1e-4, rtol=1e-4)

    embeddings = plain.get_input_embeddings()(right_padded["input_ids"])
    pooled_by_mask = model(inputs_embeds=embeddings, attention_mask=right_padded["attention_mask"]).logits
    torch.testing.assert_close(pooled_by_mask, plain(**right_padded).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="no language-model head"):
        deepspeed_alst.token_logprobs(model, right_padded["input_ids"])
    return scored_tokens[-1]


def test_a_pooled_head_scores_only_each_rows_last_token(ranks):
    assert ranks(2).run(_tokens_scored_by_a_pooled_head) == [1, 2]


def _scale_logits_after_the_head():
    model = build_with_head(POOLED)
    own_forward = model.forward

    def forward(**kwargs):
        output = own_forward(**kwargs)
        output.logits = output.logits * 0.5
        return output

    model.forward = forward
    deepspeed_alst.prepare(model, ds_config())
    model(**rows_for(AutoModel))


def _prepare(auto_class, family):
    deepspeed_alst.prepare(build(tiny(family), kind=auto_class), ds_config())


def test_other_heads_are_refused(ranks):
    fails_everywhere(ranks(2), "The head of Electra", _prepare, POOLED, "electra")
    fails_everywhere(ranks(2), "not its head's results", _scale_logits_after_the_head)
    fails_everywhere(ranks(2), "The head of Llama", _prepare, transformers.AutoModelForQuestionAnswering, "llama")


class ActorCritic(nn.Module):
    """This module has weights before the model and after it, and uses the model's own weights in both places."""

    def __init__(self, lm):
        super().__init__()
        self.lm = lm
        self.value = nn.Linear(64, 1)
        self.prompt = nn.Embedding(2, 64)

    def forward(self, ids):
        prompt = self.prompt(torch.arange(2)).expand(len(ids), -1, -1)
        embeddings = torch.cat([prompt, self.lm.get_input_embeddings()(ids)], 1)
        output = self.lm(inputs_embeds=embeddings, labels=F.pad(ids, (2, 0), value=-100), output_hidden_states=True)
        states = output.hidden_states[-1]
        second_pass_logits = self.lm(inputs_embeds=states.flip(1), logits_to_keep=1).logits[:, 0]
        values = self.value(states + embeddings)
        return output.loss + values.square().mean() + (self.lm.lm_head(states[:, -1]) + second_pass_logits).sin().mean()


class Scorer(transformers.PreTrainedModel):
    """This module around a bare decoder is a `PreTrainedModel` itself."""

    def __init__(self, backbone):
        super().__init__(transformers.PreTrainedConfig())
        self.backbone = backbone
        self.value = nn.Linear(64, 1)

    def forward(self, ids):
        return self.value(self.backbone(ids).last_hidden_state.mean(1)).sin().mean()


def _train_module_around_model(module_class, config, has_lora):
    inner = build(tiny(layers=1), kind=AutoModel if module_class is Scorer else None)
    if has_lora:
        inner = with_lora(inner)
    steps = [batch(2, 9, seed)["input_ids"] for seed in range(2)]
    assert_trains_like(module_class(inner), steps, lambda model, ids: model(ids), config)


@pytest.mark.parametrize(
    ("size", "stage", "module_class", "has_lora"),
    [
        (2, 0, ActorCritic, True),
        (2, 3, ActorCritic, False),
        (2, 3, Scorer, False),
        extended(2, 0, ActorCritic, False),
        extended(4, 2, ActorCritic, True),
    ],
)
def test_a_module_around_the_model(ranks, size, stage, module_class, has_lora):
    ranks(size).run(_train_module_around_model, module_class, ds_config(size, stage), has_lora)


def _model_with_value_head():
    return nn.ModuleDict({"lm": build(tiny(layers=1)), "value": nn.Linear(64, 1)})


def _value_and_language_loss(module):
    states = module["lm"](batch()["input_ids"], output_hidden_states=True).hidden_states[-1]
    return module["value"](states).square().mean() + module["lm"](**batch()).loss


def _add_value_head_after_prepare():
    plain = _model_with_value_head()
    module = copy.deepcopy(plain)
    value_head = module.pop("value")
    deepspeed_alst.prepare(module, planned_config())
    module["value"] = value_head
    same_gradients(plain, copy.deepcopy(module), _value_and_language_loss)


def test_a_value_head_that_is_added_later_is_exact_in_a_copy_too(ranks):
    ranks(2).run(_add_value_head_after_prepare)


def _divide_value_head_gradients_by_hand():
    plain = _model_with_value_head()
    module = copy.deepcopy(plain)
    deepspeed_alst.prepare(module["lm"], planned_config())
    for weight in module["value"].parameters():
        weight.register_hook(lambda grad: grad / 2)
    same_gradients(plain, module, _value_and_language_loss)


def test_a_value_head_outside_the_prepared_module_can_be_divided_by_hand(ranks):
    ranks(2).run(_divide_value_head_gradients_by_hand)


def _refusal_or_exact_gradients(auto_class, family):
    """Returns the reason if the model is refused. Otherwise asserts that its gradients are exact."""
    plain = build_with_head(auto_class, family, None)
    model = copy.deepcopy(plain)
    rows = rows_for(auto_class, lengths=(13, 9))
    if family == "kolibri1_1":  # Plain transformers gives this family's rows their own results only with left padding.
        rows = {name: value.flip(1) for name, value in rows.items()}
    try:
        deepspeed_alst.prepare(model, ds_config())
        loss_of(model, rows)
    except ValueError as error:
        return str(error)
    gradients = gradients_of(model, loss_of(model, rows))
    for grad in gradients.values():
        torch.distributed.all_reduce(grad)
    assert_close(gradients, gradients_of(plain, loss_of(plain, rows)), 1e-3)
    return None


# `AutoModel` builds no bare decoder from the default configs of these families.
WITHOUT_BARE_DECODER = ("emu3", "gemma3n", "llama4")
EXACT_FAMILIES = [
    family
    for family, class_name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    if verdicts().get(class_name) == EXACT and family not in WITHOUT_BARE_DECODER
]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("auto_class", "family"),
    [
        (auto_class, family)
        for auto_class in FAMILIES_OF
        for family in EXACT_FAMILIES
        if family in FAMILIES_OF[auto_class]
    ],
)
def test_every_family_is_exact_or_refused(ranks, auto_class, family):
    refusal = ranks(2).run(_refusal_or_exact_gradients, auto_class, family)[0]
    if refusal:
        pytest.skip(refusal)
