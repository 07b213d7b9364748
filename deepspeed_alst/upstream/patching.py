"""Replaces attributes of one object, and raises an error if a patch's target is missing or is never called."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_ABSENT = object()


class UpstreamError(RuntimeError):
    """A library does not work as its tested versions do."""

    def __init__(self, fault: str) -> None:
        super().__init__(
            f"{fault} Install the versions in deepspeed_alst's constraints.txt, or upgrade deepspeed_alst."
        )


def require(owner: Any, name: str) -> Any:
    """Returns `getattr(owner, name)`, or raises `UpstreamError` if the library has dropped that name."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise UpstreamError(f"{_display_name(owner)} has no attribute {name}.") from None


def raised_inside(error: Exception, package: str) -> bool:
    """Tells whether the error arose in or passed through a package, for failures that have no type of their own."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name == package or name.startswith(f"{package}.") for name in modules)


def wrap_method(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes this one instance call `wrapper(method, *args, **kwargs)` in place of a method, for good."""
    setattr(instance, name, functools.partial(wrapper, require(instance, name)))


def patch_attribute(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Replaces an existing attribute inside the block, on `owner` alone and not on its class."""
    require(owner, name)
    return temporary_attribute(owner, name, value)


@contextmanager
def temporary_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an instance attribute that need not exist, and leaves no trace after the block."""
    attributes = vars(owner)
    previous = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = previous


class Calls:
    """A `Calls` counts the calls of the functions that it wraps, and raises if its `with` block ends without any.

    `target` names the intercepted function in that error.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self._count = 0

    def counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that counts a call and then runs `function`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._count += 1
            return function(*args, **kwargs)

        return call

    def __enter__(self) -> "Calls":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        if error is None and self._count == 0:
            raise UpstreamError(f"{self._target} was intercepted, but never called.")


@contextmanager
def intercept(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replaces a function inside the block, and raises `UpstreamError` if the block never calls it."""
    with Calls(f"{_display_name(owner)}.{name}") as calls, patch_attribute(owner, name, calls.counted(function)):
        yield


def _display_name(owner: Any) -> str:
    """Returns the name of a module, and the name of any other object's class."""
    return getattr(owner, "__dict__", {}).get("__name__", type(owner).__name__)
