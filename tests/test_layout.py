"""Imports run one way, libraries are patched only in `upstream/`, and the manual names real files."""

import ast
import functools
import re

import pytest

from tests.harness import ROOT

PACKAGE = ROOT / "deepspeed_alst"
MANUAL = (ROOT / "docs/how_it_works.md").read_text()
FILES = sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")
OUTSIDE_UPSTREAM = [file for file in FILES if not file.startswith("upstream/")]
TABLES = {"": "| Path |", "models/": "| Path in `models/` |", "planner/": "| Path in `planner/` |"}
MATHS = ("kernels", "attention", "recurrence", "zero", "tiling", "loss")
DOCUMENTED = {"_replace", "_asdict", "_fields", "_current_frames"}  # Python documents these.
PATCHERS = ("setattr", "patch_attribute", "temporary_attribute", "intercept", "wrap_method")


@functools.cache
def nodes(file):
    return list(ast.walk(ast.parse((PACKAGE / file).read_text())))


def imports(file):
    """Yields each name that the file imports, as a list of its dotted parts."""
    for node in nodes(file):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def order_in_manual(folder):
    table = MANUAL.split(TABLES[folder])[1].split("\n\n")[0]
    return [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"`(\w+)", cell)]


def parts_in(folder):
    """Returns each file below the folder, with the name of the folder's part that it belongs to."""
    files = [file for file in FILES if file.startswith(folder) and file != f"{folder}__init__.py"]
    return {file: re.match(r"\w+", file.removeprefix(folder))[0] for file in files}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("folder", TABLES)
def test_the_manual_lists_every_part(folder):
    assert sorted(order_in_manual(folder)) == sorted(set(parts_in(folder).values()))


@pytest.mark.parametrize("page", ["docs/how_it_works.md", "CONTRIBUTING.md"])
def test_the_manual_names_real_files(page):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


@pytest.mark.parametrize("folder", TABLES)
def test_imports_run_one_way(folder):
    order, package = order_in_manual(folder), f"deepspeed_alst/{folder}".split("/")[:-1]
    upward = []
    for file, part in parts_in(folder).items():
        allowed = ["__version__", *order[: order.index(part) + 1]]
        for path in imports(file):
            if path[: len(package)] == package and path[len(package)] not in allowed:
                upward.append((file, ".".join(path)))
    assert not upward


@pytest.mark.parametrize("part", MATHS)
def test_the_maths_knows_no_transformers(part):
    files = [file for file in FILES if file.startswith(f"{part}/")]
    assert not [file for file in files if any(path[0] == "transformers" for path in imports(file))]


def test_private_names_stay_in_upstream():
    """Outside it, a file uses only those private attributes that it defines."""
    found = []
    for file in OUTSIDE_UPSTREAM:
        attributes = [node for node in nodes(file) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if getattr(node.value, "id", None) in ("self", "cls")}
        used = [node.attr for node in attributes]
        for node in nodes(file):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in (*PATCHERS, "getattr", "hasattr"):
                used += [name.value for name in node.args[1:2] if isinstance(name, ast.Constant)]
        found += [(file, name) for name in used if is_private(name) and name not in own | DOCUMENTED]
        found += [(file, ".".join(path)) for path in imports(file) if any(map(is_private, path))]
    assert not found


def test_libraries_are_patched_only_in_upstream():
    """Outside it, no file sets an attribute of a module or a class that it has imported."""
    found = []
    for file in OUTSIDE_UPSTREAM:
        imported, owners = set(), []
        for node in nodes(file):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {(alias.asname or alias.name).split(".")[0] for alias in node.names}
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                owners.append(ast.unparse(node.value))
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in PATCHERS:
                owners.append(ast.unparse(node.args[0]))
        found += [(file, owner) for owner in owners if owner.split(".")[0] in imported]
    assert not found
