"""Holds the kinds of exchange point, which are the calls in a decoder layer that need other tokens.

Every module here but `base` is one kind. It has a function `sites_in(layer, parts)`, which returns a `Site` for each
module of the layer that makes such calls. A new kind need not be named anywhere else, so it is one new file.
"""

import importlib
import pkgutil
from types import ModuleType

from torch import nn

from deepspeed_alst.models.points.base import Site
from deepspeed_alst.models.state import Findings
from deepspeed_alst.models.structure.parts import Parts


def find_sites(layer: nn.Module, parts: Parts) -> list[Site]:
    """Returns the layer's sites of every kind."""
    return [site for kind in _KINDS for site in kind.sites_in(layer, parts)]


def sites_of(layer: nn.Module, findings: Findings) -> list[Site]:
    """Returns the layer's sites, which stay the same objects as long as the model does not change."""
    return findings.get(("sites", layer), lambda: find_sites(layer, findings.parts))


def _import_kinds() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


_KINDS = _import_kinds()
