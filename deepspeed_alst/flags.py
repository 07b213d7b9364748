"""Defines the flags that several commands share.

This module imports nothing slow, so that `--help` and a wrong flag are answered at once.
"""

import argparse
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

# A switch also has the form `--no-...`, with which the command line overrules a recipe.
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": False}
_UNITS = {"K": 1024, "M": 1024**2, "G": 1024**3, "T": 1024**4}


@dataclass(frozen=True)
class Source:
    """A `Source` is one file, folder or data set, with the settings that it does not share with the other sources."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "coerce_numbers_to_str": True}

    path: str
    name: str | None = None
    split: str | None = None
    subset: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    weight: float | None = None


def at_least(minimum: int) -> Callable[[str], int]:
    """Returns an argparse `type` for whole numbers from `minimum` up."""

    def number(text: str) -> int:
        if not text.strip().removeprefix("+").isdigit() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {minimum} or more")
        return int(text)

    return number


def real(above_zero: bool = False) -> Callable[[str], float]:
    """Returns an argparse `type` for finite numbers that are not negative."""

    def number(text: str) -> float:
        value = float(text)
        if above_zero and not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
        if not 0 <= value < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number, 0 or more")
        return value

    return number


def size_in_bytes(text: str) -> float | None:
    """Parses a size such as "80GB", or returns None. Memory is sold in powers of two, so GB means the same as GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(?:i?B)?", text.strip(), re.IGNORECASE)
    if match is None:
        return None
    return float(match[1]) * _UNITS[match[2].upper()]


def token_count(text: str) -> int:
    """Parses a number of tokens. Context lengths are named in powers of two, so 128K is 131,072 and 1M is 1,048,576."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KM])", text.strip(), re.IGNORECASE)
    if match:
        text = str(int(float(match[1]) * _UNITS[match[2].upper()]))
    try:
        return at_least(2)(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens such as 4096, 128K or 1M") from None


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object. Quote it whole, as in '{{"key": true}}'""")
    return value


def _field_and_column(text: str) -> tuple[str, str]:
    field_name, _, column = text.partition("=")
    if not column:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=COLUMN, such as text=body")
    return field_name, column


def require_flags(parser: argparse.ArgumentParser, args: argparse.Namespace, *flags: str) -> None:
    """Exits if one of `flags` has no value. argparse cannot require them itself, because a recipe may hold them."""
    missing = [flag for flag in flags if not getattr(args, attribute_of(flag))]
    if missing:
        parser.error(f"the following arguments are required: {', '.join(missing)}")


def attribute_of(flag: str) -> str:
    """Returns the name under which argparse stores a flag, such as `max_length` for `--max-length`."""
    return flag.lstrip("-").replace("-", "_")


def add_override_flag(parser: argparse.ArgumentParser) -> None:
    example = """'{"rope_parameters": {"rope_type": "yarn", "factor": 4}}'"""
    _add_json_flag(parser, "--config-overrides", f"changes to the model's config, such as {example}")


def _add_json_flag(parser: argparse.ArgumentParser, flag: str, help_text: str) -> None:
    parser.add_argument(flag, type=json_object, default={}, metavar="JSON", help=help_text)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", help="a YAML file with any of these flags; those given here win")
    add("--model", help="hub name or folder")
    add("--trust-remote-code", **SWITCH, help="run the model's own Python files")
    add("--data", nargs="+", help="text, JSON, CSV or Parquet files, folders, or data sets on the hub")
    add("--weights", nargs="+", type=real(above_zero=True), help="each source's share of the tokens, such as 3 1")
    add("--split", help="of a data set, or all (default: train)")
    add("--subset", help="of a data set that has several")
    add("--eval-data", nargs="+", help="like --data; its loss is computed before the first step and after the last")
    add("--eval-split", help="of --eval-data, or without that of --data (default: validation, or else test)")
    add(
        "--columns",
        nargs="+",
        type=_field_and_column,
        default=[],
        metavar="FIELD=COLUMN",
        help="other names, such as text=body",
    )
    add("--chat-template", help="a .jinja file, or a model whose template to use (default: the model's own)")
    _add_json_flag(
        parser, "--chat-template-kwargs", """variables for the template, such as '{"enable_thinking": false}'"""
    )
    _add_json_flag(parser, "--processor-kwargs", """for the processor of images and videos, such as '{"fps": 1}'""")
    add(
        "--long-chats",
        choices=("split", "truncate", "skip", "error"),
        default="split",
        help="what happens to a chat, or prompt and completion, that is longer than a row (default: split)",
    )
    add("--parse-special-tokens", **SWITCH, help="read a special token's spelling as that token")
    add("--skip-bad-rows", **SWITCH, help="count and leave out rows that cannot be used, instead of stopping")


def settle_data_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Checks the data flags, and sets `args.sources` and `args.eval_sources` to lists of `Source`.

    A recipe may have set those two already, with settings for each source.
    """
    args.columns = dict(args.columns)
    args.sources = getattr(args, "sources", None) or [Source(path) for path in args.data or ()]
    args.eval_sources = getattr(args, "eval_sources", None) or [Source(path) for path in args.eval_data or ()]
    if args.eval_split and not args.eval_data:
        # The run evaluates on another split of its training sources.
        args.eval_data = args.data
        args.eval_sources = [replace(source, split=None, weight=None) for source in args.sources]
    _settle_weights(parser, args)


def _settle_weights(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Makes `args.weights` agree with the weights of `args.sources`. The flag wins over a recipe's sources."""
    if args.weights:
        if len(args.weights) != len(args.sources):
            parser.error(f"--weights needs one number for each of the {len(args.sources)} sources of --data")
        pairs = zip(args.sources, args.weights, strict=True)
        args.sources = [replace(source, weight=weight) for source, weight in pairs]
    weights = [source.weight for source in args.sources if source.weight is not None]
    if weights and (len(weights) < len(args.sources) or not all(0 < weight < math.inf for weight in weights)):
        parser.error("give every source of data a weight above 0, or none of them")
    if any(source.weight is not None for source in args.eval_sources):
        parser.error("a source of eval_data takes no weight, as each has a loss of its own")
    args.weights = weights or None


def add_lora_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--lora-rank", type=at_least(1), help="train LoRA adapters of this rank instead of all weights")
    add("--lora-alpha", type=real(above_zero=True), help="(default: twice the rank)")
    add("--lora-targets", nargs="+", help="module names (default: all linear layers)")


def check_lora_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if (args.lora_alpha or args.lora_targets) and not args.lora_rank:
        parser.error("--lora-alpha and --lora-targets need --lora-rank")
