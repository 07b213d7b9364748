"""Reads and writes recipes: YAML files that hold a run's flags, its DeepSpeed config and its sources of data.

A recipe's keys are the names under which argparse stores the flags, such as `max_length`.
"""

import argparse
import difflib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from deepspeed_alst.flags import Source, attribute_of

_FILE_NAME = "recipe.yaml"
# For each key that lists paths of data, this names the attribute that holds them as `Source` objects.
_SOURCE_LISTS = {"data": "sources", "eval_data": "eval_sources"}
_PATH_KEYS = ("model", "output_dir", "deepspeed_config", "chat_template", *_SOURCE_LISTS)
_ALIASES = {"deepspeed": "deepspeed_config"}
_DURATION_KEYS = ("steps", "epochs")
# A saved recipe leaves out the attributes that say how the run was started, and those that its sources already hold.
_UNSAVED_KEYS = ("recipe", "resume", "local_rank", "deepspeed", "run", "sources", "eval_sources", "weights")


def with_recipe(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, ignored: Collection[str] = ()
) -> argparse.Namespace:
    """Parses `argv`, and takes the flags that it does not give from the file that `--recipe` names.

    The recipe may also hold the `ignored` keys, which belong to another command.
    """
    args = parser.parse_args(argv)
    if not args.recipe:
        return args
    given = _given_flags(parser, argv, vars(args))
    known = vars(args).keys() - {"recipe", *_SOURCE_LISTS.values()}
    try:
        recipe = _without_overruled(_read(Path(args.recipe)), given)
        values = _parse_recipe(parser, recipe, known, ignored, given)
    except (OSError, ValueError, YAMLError, argparse.ArgumentError) as error:
        parser.error(f"--recipe {args.recipe}: {error}")
    return argparse.Namespace(**(values | given))


def write_recipe(args: argparse.Namespace, config: Mapping[str, Any], folder: Path) -> None:
    """Writes the recipe that repeats this run, with the DeepSpeed `config` inline."""
    values = {key: value for key, value in vars(args).items() if key not in _UNSAVED_KEYS}
    for key, attribute in _SOURCE_LISTS.items():
        values[key] = [_source_as_yaml(source) for source in getattr(args, attribute)]
    values = {key: value for key, value in values.items() if value is not False and value not in (None, [], {})}
    values["deepspeed_config"] = config
    plain_values = json.loads(json.dumps(values))  # Otherwise YAML would get tags for Python's types, and anchors.
    yaml = YAML()
    yaml.indent(sequence=4, offset=2)
    yaml.dump(plain_values, folder / _FILE_NAME)


def _source_as_yaml(source: Source) -> str | dict[str, Any]:
    """Returns the source's path alone if it has no settings of its own, and otherwise the fields that are set."""
    fields = {key: value for key, value in vars(source).items() if value}
    return fields if len(fields) > 1 else source.path


def _given_flags(parser: argparse.ArgumentParser, argv: Sequence[str] | None, keys: Collection[str]) -> dict[str, Any]:
    """Returns the values of the flags that `argv` gives, without the defaults of the others."""
    # argparse leaves a value that the namespace already has, unless its flag is given.
    unset = object()
    parsed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(keys, unset)))
    return {key: value for key, value in vars(parsed).items() if value is not unset}


def _read(path: Path) -> dict[str, Any]:
    """Returns the keys of the recipe that have a value, in argparse's spelling."""
    with path.open("rb") as file:
        document = YAML(typ="safe", pure=True).load(file)
    if not isinstance(document, dict):
        raise ValueError("it must map the names of flags to their values, as in `max_length: 32K`")
    recipe: dict[str, Any] = {}
    for spelling, value in document.items():
        key = attribute_of(str(spelling))
        key = _ALIASES.get(key, key)
        if key in recipe:
            raise ValueError(f"it gives {key} twice. Keep one")
        recipe[key] = _expand_home(value) if key in _PATH_KEYS else value
    return {key: value for key, value in recipe.items() if value is not None}


