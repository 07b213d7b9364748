"""Builds and trains a tiny run of any of TRL's trainers on a rank, with or without the mixin."""

import importlib
import string
import sys
import types
import warnings
from unittest import mock

import datasets
import numpy as np
import peft
import torch
import torch.distributed as dist
import transformers
import trl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from deepspeed_alst import SequenceParallelMixin
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.forward import model_checks
from deepspeed_alst.models.forward.cache import ShardedCache
from deepspeed_alst.verifier.shrink import VOCABULARY
from tests.harness import Shapes, build, tiny, watch_logits, weights
from tests.integrations.test_trainer import Run, auto_config, update_since
from tests.launching import on_cpu_ranks
from tests.vision import letter_tokenizer

LOSS_TILE = 5
POLICY_WIDTH, TEACHER_WIDTH = 64, 32
WITH_REWARDS = ("GRPO", "GMPO", "RLOO")
WITH_WHOLE_LOGITS = ("ORPO", "CPO")
TIMING_METRICS = ("runtime", "second", "time", "flos")
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
TEXTS = [string.ascii_lowercase[index % 7 :][: 3 + index * 5 % 13] for index in range(16)]


def save_models(folder):
    """Saves tiny one-layer models under `folder`, each with a tokenizer of single letters."""
    tokenizer = letter_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    models = {
        "policy": build(tiny(layers=1)),
        "gpt2": build(tiny("gpt2", layers=1)),
        "experts": build(tiny("mixtral", layers=1, router_aux_loss_coef=0.3)),
        "no_experts": build(tiny("granitemoehybrid", layers=1, num_local_experts=0, layer_types=["attention"])),
        "teacher": build(tiny("cohere", layers=1, hidden_size=TEACHER_WIDTH, logit_scale=0.7)),
        "reward": build(tiny("qwen3", layers=1, num_labels=1), kind=AutoModelForSequenceClassification),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def classes_of(name):
    """Returns TRL's trainer class and config class for a name such as "DPO"."""
    module = trl if hasattr(trl, f"{name}Trainer") else importlib.import_module(f"trl.experimental.{name.lower()}")
    return getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")


def trl_code():
    """Returns the functions and classes of each of TRL's loaded modules, and the members of each of its classes."""
    configs_that_record = trl.GRPOConfig, trl.RLOOConfig
    code = {}
    for name, module in list(sys.modules.items()):
        # TRL's lazy packages are left out, because they gain names as those are used.
        if name.startswith("trl.") and type(module) is types.ModuleType:
            classes = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]
            for owner in (module, *classes):
                members = vars(owner).items()
                code[owner] = {key: value for key, value in members if callable(value) or hasattr(value, "__get__")}
    for config_class in configs_that_record:  # A contract test shows that the recording changes no config.
        del code[config_class]["__post_init__"]
    return code


def assert_trl_is_unchanged(earlier_code):
    present_code = trl_code()
    assert [owner for owner, members in earlier_code.items() if present_code[owner] != members] == []


def noisy_reward(completion_ids, log_metric, **other_columns):
    np.random.rand()  # The ranks that run no rewards fall behind in this stream.
    log_metric("first_token", completion_ids[0][0])
    return [sum(ids) % 7 + torch.rand(()).item() for ids in completion_ids]


def _row(name, index):
    prompt, answer = TEXTS[index], TEXTS[index][::-1]
    if name == "SFT":
        return {"text": prompt}
    if name == "KTO":
        return {"prompt": prompt, "completion": answer, "label": index % 3 > 0}
    if name == "GKD":
        return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}
    if name in (*WITH_REWARDS, "Distillation"):
        return {"prompt": prompt}
    return {"prompt": prompt, "chosen": answer, "rejected": TEXTS[index - 3]}


