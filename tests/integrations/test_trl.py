"""TRL's trainers on four ranks at size 2, against the plain ones on two ranks: one device for each replica."""

import contextlib
import importlib
import pkgutil
import string
import warnings
from unittest import mock

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
import trl.experimental
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from deepspeed_alst import SequenceParallelMixin
from deepspeed_alst.integrations.trl import EXACT, TrlSupport
from deepspeed_alst.verifier.shrink import VOCABULARY
from tests.harness import Shapes, assert_close, build, fails_everywhere, since, tiny, watch_logits, weights
from tests.integrations.test_trainer import on_cpu_ranks
from tests.vision import letter_tokenizer

TILE = 5
TEXTS = [string.ascii_lowercase[at % 7 :][: 3 + at * 5 % 13] for at in range(16)]
PAIRS = [{"prompt": text, "chosen": text[::-1], "rejected": TEXTS[at - 3]} for at, text in enumerate(TEXTS)]
PROMPTS = [{"prompt": text} for text in TEXTS]
ROWS = {
    **dict.fromkeys(["DPO", "ORPO", "CPO", "Reward"], PAIRS),
    **dict.fromkeys(["GRPO", "GMPO", "RLOO", "Distillation"], PROMPTS),
    "SFT": [{"text": text} for text in TEXTS],
    "KTO": [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": at % 3 > 0} for at, row in enumerate(PAIRS)
    ],
    "GKD": [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]}
        for row in PAIRS
    ],
}
TIMED = ("runtime", "second", "time", "flos")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder of tiny models, each with a tokenizer of single letters."""
    folder, tokenizer = tmp_path_factory.mktemp("trl"), letter_tokenizer()
    turns = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}a:{% endif %}"
    for name, model in {
        "policy": build(tiny()),
        "gpt2": build(tiny("gpt2")),
        "experts": build(tiny("mixtral", router_aux_loss_coef=0.3)),
        "no_experts": build(tiny("granitemoehybrid", num_local_experts=0, layer_types=["attention"] * 2)),
        "teacher": build(tiny("cohere", hidden_size=32, logit_scale=0.7)),
        "reward": build(tiny("qwen3", num_labels=1), kind=AutoModelForSequenceClassification),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def classes_of(name):
    home = trl if hasattr(trl, f"{name}Trainer") else importlib.import_module(f"trl.experimental.{name.lower()}")
    return getattr(home, f"{name}Trainer"), getattr(home, f"{name}Config")


def noisy_reward(completion_ids, log_metric, **more):
    log_metric("first_token", completion_ids[0][0])
    return [sum(ids) % 7 + torch.rand(()).item() for ids in completion_ids]


def broken_reward(prompts, **more):
    return [0.0] * (len(prompts) if dist.get_rank() == 0 else 1)


def rollout(prompts, trainer):
    """It samples from the policy, and counts its prompts."""
    trainer.rolled_out += len(prompts)
    ids, answers = trainer.processing_class(prompts)["input_ids"], []
    with trl.models.unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        for row in ids:
            tokens = model.generate(torch.tensor([row]), do_sample=True, min_new_tokens=4, max_new_tokens=4)
            answers.append(tokens[0, len(row) :].tolist())
    return {"prompt_ids": ids, "completion_ids": answers, "logprobs": None, "unpicklable": lambda: None}


def broken_rollout(prompts, trainer):
    if dist.get_rank() > 0:
        raise OSError("The sampler is down.")
    return rollout(prompts, trainer)


class Observing:
    def reset(self, **row):
        return string.ascii_lowercase[torch.randint(26, ())]


class Scoring(Observing):
    def get_reward(self):
        return torch.rand(()).item()


class Unscorable(Observing):
    def get_reward(self):
        raise OSError("The judge is down.")


class Crashing:
    def reset(self, **row):
        raise OSError("The sandbox is down.")


def _arguments(name, models, options):
    """What the trainer takes besides the model and its config, which gets what is left of `options`."""
    given = {"processing_class": transformers.AutoTokenizer.from_pretrained(models / "policy")}
    rows = datasets.Dataset.from_list(ROWS[name])
    if name in ("GRPO", "GMPO", "RLOO"):
        given["reward_funcs"] = [options.pop("reward", noisy_reward), str(models / "reward")]
        options.update({"num_generations": 4, "beta": 0.1, "max_completion_length": 6, **options})
    if name in ("GKD", "Distillation"):
        given["teacher_model"] = AutoModelForCausalLM.from_pretrained(models / "teacher")
        options["max_new_tokens" if name == "GKD" else "max_completion_length"] = 6
    if "ref_model" in options:
        given["ref_model"] = AutoModelForCausalLM.from_pretrained(models / options.pop("ref_model"))
    if options.pop("two_teachers", False):
        given["teacher_model"] = {"a": given["teacher_model"], "b": str(models / "gpt2")}
        rows = rows.add_column("teacher_id", ["a" if at % 5 else "b" for at in range(len(rows))])
    if options.pop("lora", False):
        given["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    if "environment_factory" in options:
        given["environment_factory"] = options.pop("environment_factory")
        given["processing_class"].chat_template = trl.chat_template_utils.qwen3_chat_template
        rows = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    if "rollout_func" in options:
        given["rollout_func"] = options.pop("rollout_func")
    return {**given, "train_dataset": rows, "eval_dataset": rows.select(range(6))}


@on_cpu_ranks
def _fit(name, models, folder, ours, stage, model="policy", section=None, resume=None, watch=False, **options):
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    plain, config_class = classes_of(name)
    kind = type("Long", (SequenceParallelMixin, plain), {}) if ours else plain
    config = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
    )
    config |= {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 9999, "stage3_param_persistence_threshold": 0}
    config["sequence_parallel"] = {"size": 2, "tiled_mlp": 17, "tiled_loss": TILE, **(section or {})}
    config["sequence_parallel"] = {key: value for key, value in config["sequence_parallel"].items() if value}
    loader = AutoModelForSequenceClassification if name == "Reward" else AutoModelForCausalLM
    model = loader.from_pretrained(models / ("reward" if name == "Reward" else model))
    given = _arguments(name, models, options)
    for key in ("train_dataset", "eval_dataset") if "precompute_ref_log_probs" in options else ():
        given[key].save_to_disk(folder / key) if dist.get_rank() == 0 else None  # TRL's cache lies beside it.
        dist.barrier()
        given[key] = datasets.load_from_disk(folder / key)
    arguments = {
        **{"output_dir": folder, "deepspeed": config, "report_to": [], "disable_tqdm": True, "bf16": False},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2},
        **{"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 1000.0, "max_steps": 2, "logging_steps": 1},
        **{"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no", **options},
    }
    sizes = [] if name == "Reward" else watch_logits(model)
    start = None if "peft_config" in given else weights(model)  # Precomputing partitions them under ZeRO-3.
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        trainer = kind(model=model, args=config_class(**arguments), **given)
    trainer.rolled_out, start = 0, start or weights(trainer.model)
    with Shapes() if watch else contextlib.nullcontext() as shapes:
        trainer.train(resume_from_checkpoint=resume)
    if watch:  # of any model, but for the heads' weights
        return max(shapes.rows(VOCABULARY) - {32, 64})
    if ours and name not in ("Reward", "ORPO", "CPO"):
        assert 0 < max(sizes) <= TILE, sizes
    left_out = (*TIMED, "logits/") if name in ("ORPO", "CPO") else TIMED  # These two average over padding.
    logs = [{k: v for k, v in entry.items() if not any(map(k.count, left_out))} for entry in trainer.state.log_history]
    return logs, {key: change.tolist() for key, change in since(start, trainer.model).items()}, trainer.rolled_out


def more(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


CASES = [
    ("DPO", 3, {"use_weighting": True, "loss_type": ["sigmoid", "sft"]}),
    more("KTO", 2, {"lora": True}),
    ("GRPO", 3, {"steps_per_generation": 1, "entropy_coef": 0.1, "temperature": 0.8}),
    more("GRPO", 2, {"rollout_func": rollout, "generation_batch_size": 16, "loss_type": "grpo"}),
    more("RLOO", 1, {}),
    more("Reward", 3, {}),
    more("GKD", 3, {"seq_kd": True}),
    ("Distillation", 3, {"beta": 0.3, "temperature": 0.8, "two_teachers": True}),
    more("DPO", 3, {"lora": True}),
    more("DPO", 0, {"model": "experts"}),
    more("DPO", 2, {"model": "no_experts"}),
    more("SFT", 2, {"model": "no_experts"}),
    more("DPO", 2, {"section": {"tiled_mlp": None}}),
    # Against its own precomputed values a policy ties, and rounding decides the first step's rewards/accuracies.
    more("DPO", 2, {"precompute_ref_log_probs": True, "ref_model": "teacher"}),
    more("DPO", 3, {"sync_ref_model": True, "ref_model_sync_steps": 1, "section": {"ring_size": 2}}),
    more("KTO", 2, {}),
    more("KTO", 3, {"precompute_ref_log_probs": True}),
    more("GRPO", 3, {"rollout_func": rollout}),
    more("GRPO", 3, {"lora": True, "num_iterations": 2, "top_entropy_quantile": 0.73}),
    more("GRPO", 0, {"model": "gpt2", "scale_rewards": "batch", "loss_type": "bnpo", "log_completions": True}),
    more("GRPO", 2, {"cast_lm_head_to_fp32": True, "section": {"disable_in_eval": True}}),
    more("GRPO", 3, {"environment_factory": Observing}),
    more("GMPO", 2, {}),
    more("RLOO", 3, {"lora": True, "normalize_advantages": True}),
    more("Reward", 2, {"lora": True, "center_rewards_coefficient": 0.1}),
    more("GKD", 2, {"lmbda": 0.0, "beta": 0.0}),
    more("Distillation", 2, {"beta": 1.0, "lora": True}),
    more("Distillation", 2, {"environment_factory": Scoring}),
    more("GRPO", 2, {"environment_factory": Scoring}),
    more("ORPO", 2, {}),
    more("CPO", 2, {}),
]


def assert_same_runs(ours, plain):
    assert len(ours[0][0]) == 4
    for run in ours:
        for mine, theirs in zip(run[0], plain[0][0], strict=True):
            assert mine == pytest.approx(theirs, rel=2e-4, abs=2e-5, nan_ok=True)
    assert_close(*({key: torch.tensor(change) for key, change in run[0][1].items()} for run in (ours, plain)))


@pytest.mark.parametrize(("name", "stage", "options"), CASES, ids=lambda v: "+".join(v) if type(v) is dict else None)
def test_updates_and_metrics_equal_the_plain_trainers(ranks, models, tmp_path, name, stage, options):
    plain = ranks(2).run(_fit, name, models, tmp_path / "plain", False, stage, timeout=120, **options)
    ours = ranks(4).run(_fit, name, models, tmp_path / "ours", True, stage, timeout=120, **options)
    assert_same_runs(ours, plain)
    assert [run[2] for run in ours] == [plain[0][2], 0, plain[1][2], 0]


@pytest.mark.extended
@pytest.mark.parametrize(("name", "stage"), [("DPO", 3), ("GRPO", 2), ("GRPO", 3), ("GKD", 2), ("Reward", 2)])
def test_a_resumed_run_equals_the_plain_trainers(ranks, models, tmp_path, name, stage):
    runs = []
    for world in (4, 2):
        arguments = _fit, name, models, tmp_path / str(world), world == 4, stage
        ranks(world).run(*arguments, save_strategy="steps", save_steps=1)
        runs.append(ranks(world).run(*arguments, resume=str(tmp_path / f"{world}/checkpoint-1")))
    assert_same_runs(*runs)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward", "GKD", "GRPO", "RLOO", "Distillation"])
def test_in_bf16(ranks, models, tmp_path, name):
    options = {"max_steps": 1, "eval_strategy": "no", **({"lmbda": 0.0} if name == "GKD" else {})}

    def fit(world, bf16):
        return ranks(world).run(_fit, name, models, tmp_path, world == 4, 3, bf16=bf16, **options)[0]

    ours, plain = fit(4, True), fit(2, True)
    expected = fit(2, False) if name == "GKD" else plain  # Plain GKD's divergence is in bf16, and 6% from fp32's.
    assert ours[0][0]["loss"] == pytest.approx(expected[0][0]["loss"], rel=0.03)
    assert_close(*({key: torch.tensor(change) for key, change in run[1].items()} for run in (ours, plain)), 0.2)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO", "RLOO", "GKD", "Distillation"])
def test_no_model_makes_more_than_a_tile_of_logits(ranks, models, tmp_path, name):
    """The token-wise check has 11 tokens, and sampling one for each of 4 rows."""
    ours, plain = (ranks(world).run(_fit, name, models, tmp_path, world == 4, 3, watch=True) for world in (4, 2))
    assert max(ours) <= 11 < max(plain)


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        (2, {"use_vllm": True}, "use_vllm cannot"),
        more(3, {"ds3_gather_for_generation": False}, "ds3_gather_for_generation=False cannot"),
        (2, {"section": {"loss_reduction": "sample"}}, "loss_reduction"),
        (2, {"num_generations": 16}, "sample 8 completions at a time"),
        more(2, {"reward": broken_reward}, "returned 1 rewards"),
        (3, {"rollout_func": broken_rollout}, "The sampler is down"),
        more(3, {"environment_factory": Crashing}, "The sandbox is down"),
        more(3, {"rollout_func": rollout, "ds3_gather_for_generation": False}, "ZeRO-3 has partitioned"),
    ],
    ids=lambda v: "+".join(v) if type(v) is dict else "",
)
def test_faults_reach_every_rank(ranks, models, tmp_path, stage, options, message):
    fails_everywhere(ranks(4), message, _fit, "GRPO", models, tmp_path, True, stage, eval_strategy="no", **options)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["GRPO", "Distillation"])
def test_a_fault_in_an_environments_reward_reaches_every_rank(ranks, models, tmp_path, name):
    fails_everywhere(ranks(4), "judge is down", _fit, name, models, tmp_path, True, 2, environment_factory=Unscorable)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_trainer_is_tested_or_refused():
    packages = pkgutil.iter_modules(trl.experimental.__path__, "trl.experimental.")
    homes = [
        trl,
        *(importlib.import_module(each.name) for each in packages if each.ispkg and "openreward" not in each.name),
    ]
    trainers = {getattr(home, name) for home in homes for name in dir(home) if name.endswith("Trainer")}
    tested = {classes_of(name)[0] for name in ["SFT", *(getattr(case, "values", case)[0] for case in CASES)]}
    assert {kind.__name__ for kind in tested} == {*EXACT} and len(trainers) > len(tested)
    for trainer in trainers:
        kind = type("Long", (SequenceParallelMixin, trainer), {})
        is_alias = trainer.__base__ in tested and [name for name in vars(trainer) if "__" not in name] == []
        if trainer in tested or (is_alias and "bema" not in trainer.__module__):
            TrlSupport(object.__new__(kind))
        else:
            with pytest.raises(ValueError, match=f"{trainer.__name__} cannot be combined"):
                kind()
