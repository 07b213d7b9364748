"""Replaces Triton's autotuning on the mock, where the compiler runs for real but no kernel can be timed."""

import contextlib
from collections.abc import Hashable
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources


def take_first_configs() -> dict[Hashable, int | None]:
    """Makes every autotuner launch the first config that fits. Call this after the kernels' packages are imported.

    Returns a dict that gets the number of tokens of each call on which an autotuner would have chosen its config.
    """
    tuned_lengths: dict[Hashable, int | None] = {}

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        key = self.base_fn.__name__, *(named.get(name) for name in self.keys), *dtypes
        if len(self.configs) > 1:
            tuned_lengths.setdefault(key, named.get("T", named.get("seqlen")))
        for config in self.configs:
            self.best_config = config
            if config.pre_hook:
                config.pre_hook(named | config.all_kwargs())
            with contextlib.suppress(OutOfResources):
                return self.fn.run(*args, **kwargs, **config.all_kwargs())
        raise RuntimeError(f"No config of {self.base_fn.__name__} fits the card.")

    for autotuner_class in (Autotuner, *Autotuner.__subclasses__()):
        autotuner_class.run = run
    return tuned_lengths
