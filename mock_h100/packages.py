"""Chooses which of the installed kernel packages a process sees."""

import site
import sys
import types
from importlib.util import find_spec


def hide(*names: str) -> None:
    """Makes the import of these packages fail, as if they were not installed."""
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]


def show_flash_attention_4() -> None:
    """Makes flash-attn-4 importable.

    It is installed apart, because torch and flash-linear-attention take other kernels where they find its compiler.
    """
    site.addsitedir(f"{sys.prefix}/flash-attn-4")


def import_mamba_without_its_extension() -> None:
    """Makes mamba-ssm's Triton kernels importable. The package's own `__init__` needs its compiled extension."""
    spec = find_spec("mamba_ssm")
    assert spec and spec.submodule_search_locations
    package = types.ModuleType("mamba_ssm")
    package.__spec__ = spec
    package.__path__ = list(spec.submodule_search_locations)
    sys.modules["mamba_ssm"] = package
