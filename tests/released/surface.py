"""Describes the public names, signatures, config keys and flags of whichever `deepspeed_alst` is imported.

To pin a release, run this file as a script with that release's code on the path:

    git archive --prefix=release/ COMMIT | tar -x -C /tmp
    PYTHONPATH=/tmp/release python tests/released/surface.py > tests/released/api_COMMIT.json
"""

import argparse
import contextlib
import inspect
import json
import sys
from unittest import mock


def signature(function):
    """Returns `[name, kind, default]` for each parameter. The default is a `repr`, or None if there is none."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        described.append([parameter.name, parameter.kind.name, default])
    return described


def exported_callables(module, prefix):
    return {prefix + name: getattr(module, name) for name in module.__all__ if callable(getattr(module, name))}


def own_methods(cls, class_name):
    """Returns the public methods that the class has from this package, and not from a library."""
    methods = {}
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        is_public = not name.startswith("_") or name in ("__iter__", "__len__", "__next__")
        if is_public and (getattr(method, "__module__", None) or "").startswith("deepspeed_alst"):
            methods[f"{class_name}.{name}"] = method
    return methods


def callables():
    """Returns the signature of each exported function and class, and of the methods of those classes."""
    import deepspeed_alst as package
    from deepspeed_alst.batch.loader import StepLoader

    exported = exported_callables(package, "")
    exported |= exported_callables(package.compat, "compat.")
    exported |= exported_callables(package.zigzag, "zigzag.")
    classes = {name: value for name, value in exported.items() if inspect.isclass(value)}
    # Users get these two from `prepare` and `wrap_loader`, and never build them.
    classes["mpu"] = inspect.signature(package.prepare).return_annotation
    classes["loader"] = StepLoader
    for name, cls in classes.items():
        exported |= own_methods(cls, name)
    del exported["Trainer"]  # Its arguments are those of transformers' Trainer.
    return {name: signature(value) for name, value in exported.items()}


def config_keys():
    """Returns each key of the `sequence_parallel` section with its default."""
    from deepspeed_alst.config import Settings

    return Settings().model_dump(mode="json")


def parser_of(command):
    """Returns the argument parser that a command builds, and stops the command before it parses anything."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=InterruptedError)
    with stop as parse_args, contextlib.suppress(InterruptedError):
        command([])
    return parse_args.call_args.args[0]


def flag_actions():
    """Returns argparse's action for each flag of each command."""
    from deepspeed_alst.cli import main
    from deepspeed_alst.train.arguments import parse

    subcommands = parser_of(main)._actions[-1].choices
    actions = {}
    for command, parser in {"train": parser_of(parse), **subcommands}.items():
        actions[command] = {}
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                actions[command][flag] = action
    return actions


def flags():
    def describe(action):
        return {"required": action.required, "default": repr(action.default), "nargs": action.nargs}

    return {
        command: {flag: describe(action) for flag, action in actions.items()}
        for command, actions in flag_actions().items()
    }


def choices():
    """Returns the words that each config key and each flag accepts, for those that accept only certain words."""
    from deepspeed_alst.config import Settings
    from deepspeed_alst.kernels.table import BACKENDS

    schema = Settings.model_json_schema()
    words = {"attention_backend": [backend.name for backend in BACKENDS]}
    for section in (schema, *schema.get("$defs", {}).values()):
        for key, values in section.get("properties", {}).items():
            if "enum" in values:
                words[key] = values["enum"]
    for command, actions in flag_actions().items():
        for flag, action in actions.items():
            if action.choices:
                words[f"{command} {flag}"] = list(action.choices)
    return words


def as_json(surface):
    """Formats the surface with one line for each name, so that two releases' files are easy to compare."""
    sections = []
    for section, entries in surface.items():
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        sections.append(f'"{section}": {{\n{lines}\n}}')
    return "{" + ",\n".join(sections) + "}"


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to the standard output.
        surface = {"callables": callables(), "config": config_keys(), "flags": flags(), "choices": choices()}
    print(as_json(surface))
