"""Defines and checks the flags of the training command."""

import argparse

from deepspeed_alst import __version__
from deepspeed_alst.flags import (
    SWITCH,
    add_data_flags,
    add_lora_flags,
    add_override_flag,
    at_least,
    check_lora_flags,
    real,
    require_flags,
    settle_data_flags,
    token_count,
)
from deepspeed_alst.recipe import with_recipe


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    """Returns the checked flags of `argv` and of its recipe. A wrong flag ends the process, as in argparse."""
    parser = make_parser()
    args = with_recipe(parser, argv)
    require_flags(parser, args, "--deepspeed_config", "--output-dir", "--max-length", "--model")
    if args.steps != 0:
        require_flags(parser, args, "--data")
    settle_data_flags(parser, args)
    if not args.eval_data:
        if args.eval_every:
            parser.error("--eval-every needs --eval-data")
        if args.eval_needles:
            parser.error("--eval-needles needs --eval-data")
        if args.steps == 0:
            parser.error("--steps 0 needs --eval-data")
    check_lora_flags(parser, args)
    return args


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "deepspeed --module deepspeed_alst.train",
        description="Fine-tune a language or vision-language model on long sequences.",
    )
    add = parser.add_argument
    add("--version", action="version", version=f"deepspeed_alst {__version__}")
    add("--deepspeed_config", "--deepspeed-config", help="DeepSpeed config, with sequence_parallel")
    add("--output-dir", help="for metrics.jsonl, checkpoints and final; shared by all nodes")
    add("--max-length", type=token_count, help="tokens in a packed row, such as 4096 or 256K")
    add_data_flags(parser)
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument(
        "--steps", type=at_least(0), help="optimizer steps; 0 only evaluates (default: one pass over the data)"
    )
    duration.add_argument("--epochs", type=real(above_zero=True), help="passes over the data, such as 3 or 0.5")
    add("--learning-rate", type=real(), help="the peak rate (default: the config's, or else 2e-5)")
    add("--weight-decay", type=real(), help="not on norms and biases (default: the config's, or else 0)")
    add("--warmup-steps", type=at_least(0), help="(default: the config's, or else none)")
    add("--seed", type=at_least(0), default=0, help="for the order of rows, dropout and new weights (default: 0)")
    add("--eval-every", type=at_least(1), help="also evaluate every so many steps")
    add("--eval-needles", **SWITCH, help="also test whether the model finds facts hidden in the evaluation text")
    add("--save-every", type=at_least(1), help="save a checkpoint every so many steps, and after the last")
    add("--keep-checkpoints", type=at_least(1), default=2, help="how many to keep (default: 2)")
    add("--resume", **SWITCH, help="go on from the newest checkpoint in --output-dir")
    add_lora_flags(parser)
    add("--freeze-tower", **SWITCH, help="do not train the vision tower; a projector beside it still is")
    add("--attn-implementation", help="as in transformers, such as flash_attention_2")
    add(
        "--extend-context",
        nargs="?",
        const="auto",
        choices=("auto", "yarn", "linear"),
        help="scale the rotary positions to --max-length (default: YaRN, or the scaling that the model has)",
    )
    add("--no-extend-context", dest="extend_context", action="store_const", const=None, help="overrule a recipe")
    add_override_flag(parser)
    # DeepSpeed's launcher passes --local_rank, and scripts that were written for it pass --deepspeed.
    add("--local_rank", type=int, help=argparse.SUPPRESS)
    add("--deepspeed", action="store_true", help=argparse.SUPPRESS)
    return parser
