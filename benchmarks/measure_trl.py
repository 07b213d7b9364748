"""One rank of one measurement of a TRL trainer. With a "section" the trainer has the mixin."""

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
from measure import CUDA, go_on, join_ranks, peak_meter, report
from trl.experimental import gkd

import deepspeed_alst

PROMPT = 96  # tokens of each row. The rest are scored.


class Meter(transformers.TrainerCallback):
    def __init__(self, case):
        self.only_peak, self.stack = "lengths" in case, ExitStack()

    def on_step_begin(self, args, state, control, **more):
        if not (self.only_peak or go_on()):
            sys.exit()
        self.peak, self.began = self.stack.enter_context(peak_meter()), time.perf_counter()

    def on_step_end(self, args, state, control, **more):
        if CUDA:
            torch.cuda.synchronize()
        dist.barrier()
        self.seconds = time.perf_counter() - self.began
        self.stack.close()

    def on_log(self, args, state, control, logs, **more):
        if not self.only_peak:
            report({"seconds": self.seconds, "loss": logs["loss"]})
        elif state.global_step == 2:
            report({"peaks": self.peak})
            sys.exit()


def model_of(case, seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        **case["shape"], num_hidden_layers=case["layers"], max_position_embeddings=1 << 20
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if CUDA else torch.float32)


def trainer_of(case, folder):
    name, vocabulary = case["trainer"], case["shape"]["vocab_size"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(vocabulary)}, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", eos_token="w1")
    length = case["length"] // (2 if name == "DPO" else 1)  # A pair shares the step's tokens.
    rows = torch.randint(2, vocabulary, (2, length), generator=torch.Generator().manual_seed(0)).tolist()
    prompt, first, second = (tokenizer.decode(ids) for ids in (rows[0][:PROMPT], *(each[PROMPT:-1] for each in rows)))
    plain, config, row, options = {
        "DPO": (
            trl.DPOTrainer,
            trl.DPOConfig,
            {"chosen": f" {first} ", "rejected": f" {second} "},
            {"max_length": None},
        ),
        "GKD": (gkd.GKDTrainer, gkd.GKDConfig, {}, {"lmbda": 0.0, "max_length": None}),
        "Distillation": (trl.DistillationTrainer, trl.DistillationConfig, {}, {}),
    }[name]
    # Sampling is the same work with the mixin and without, so the completion is given.
    methods = {"_generate_single_turn": lambda *args, **kwargs: [rows[0][PROMPT:]]}
    ids = torch.tensor(rows[:1])
    batch = {
        "input_ids": ids,
        "attention_mask": ids.clamp(max=1),
        "labels": ids.index_fill(1, torch.arange(PROMPT), -100),
    }
    given = {"ref_model" if name == "DPO" else "teacher_model": model_of(case, 1)}
    given |= {"data_collator": lambda rows: dict(batch)} if name == "GKD" else {}
    engine = {
        **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto"),
        "bf16": {"enabled": CUDA},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000},
        "sequence_parallel": {"size": dist.get_world_size(), **case.get("section", {})},
    }
    options |= {"deepspeed": engine, "bf16": CUDA, "optim": "sgd", "per_device_train_batch_size": 1, "max_steps": 100}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return type(name, (deepspeed_alst.SequenceParallelMixin, plain) if "section" in case else (plain,), methods)(
        model=model_of(case, 0),
        args=config(folder, **options),
        train_dataset=datasets.Dataset.from_list([{"prompt": prompt, **row}] * 8),
        processing_class=tokenizer,
        callbacks=[Meter(case)],
        **given,
    )


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", CI="1")  # TRL then reports nothing to the hub.
    join_ranks(case)
    if not CUDA:  # accelerate would count one process.
        PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    with tempfile.TemporaryDirectory() as folder:
        trainer_of(case, folder).train()
