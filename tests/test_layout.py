"""Imports run one way, and libraries' private names stay in `upstream/`."""

import ast
import re

import pytest

from tests.harness import ROOT

PACKAGE = ROOT / "deepspeed_alst"
FILES = sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
_LAYOUT = (ROOT / "docs/how_it_works.md").read_text().split("## The package")[1].split("\n\n")[2]
ORDER = [name for row in re.findall(r"^\| (`.*?) \|", _LAYOUT, re.MULTILINE) for name in re.findall(r"`(\w+)", row)]
MATHS = ("kernels", "attention", "recurrence", "zero", "tiling", "loss")
DOCUMENTED = {"_replace", "_asdict", "_fields", "_current_frames"}  # by Python


def nodes(file):
    return list(ast.walk(ast.parse((PACKAGE / file).read_text())))


def imports(file):
    for node in nodes(file):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def part_of(file):
    return re.match(r"\w+", file)[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_manual_lists_every_part():
    assert sorted(ORDER) == sorted({part_of(file) for file in FILES})


def test_imports_run_one_way():
    upward = [
        (file, ".".join(path))
        for file in FILES
        for path in imports(file)
        if path[0] == "deepspeed_alst" and path[1] not in ("__version__", *ORDER[: ORDER.index(part_of(file)) + 1])
    ]
    assert not upward


@pytest.mark.parametrize("part", MATHS)
def test_the_maths_knows_no_transformers(part):
    assert not [file for file in FILES if part_of(file) == part and any(p[0] == "transformers" for p in imports(file))]


def test_private_names_stay_in_upstream():
    """Outside it, a file uses only those private attributes that it defines."""
    found = []
    for file in (file for file in FILES if part_of(file) != "upstream"):
        attributes = [node for node in nodes(file) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if getattr(node.value, "id", None) in ("self", "cls")}
        found += [
            (file, node.attr) for node in attributes if is_private(node.attr) and node.attr not in own | DOCUMENTED
        ]
        found += [(file, ".".join(path)) for path in imports(file) if any(map(is_private, path))]
        for node in nodes(file):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith(("attr", "_attribute")):
                owner, name = getattr(node.args[0], "id", None), getattr(node.args[1], "value", "")
                found += [(file, name)] if isinstance(name, str) and is_private(name) and owner != "self" else []
    assert not found
