"""Programs that were written against a release keep working. Each `api_COMMIT.json` pins one release."""

import json
from pathlib import Path

import pytest

from tests.released import surface


@pytest.fixture(params=["4fb5a15", "3400324"])
def released(request):
    return json.loads(Path(__file__).with_name(f"api_{request.param}.json").read_text())


def positional(parameters):
    return [name for name, kind, _ in parameters if "POSITIONAL" in kind]


def is_compatible(current, released):
    """Tells whether the released parameters come first and are unchanged, and all new ones are optional."""
    if any(parameter not in current for parameter in released):
        return False
    if positional(current)[: len(positional(released))] != positional(released):
        return False
    added = [parameter for parameter in current if parameter not in released]
    return all(default is not None or kind.startswith("VAR") for _, kind, default in added)


def test_names_and_signatures(released):
    current = surface.callables()
    assert [name for name in released["callables"] if name not in current] == []
    changed = [name for name, pinned in released["callables"].items() if not is_compatible(current[name], pinned)]
    assert changed == []


def test_config_keys_and_their_defaults(released):
    current = surface.config_keys()
    assert {key: current.get(key, "missing") for key in released["config"]} == released["config"]


def test_flags(released):
    current = surface.flags()
    for command, pinned_flags in released["flags"].items():
        for flag, pinned in pinned_flags.items():
            assert current[command].get(flag) in (pinned, {**pinned, "required": False}), (command, flag)
        required = [flag for flag, options in current[command].items() if options["required"]]
        assert [flag for flag in required if flag not in pinned_flags] == []


@pytest.mark.parametrize("released", ["3400324"], indirect=True)  # The earlier pin has no such section.
def test_words_that_keys_and_flags_accept(released):
    current = surface.choices()
    for name, words in released["choices"].items():
        assert set(words) <= set(current.get(name, ())), name
