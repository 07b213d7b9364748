"""This module checks that a chat template has left nothing of an answer out."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from deepspeed_alst.corpus.messages import REASONING, Message

_WORD = re.compile(r"\w+")
_ASCII_WORD = re.compile(r"\w+", re.ASCII)


def omitted_part(message: Message, text: str) -> str | None:
    """Returns the name of the first part of `message` that its rendered `text` lacks, or `None` if it has them all."""
    if not _has_prose(text, message.get(REASONING, "")):
        return "reasoning"
    # The opening tag may be in the prompt, and so not in the reply.
    if not _has_prose(text, message.get("content", "").lstrip().removeprefix("<think>")):
        return "text"
    functions = [call["function"] for call in message.get("tool_calls", ())]
    call_counts = Counter(function["name"] for function in functions)
    if any(text.count(name) < count for name, count in call_counts.items()):
        return "tool calls"
    for function in functions:
        if not all(_has_argument(text, string) for string in _strings_in(function["arguments"])):
            return "tool arguments"
    return None


def _has_prose(text: str, prose: str) -> bool:
    """Returns whether `prose` is in `text`. Templates may trim and escape, so its words in their order are enough."""
    if prose.strip() in text:
        return True
    return bool(_WORD.search(prose)) and _has_words_in_order(text, _WORD.finditer(prose))


def _has_argument(text: str, argument: str) -> bool:
    """Returns whether a tool's `argument` is in `text`. JSON may escape the rest, so only its ASCII words count."""
    return argument.strip() in text or _has_words_in_order(text, _ASCII_WORD.finditer(argument))


def _has_words_in_order(text: str, words: Iterator[re.Match[str]]) -> bool:
    position = 0
    for word in words:
        position = text.find(word[0], position)
        if position < 0:
            return False
        position += len(word[0])
    return True


def _strings_in(value: Any) -> Iterator[str]:
    """Yields every string in a JSON value, the keys too."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