def _expand_home(value: Any) -> Any:
    """Expands `~` in a path, a source or a list of them, as the shell would in a flag."""
    if isinstance(value, list):
        return [_expand_home(item) for item in value]
    if isinstance(value, dict) and "path" in value:
        return value | {"path": _expand_home(value["path"])}
    if isinstance(value, str):
        return os.path.expanduser(value)
    return value


def _without_overruled(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the keys of the recipe that a `given` flag of another name makes void."""
    overruled: list[str] = []
    if any(key in given for key in _DURATION_KEYS):
        overruled += _DURATION_KEYS
    if "data" in given:
        overruled.append("weights")  # They belong to the recipe's own sources.
    return {key: value for key, value in recipe.items() if key not in overruled}


def _parse_recipe(
    parser: argparse.ArgumentParser,
    recipe: Mapping[str, Any],
    known: Collection[str],
    ignored: Collection[str],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns a value for every flag. The recipe's values go through `parser`, so that they are checked as flags are.

    Only an inline DeepSpeed config and the sources of data bypass the parser, since no flag can express them.
    """
    argv: list[str] = []
    structured: dict[str, Any] = {}
    for key, value in recipe.items():
        if key not in known:
            if key in ignored:
                continue
            raise ValueError(f"{key} is no flag. {_hint_for_unknown_key(key, [*known, *ignored])}")
        is_switch = parser.get_default(key) is False
        if is_switch and not isinstance(value, bool):
            raise ValueError(f"{key} is {value!r}. Write true or false")
        if key == "deepspeed_config" and isinstance(value, dict):
            structured[key] = value
        elif key in _SOURCE_LISTS:
            sources = _parse_sources(key, value, given)
            structured[key] = [source.path for source in sources]
            structured[_SOURCE_LISTS[key]] = None if key in given else sources
        else:
            argv += _as_argv(key, value)
    return vars(_parse_or_raise(parser, argv)) | structured


def _hint_for_unknown_key(key: str, keys: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(key, keys, n=1)
    if nearest:
        return f"The nearest is {nearest[0]}"
    return "See --help. DeepSpeed's keys go under deepspeed_config"


def _parse_or_raise(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Raises where the parser would exit, so that the message can name the recipe."""
    parser.exit_on_error = False
    try:
        args, unused = parser.parse_known_args(argv)
    finally:
        parser.exit_on_error = True
    if unused:
        raise ValueError(f"{unused[0]} is one value too many for its key")
    return args


def _parse_sources(key: str, value: Any, given: Mapping[str, Any]) -> list[Source]:
    """Returns the sources under `data` or `eval_data`. A `given` flag also wins over a source's own setting."""
    if key == "data":
        flag_of_field = {"columns": "columns", "split": "split", "subset": "subset"}
    else:
        flag_of_field = {"columns": "columns", "split": "eval_split"}
    overruled = {field for field, flag in flag_of_field.items() if flag in given}

    items = value if isinstance(value, list) else [value]
    sources = []
    for number, item in enumerate(items, 1):
        fields = item if isinstance(item, dict) else {"path": item}
        fields = {field: setting for field, setting in fields.items() if field not in overruled}
        try:
            sources.append(TypeAdapter(Source).validate_python(fields))
        except ValidationError as error:
            fault = error.errors()[0]
            location = ".".join(map(str, fault["loc"]))
            raise ValueError(
                f"source {number} of {key}, {location}: {fault['msg']}. A source is a path, or "
                "has a path and maybe a name, split, subset, columns and weight"
            ) from None
    return sources


def _as_argv(key: str, value: Any) -> list[str]:
    """Returns the words that would give this value on the command line."""
    flag = f"--{key.replace('_', '-')}"
    if isinstance(value, bool):
        return [flag] if value else []
    if key == "columns" and isinstance(value, dict):
        value = [f"{field}={column}" for field, column in value.items()]
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    if isinstance(value, dict):
        value = json.dumps(value, default=str)
    return [f"{flag}={value}"]
