"""The planner's folders import one way."""

import re

import pytest

from tests.harness import ROOT

MAY_IMPORT = {
    "measuring": {"measuring"},
    "costs": {"measuring", "costs"},
    "search": {"measuring", "costs", "search"},
    "job": {"measuring", "costs", "search", "job"},
    "command": {"measuring", "costs", "search", "command"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_from_those_before_it(folder):
    source = "".join(file.read_text() for file in (ROOT / "deepspeed_alst/planner" / folder).glob("*.py"))
    imported = set(re.findall(r"deepspeed_alst\.planner\.(\w+)", source))
    assert imported and imported <= MAY_IMPORT[folder]
