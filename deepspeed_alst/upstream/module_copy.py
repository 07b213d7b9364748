"""Copies the structure of a torch model, with other tensors in place of its weights and buffers.

`copy.deepcopy` cannot do this for a model in training. It would copy whatever DeepSpeed and other libraries have hung
on the modules, and it would leave a function that wraps a module's forward pointing at the original module.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from deepspeed_alst.upstream.torch import HOOK_TABLES

_MUTABLE_CONTAINERS = (dict, OrderedDict, list, set)
_HOLDERS = {*_MUTABLE_CONTAINERS, tuple, MethodType, functools.partial, FunctionType, CellType}


class StructuralCopy:
    """A `StructuralCopy` has a new object for each of `modules` and `configs`. The originals are only read.

    Each weight and buffer becomes `stand_in(tensor)`, once, so tied weights stay tied. A module keeps only the hooks
    for which `keeps_hook` is true. Any other attribute is shared with the original, unless it refers to something that
    was copied: then it refers to the copy. That holds through containers, bound methods, partials and closures.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        configs: Sequence[Any],
        stand_in: Callable[[Tensor], Tensor],
        keeps_hook: Callable[[Any], bool],
    ) -> None:
        # The values are (original, copy). The original is held so that no other object can take its id.
        self._copies: dict[int, tuple[Any, Any]] = {}
        for original in (*modules, *configs):
            self._copies[id(original)] = original, object.__new__(type(original))
        for module in modules:
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and id(tensor) not in self._copies:
                    self._copies[id(tensor)] = tensor, stand_in(tensor)
        for config in configs:
            self._fill(config, vars(config))
        for module in modules:
            self._fill(module, _attributes_to_copy(module, keeps_hook))

    def of(self, value: Any) -> Any:
        """Returns the counterpart of `value` in the copy. A value that refers to nothing copied is its own."""
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if type(value) not in _HOLDERS or not value:
            return value
        self._copies[id(value)] = value, value  # This ends the walk if the value holds itself.
        contents = _contents(value)
        counterparts = [self.of(content) for content in contents]
        if any(new is not old for new, old in zip(counterparts, contents, strict=True)):
            self._copies[id(value)] = value, _with_contents(value, counterparts)
        return self._copies[id(value)][1]

    def _fill(self, original: Any, attributes: dict[str, Any]) -> None:
        copied_attributes = vars(self.of(original))
        for name, value in attributes.items():
            counterpart = self.of(value)
            if type(counterpart) in _MUTABLE_CONTAINERS:  # A forward may add to one, as when it installs hooks.
                counterpart = counterpart.copy()
            copied_attributes[name] = counterpart


def _attributes_to_copy(module: nn.Module, keeps_hook: Callable[[Any], bool]) -> dict[str, Any]:
    attributes = dict(vars(module))
    # ZeRO-3 keeps the parameters in a dict of its own class, which gathers a weight that is looked up by name.
    attributes["_parameters"] = dict(module._parameters.items())
    attributes.pop("_compiled_call_impl", None)  # `Module.compile` has bound it to the original.
    for table in HOOK_TABLES:
        attributes[table] = OrderedDict((key, hook) for key, hook in attributes[table].items() if keeps_hook(hook))
    return attributes


def _contents(holder: Any) -> list[Any]:
    """Lists the objects that one of `_HOLDERS` refers to."""
    if isinstance(holder, dict):
        return list(holder.values())
    if isinstance(holder, MethodType):
        return [holder.__func__, holder.__self__]
    if isinstance(holder, functools.partial):
        return [holder.func, holder.args, holder.keywords]
    if isinstance(holder, FunctionType):
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    if isinstance(holder, CellType):
        with suppress(ValueError):  # The closure's variable has no value.
            return [holder.cell_contents]
        return []
    return list(holder)


def _with_contents(holder: Any, contents: list[Any]) -> Any:
    """Returns a copy of `holder` that refers to `contents`, which are in the order of `_contents`."""
    if isinstance(holder, dict):
        return type(holder)(zip(holder, contents, strict=True))
    if isinstance(holder, MethodType):
        function, owner = contents
        return MethodType(function, owner)
    if isinstance(holder, functools.partial):
        function, args, keywords = contents
        partial = functools.partial(function, *args, **keywords)
        vars(partial).update(vars(holder))  # `functools.wraps` leaves the wrapped signature there.
        return partial
    if isinstance(holder, FunctionType):
        closure, defaults, keyword_defaults = contents
        function = FunctionType(holder.__code__, holder.__globals__, holder.__name__, defaults, closure)
        function.__kwdefaults__ = keyword_defaults
        vars(function).update(vars(holder))
        return function
    if isinstance(holder, CellType):
        return CellType(contents[0])
    return type(holder)(contents)
