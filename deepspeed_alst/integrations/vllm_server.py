"""Gives TRL's client of a vLLM server the deadlines that it lacks, and errors that name the server."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from deepspeed_alst.upstream.patching import wrap_method

_GRACE_SECONDS = 5  # TRL's own error about a server that refuses connections comes up to one retry late.


def connect(client_class: Callable[..., Any], *, request_seconds: float, **options: Any) -> Any:
    """Returns `client_class(**options)`, each of whose later requests ends within `request_seconds`."""
    url, seconds = options["base_url"], options["connection_timeout"] + _GRACE_SECONDS
    client = _within(seconds, "vllm_server_timeout", url, client_class, **options)
    wrap_method(client.session, "request", functools.partial(_within, request_seconds, "ddp_timeout", url))
    # The trainer asks again at a point where the other ranks could not learn of an error.
    client.get_server_info = functools.cache(client.get_server_info)
    return client


def _within(seconds: float, setting: str, url: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` in a thread that can be left behind. A timeout of `requests` would count for each retry."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(
            f"The vLLM server at {url} did not answer within {seconds:.0f} seconds. Check that it runs, or raise "
            f"{setting}."
        )
    try:
        return outcome.result()
    except OSError as error:
        raise ConnectionError(f"The vLLM server at {url} cannot be reached. Check that it runs. ({error})") from error
