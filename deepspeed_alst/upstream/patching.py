"""Changing an attribute of one object for a while. A target that is missing or never reached is an error."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_ABSENT = object()


class UpstreamError(RuntimeError):
    """A library does not work as the tested versions do."""

    def __init__(self, fault: str) -> None:
        super().__init__(
            f"{fault} Install the versions in deepspeed_alst's constraints.txt, or upgrade deepspeed_alst."
        )


def require(owner: Any, name: str) -> Any:
    """`getattr`, for a name that a library might have dropped."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise UpstreamError(f"{_label(owner)} has no attribute {name}.") from None


def raised_inside(error: Exception, package: str) -> bool:
    """Tells whether the error arose in or passed through a package, for failures that have no type of their own."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(f"{name}.".startswith(f"{package}.") for name in modules)


def patch_attribute(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Replace an attribute on this instance alone, inside the block."""
    require(owner, name)
    return temporary_attribute(owner, name, value)


@contextmanager
def temporary_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute that need not exist, and leave no trace after the block."""
    state = vars(owner)
    before = state.get(name, _ABSENT)
    state[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            state.pop(name, None)
        else:
            state[name] = before


class Calls:
    """Counts the calls of the functions that it wraps. As a context, it raises if the block ends without any."""

    def __init__(self, target: str) -> None:
        self._target, self._count = target, 0

    def counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._count += 1
            return function(*args, **kwargs)

        return call

    def __enter__(self) -> "Calls":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        if error is None and not self._count:
            raise UpstreamError(f"{self._target} was intercepted, but never called.")


@contextmanager
def intercept(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """`patch_attribute` for a function that the block must call."""
    with Calls(f"{_label(owner)}.{name}") as calls, patch_attribute(owner, name, calls.counted(function)):
        yield


def _label(owner: Any) -> str:
    return vars(owner).get("__name__", type(owner).__name__) if hasattr(owner, "__dict__") else type(owner).__name__
