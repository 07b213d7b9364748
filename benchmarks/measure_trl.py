"""Runs one rank of a case that measures a TRL "trainer". If the case has a "section", the trainer has the mixin."""

import functools
import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import DistributedType, PartialState
from common import CUDA
from measure import join_ranks, peak_meter, report, wait_for_turn
from trl.experimental import gkd

import deepspeed_alst

PROMPT = 96  # Each row starts with this many tokens of prompt, and its other tokens are scored.


class Meter(transformers.TrainerCallback):
    """Reports the time of each step, or for a case with "lengths" the peak memory of the second step."""

    def __init__(self, case):
        self.only_peak = "lengths" in case
        self.stack = ExitStack()

    def on_step_begin(self, args, state, control, **kwargs):
        if not self.only_peak and not wait_for_turn():
            sys.exit()
        self.peak = self.stack.enter_context(peak_meter())
        self.began = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        if CUDA:
            torch.cuda.synchronize()
        dist.barrier()
        self.seconds = time.perf_counter() - self.began
        self.stack.close()

    def on_log(self, args, state, control, logs, **kwargs):
        if not self.only_peak:
            report({"seconds": self.seconds, "loss": logs["loss"], "grad_norm": logs["grad_norm"]})
        elif state.global_step == 2:
            report({"peaks": [self.peak.bytes]})
            sys.exit()


def model_of(case, seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        **case["shape"], num_hidden_layers=case["layers"], max_position_embeddings=1 << 20
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if CUDA else torch.float32)


def word_tokenizer(vocabulary):
    """Returns a tokenizer that maps the word "w7" to token 7. No word has a special token's spelling inside it."""
    ids = {"<pad>": 0, "</s>": 1} | {f"w{token}": token for token in range(2, vocabulary)}
    words = tokenizers.models.WordLevel(ids, "<pad>")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def training_options(case):
    deepspeed_config = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "bf16": {"enabled": CUDA},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000},
        "sequence_parallel": {"size": dist.get_world_size(), **case.get("section", {})},
    }
    return {
        "deepspeed": deepspeed_config,
        "bf16": CUDA,
        "optim": "sgd",
        "per_device_train_batch_size": 1,
        "max_steps": 100,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def constant_collator(tokens):
    """Returns a collator that always gives these tokens, labelled after the prompt."""
    ids = torch.tensor([tokens])
    labels = ids.index_fill(1, torch.arange(PROMPT), -100)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return lambda rows: dict(batch)


def trainer_with_a_shared_prompt(case, folder):
    """Returns DPO or GRPO on the case's "prompt" tokens, with "answers" of "answer_length" tokens each.

    The first step has a short prompt, so that warming up takes little time. The answers are given, unless the case
    "samples" them.
    """
    vocabulary = case["shape"]["vocab_size"]
    tokenizer = word_tokenizer(vocabulary)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(2, vocabulary, (case["prompt"],), generator=generator).tolist()
    answers = torch.randint(2, vocabulary, (case["answers"], case["answer_length"]), generator=generator).tolist()
    rows = [{"prompt": tokenizer.decode(tokens)} for tokens in (prompt[:PROMPT], *[prompt] * 7)]
    options = training_options(case)
    if case["trainer"] == "DPO":
        plain_class = trl.DPOTrainer
        config = trl.DPOConfig(folder, max_length=None, train_sampling_strategy="sequential", **options)
        arguments = {"ref_model": model_of(case, seed=1)}
        chosen, rejected = (f" {tokenizer.decode(answer[:-1])} " for answer in answers)
        rows = [{**row, "chosen": chosen, "rejected": rejected} for row in rows]
    else:
        plain_class = trl.GRPOTrainer
        options["per_device_train_batch_size"] = len(answers)
        if case.get("samples"):
            options["max_completion_length"] = case["answer_length"]
            options["generation_kwargs"] = {"min_new_tokens": case["answer_length"]}
        config = trl.GRPOConfig(folder, num_generations=len(answers), shuffle_dataset=False, **options)
        arguments = {"reward_funcs": lambda completion_ids, **columns: [ids[0] % 7 for ids in completion_ids]}
    bases = (deepspeed_alst.SequenceParallelMixin, plain_class) if "section" in case else (plain_class,)
    given_answers = {"_generate_single_turn": lambda *args, **kwargs: (answers, None, None)}
    trainer_class = type(case["trainer"], bases, {} if case.get("samples") else given_answers)
    return trainer_class(
        model=model_of(case, seed=0),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Meter(case)],
        **arguments,
    )


def trainer_of(case, folder):
    if "prompt" in case:
        return trainer_with_a_shared_prompt(case, folder)
    name = case["trainer"]
    vocabulary = case["shape"]["vocab_size"]
    tokenizer = word_tokenizer(vocabulary)
    length = case["length"] // 2 if name == "DPO" else case["length"]  # A pair shares the step's tokens.
    generator = torch.Generator().manual_seed(0)
    tokens, rejected_tokens = torch.randint(2, vocabulary, (2, length), generator=generator).tolist()
    row = {"prompt": tokenizer.decode(tokens[:PROMPT])}
    options = training_options(case)
    frozen_model = model_of(case, seed=1)
    if name == "DPO":
        plain_class = trl.DPOTrainer
        config_class = functools.partial(trl.DPOConfig, max_length=None)
        arguments = {"ref_model": frozen_model}
        row["chosen"] = f" {tokenizer.decode(tokens[PROMPT:-1])} "
        row["rejected"] = f" {tokenizer.decode(rejected_tokens[PROMPT:-1])} "
    elif name == "GKD":
        plain_class = gkd.GKDTrainer
        config_class = functools.partial(gkd.GKDConfig, lmbda=0.0, max_length=None)
        arguments = {"teacher_model": frozen_model, "data_collator": constant_collator(tokens)}
    else:
        plain_class = trl.DistillationTrainer
        config_class = trl.DistillationConfig
        arguments = {"teacher_model": frozen_model}
    bases = (deepspeed_alst.SequenceParallelMixin, plain_class) if "section" in case else (plain_class,)
    # The completion is given, so that the step is the training pass alone.
    trainer_class = type(name, bases, {"_generate_single_turn": lambda *args, **kwargs: [tokens[PROMPT:]]})
    return trainer_class(
        model=model_of(case, seed=0),
        args=config_class(folder, **options),
        train_dataset=datasets.Dataset.from_list([row] * 8),
        processing_class=tokenizer,
        callbacks=[Meter(case)],
        **arguments,
    )


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", CI="1")  # TRL then reports nothing to the hub.
    join_ranks(case)
    if not CUDA:  # accelerate would count one process.
        PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    with tempfile.TemporaryDirectory() as folder:
        trainer_of(case, folder).train()