def _trainer_arguments(name, models, options):
    """Returns the trainer's arguments other than its model and config, and removes from `options` those it used."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "policy")
    rows = [_row(name, index) for index in range(len(TEXTS))]
    if options.pop("long_prompts", False):
        rows = [{**row, "prompt": row["prompt"] + string.ascii_uppercase} for row in rows]
    arguments = {"processing_class": tokenizer}
    if name in WITH_REWARDS:
        arguments["reward_funcs"] = [options.pop("reward", noisy_reward), str(models / "reward")]
    if name in ("GKD", "Distillation"):
        arguments["teacher_model"] = AutoModelForCausalLM.from_pretrained(models / "teacher")
    if "ref_model" in options:
        arguments["ref_model"] = AutoModelForCausalLM.from_pretrained(models / options.pop("ref_model"))
    if options.pop("two_teachers", False):
        arguments["teacher_model"] = {"a": arguments["teacher_model"], "b": str(models / "gpt2")}
        rows = [{**row, "teacher_id": "a" if index % 5 else "b"} for index, row in enumerate(rows)]
    if options.pop("lora", False):
        arguments["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    if "environment_factory" in options:
        arguments["environment_factory"] = options.pop("environment_factory")
        tokenizer.chat_template = trl.chat_template_utils.qwen3_chat_template
        rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    if "rollout_func" in options:
        arguments["rollout_func"] = options.pop("rollout_func")
    # Evaluation is one batch of four: either one prompt's four completions, or three rows and a gap.
    eval_rows = rows[:1] if name in WITH_REWARDS else rows[:3]
    arguments["train_dataset"] = datasets.Dataset.from_list(rows)
    arguments["eval_dataset"] = datasets.Dataset.from_list(eval_rows)
    return arguments


def _config_arguments(name, replicas):
    arguments = {
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "per_device_eval_batch_size": 4 // replicas,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 1000.0,
        "max_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
    }
    if name in WITH_REWARDS:
        arguments.update(num_generations=4, beta=0.1, max_completion_length=6)
    elif name == "Distillation":
        arguments.update(max_completion_length=6)
    elif name == "GKD":
        arguments.update(max_new_tokens=6)
    return arguments


def _on_disk(dataset, folder):
    if dist.get_rank() == 0:
        dataset.save_to_disk(folder)
    dist.barrier()
    return datasets.load_from_disk(folder)


def _build(name, models, folder, ours, stage, model="policy", section=None, **options):
    """Returns the trainer, its trainable weights, and a list that gets the size of each tile of logits."""
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    trainer_class, config_class = classes_of(name)
    trl_before = trl_code()
    replicas = dist.get_world_size()
    if ours:
        trainer_class = type("Long", (SequenceParallelMixin, trainer_class), {})
        replicas //= 2
    assert_trl_is_unchanged(trl_before)

    if name == "Reward":
        model = AutoModelForSequenceClassification.from_pretrained(models / "reward")
        tile_sizes = []
    else:
        model = AutoModelForCausalLM.from_pretrained(models / model)
        tile_sizes = watch_logits(model)
    arguments = _trainer_arguments(name, models, options)
    if "precompute_ref_log_probs" in options:  # TRL puts its cache beside the data set's files.
        for key in ("train_dataset", "eval_dataset"):
            arguments[key] = _on_disk(arguments[key], folder / key)
    deepspeed_config = auto_config(stage, {"tiled_loss": LOSS_TILE, **(section or {})}, reduce_bucket_size=9999)
    start = weights(model)  # Precomputing in the constructor partitions the weights under ZeRO-3.
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        config = config_class(folder, deepspeed=deepspeed_config, **_config_arguments(name, replicas) | options)
        trainer = trainer_class(model=model, args=config, **arguments)
    assert_trl_is_unchanged(trl_before)
    if "peft_config" in arguments:
        start = weights(trainer.model)
    return trainer, start, tile_sizes


@on_cpu_ranks
def fit(name, models, folder, ours, stage, resume=None, **options):
    """Trains for two steps, evaluates, and returns the `Run`.

    It also asserts that defining, building and training the trainer leave TRL as it was, and that with the mixin the
    policy's head makes no more than a tile of logits, and all ranks join in sampling.
    """
    trainer, start, tile_sizes = _build(name, models, folder, ours, stage, **options)
    trainer.prompts_rolled_out = 0
    trl_before = trl_code()
    with mock.patch.object(ShardedCache, "decode", autospec=True, side_effect=ShardedCache.decode) as decode:
        trainer.train(resume_from_checkpoint=resume)
    samples_itself = not options.keys() & {"use_vllm", "rollout_func", "generation_kwargs", "lmbda"}
    if ours and name in (*WITH_REWARDS, "Distillation", "GKD") and samples_itself:
        assert decode.called
    assert_trl_is_unchanged(trl_before)
    if ours and name not in ("Reward", *WITH_WHOLE_LOGITS):
        assert max(tile_sizes) <= LOSS_TILE, tile_sizes
        assert max(tile_sizes) > 0 or dist.get_rank() % 2 == 0  # A first shard may hold only the prompt.

    ignored = TIMING_METRICS
    if name in WITH_WHOLE_LOGITS:  # These trainers average the logits over padding, where ours are 0.
        ignored = (*ignored, "logits/")
    logs = []
    for entry in trainer.state.log_history:
        logs.append({key: value for key, value in entry.items() if not any(word in key for word in ignored)})
    return Run(logs, update_since(start, trainer.model), trainer.prompts_rolled_out)


@on_cpu_ranks
def copies_in_training(name, models, folder, **options):
    """Trains with the mixin, and returns the share of the tokens that were copies, in each pass with a gradient."""
    trainer, _, _ = _build(name, models, folder, True, 2, long_prompts=True, eval_strategy="no", **options)
    shares = []

    def record(*args):
        layout = Layout(*args)
        if torch.is_grad_enabled():
            shares.append(layout.copies / (layout.count + layout.copies))
        return layout

    with mock.patch("deepspeed_alst.models.forward.prepared.Layout", record):
        trainer.train()
    return shares


@on_cpu_ranks
def checks_of_the_model(name, models, folder, steps):
    """Trains with the mixin, and returns how often any model was checked."""
    trainer, _, _ = _build(name, models, folder, True, 2, eval_strategy="no", max_steps=steps)
    with mock.patch.object(model_checks, "check_token_wise", side_effect=model_checks.check_token_wise) as check:
        trainer.train()
    return check.call_count


@on_cpu_ranks
def most_logits_at_once(name, models, folder, ours, stage):
    """Trains, and returns the most tokens for which any model held logits in one tensor."""
    trainer, _, _ = _build(name, models, folder, ours, stage)
    with Shapes() as shapes:
        trainer.train()
    return max(shapes.rows(VOCABULARY) - {POLICY_WIDTH, TEACHER_WIDTH})  # The heads' weights are as wide as logits.
