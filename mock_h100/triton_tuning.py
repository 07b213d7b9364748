"""Triton on the mock. Its compiler runs for real, but there are no times that an autotuner could compare."""

import contextlib
from collections.abc import Hashable
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources


def take_first_configs() -> dict[Hashable, int | None]:
    """Has every autotuner launch the first config that fits. Call this after the kernels' packages are imported.

    The result gets, for each call on which an autotuner would have chosen, the number of tokens in it.
    """
    chosen_at: dict[Hashable, int | None] = {}

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        key = self.base_fn.__name__, *(named.get(name) for name in self.keys), *dtypes
        if len(self.configs) > 1:
            chosen_at.setdefault(key, named.get("T", named.get("seqlen")))
        for config in self.configs:
            self.best_config = config
            if config.pre_hook:
                config.pre_hook(named | config.all_kwargs())
            with contextlib.suppress(OutOfResources):
                return self.fn.run(*args, **kwargs, **config.all_kwargs())
        raise RuntimeError(f"No config of {self.base_fn.__name__} fits the card.")

    for kind in (Autotuner, *Autotuner.__subclasses__()):
        kind.run = run
    return chosen_at
