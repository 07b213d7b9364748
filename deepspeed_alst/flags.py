"""Flags that the commands share. It imports nothing slow, so that --help and a wrong flag answer at once."""

import argparse
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": False}  # --no-... overrules a recipe.


@dataclass(frozen=True)
class Source:
    """One file, folder or data set, with the settings that it does not share with the others."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "coerce_numbers_to_str": True}

    path: str
    name: str | None = None
    split: str | None = None
    subset: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    weight: float | None = None


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().removeprefix("+").isdigit() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} or more")
        return int(text)

    return number


def real(above_zero: bool = False) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= float(text) < math.inf or (above_zero and not float(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number{' above 0' if above_zero else ', 0 or more'}")
        return float(text)

    return number


def size_in_bytes(text: str) -> float | None:
    """Memory is sold in powers of two, so GB and GiB mean the same here."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(?:i?B)?", text.strip(), re.IGNORECASE)
    return float(found[1]) * 1024 ** (1 + "KMGT".index(found[2].upper())) if found else None


def token_count(text: str) -> int:
    """Context lengths are named in powers of two, so 128K is 131,072 and 1M is 1,048,576."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KM])", text.strip(), re.IGNORECASE)
    if found:
        text = str(int(float(found[1]) * (1024 if found[2].upper() == "K" else 1024**2)))
    try:
        return at_least(2)(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens such as 4096, 128K or 1M") from None


def add_override_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-overrides",
        **_json_flag(),
        help="""changes to the model's config, such as '{"rope_parameters": {"rope_type": "yarn", "factor": 4}}'""",
    )


def _json_flag() -> dict[str, Any]:
    return {"type": json_object, "default": {}, "metavar": "JSON"}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object. Quote it whole, as in '{{"key": true}}'""")
    return value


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
    add("--columns", nargs="+", type=_pair, default=[], metavar="FIELD=COLUMN", help="other names, such as text=body")
    add("--chat-template", help="a .jinja file, or a model whose template to use (default: the model's own)")
    add(
        "--chat-template-kwargs",
        **_json_flag(),
        help="""variables for the template, such as '{"enable_thinking": false}'""",
    )
    add(
        "--processor-kwargs",
        **_json_flag(),
        help="""for the processor of images and videos, such as '{"fps": 1}'""",
    )
    add(
        "--long-chats",
        choices=("split", "truncate", "skip", "error"),
        default="split",
        help="what happens to a chat, or prompt and completion, that is longer than a row (default: split)",
    )
    add("--parse-special-tokens", **SWITCH, help="read a special token's spelling as that token")
    add("--skip-bad-rows", **SWITCH, help="count and leave out rows that cannot be used, instead of stopping")


def require_flags(parser: argparse.ArgumentParser, args: argparse.Namespace, *flags: str) -> None:
    """argparse cannot require these flags itself, as a recipe may hold them."""
    if missing := [flag for flag in flags if not getattr(args, flag.removeprefix("--").replace("-", "_"))]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")


def settle_data_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Adds `sources` and `eval_sources`, which a recipe may have given already."""
    args.columns = dict(args.columns)
    sources = getattr(args, "sources", None) or [Source(path) for path in args.data or ()]
    args.eval_sources = getattr(args, "eval_sources", None) or [Source(path) for path in args.eval_data or ()]
    if args.eval_split and not args.eval_data:
        args.eval_data, args.eval_sources = args.data, [replace(each, split=None, weight=None) for each in sources]
    if args.weights:
        if len(args.weights) != len(sources):
            parser.error(f"--weights needs one number for each of the {len(sources)} sources of --data")
        sources = [replace(source, weight=weight) for source, weight in zip(sources, args.weights, strict=True)]
    weights = [source.weight for source in sources if source.weight is not None]
    if weights and (len(weights) < len(sources) or not all(0 < weight < math.inf for weight in weights)):
        parser.error("give every source of data a weight above 0, or none of them")
    if any(source.weight is not None for source in args.eval_sources):
        parser.error("a source of eval_data takes no weight, as each has a loss of its own")
    args.sources, args.weights = sources, weights or None


def _pair(text: str) -> tuple[str, str]:
    field, _, column = text.partition("=")
    if not column:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=COLUMN, such as text=body")
    return field, column


def add_lora_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--lora-rank", type=at_least(1), help="train LoRA adapters of this rank instead of all weights")
    add("--lora-alpha", type=real(above_zero=True), help="(default: twice the rank)")
    add("--lora-targets", nargs="+", help="module names (default: all linear layers)")


def check_lora_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if (args.lora_alpha or args.lora_targets) and not args.lora_rank:
        parser.error("--lora-alpha and --lora-targets need --lora-rank")
