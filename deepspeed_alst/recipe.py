"""Recipes: YAML files that hold a run's flags, its DeepSpeed config, and settings for each source of data."""

import argparse
import difflib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from deepspeed_alst.flags import Source

FILE = "recipe.yaml"
_NOT_OF_THE_RUN = ("recipe", "resume", "local_rank", "deepspeed", "run", "sources", "eval_sources", "weights")
_SOURCES = {"data": "sources", "eval_data": "eval_sources"}
_PATHS = ("model", "output_dir", "deepspeed_config", "chat_template", *_SOURCES)
_OTHER_NAMES = {"deepspeed": "deepspeed_config"}


def with_recipe(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, ignored: Collection[str] = ()
) -> argparse.Namespace:
    """Parses the flags, and takes those that are not given from `--recipe`. That may also hold the `ignored` keys."""
    args = parser.parse_args(argv)
    if not args.recipe:
        return args
    unset = object()  # argparse leaves a value that the namespace already has, unless its flag is given.
    parsed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(vars(args), unset)))
    given = {key: value for key, value in vars(parsed).items() if value is not unset}
    try:
        recipe = {key: value for key, value in _read(Path(args.recipe)).items() if value is not None}
        if given.keys() & {"steps", "epochs"}:
            recipe = {key: value for key, value in recipe.items() if key not in ("steps", "epochs")}
        values = _parsed(parser, recipe, vars(args).keys() - {"recipe", *_SOURCES.values()}, ignored, given)
    except (OSError, ValueError, YAMLError, argparse.ArgumentError) as error:
        parser.error(f"--recipe {args.recipe}: {error}")
    return argparse.Namespace(**values | given)


def write_recipe(args: argparse.Namespace, config: Mapping[str, Any], folder: Path) -> None:
    """Writes the recipe that repeats this run, with the DeepSpeed `config` inline."""
    values = {key: value for key, value in vars(args).items() if key not in _NOT_OF_THE_RUN}
    for flag, sources in _SOURCES.items():
        values[flag] = [_spelled(source) for source in getattr(args, sources)]
    values = {key: value for key, value in values.items() if value is not False and value not in (None, [], {})}
    yaml = YAML()
    yaml.indent(sequence=4, offset=2)
    yaml.dump(json.loads(json.dumps(values | {"deepspeed_config": config})), folder / FILE)


def _spelled(source: Source) -> Any:
    values = {key: value for key, value in vars(source).items() if value}
    return values if len(values) > 1 else source.path


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        recipe = YAML(typ="safe", pure=True).load(file)
    if not isinstance(recipe, dict):
        raise ValueError("it must map the names of flags to their values, as in `max_length: 32K`")
    values: dict[str, Any] = {}
    for spelled, value in recipe.items():
        key = str(spelled).lstrip("-").replace("-", "_")
        key = _OTHER_NAMES.get(key, key)
        if key in values:
            raise ValueError(f"it gives {key} twice. Keep one")
        values[key] = _with_home(value) if key in _PATHS else value
    return values


def _with_home(value: Any) -> Any:
    """Expands `~` in a path or in sources, as the shell would in a flag."""
    if isinstance(value, list):
        return list(map(_with_home, value))
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _with_home(value["path"])}
    return os.path.expanduser(value) if isinstance(value, str) else value


def _parsed(
    parser: argparse.ArgumentParser,
    recipe: dict[str, Any],
    known: Collection[str],
    ignored: Collection[str],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The values go through the flags' own parser, so that they are checked alike."""
    argv, direct = [], dict[str, Any]()
    for key, value in recipe.items():
        if key not in known:
            if key in ignored:
                continue
            nearest = difflib.get_close_matches(key, [*known, *ignored], n=1)
            hint = (
                f"The nearest is {nearest[0]}" if nearest else "See --help. DeepSpeed's keys go under deepspeed_config"
            )
            raise ValueError(f"{key} is no flag. {hint}")
        if parser.get_default(key) is False and not isinstance(value, bool):
            raise ValueError(f"{key} is {value!r}. Write true or false")
        if key == "deepspeed_config" and isinstance(value, dict):
            direct[key] = value
        elif key in _SOURCES:
            sources = _sources(key, value, given)
            direct[key] = [source.path for source in sources]
            direct[_SOURCES[key]] = None if key in given else sources
        elif not (key == "weights" and "data" in given):  # They belong to the recipe's own sources.
            argv += _as_arguments(key, value)
    parser.exit_on_error = False
    try:
        values, rest = parser.parse_known_args(argv)
    finally:
        parser.exit_on_error = True
    if rest:
        raise ValueError(f"{rest[0]} is one value too many for its key")
    return vars(values) | direct


def _sources(key: str, value: Any, given: Mapping[str, Any]) -> list[Source]:
    """A flag also wins over a source's own value."""
    overruled = {"columns"} & given.keys()
    if key == "data":
        overruled |= {"split", "subset"} & given.keys()
    elif "eval_split" in given:
        overruled.add("split")
    sources = []
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        fields = item if isinstance(item, dict) else {"path": item}
        try:
            sources.append(TypeAdapter(Source).validate_python({k: v for k, v in fields.items() if k not in overruled}))
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(
                f"source {number} of {key}, {'.'.join(map(str, fault['loc']))}: {fault['msg']}. A source is a path, or "
                "has a path and maybe a name, split, subset, columns and weight"
            ) from None
    return sources


def _as_arguments(key: str, value: Any) -> list[str]:
    flag = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}"] if value else []
    if key == "columns" and isinstance(value, dict):
        value = [f"{field}={column}" for field, column in value.items()]
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)] if value else []
    return [f"--{flag}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]
