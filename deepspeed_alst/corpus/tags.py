"""Finding the images and videos of a row: in its messages' parts, or in its columns, whose files tags place."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from deepspeed_alst.corpus.messages import MARKS, SOURCES, Message

IN_WORDS = {"image": "an image", "video": "a video"}
_TAG = re.compile("<(image|video|audio)>")  # how LLaVA's and LLaMA-Factory's data place the files of a column


class MediaRules(NamedTuple):
    """The `modalities` that a model's rows may hold, and whether a tag with no file `is_refused` or stays text."""

    modalities: tuple[str, ...] = ()
    is_refused: bool = False

    def refuse_tags(self, prompt: str, columns: Collection[str]) -> None:
        if not self.is_refused:
            return
        for modality in _TAG.findall(prompt):
            unread = [name for name in columns if modality in name]
            if unread and modality not in self.modalities:
                raise ValueError(f"a prompt has the tag <{modality}> for `{unread[0]}`, which this model cannot take")
            if modality in MARKS:
                raise ValueError(
                    f"a prompt has the tag <{modality}>, but the row lists no {modality}. List its file under "
                    f"`{modality}s`, or name the column with --columns {modality}s={unread[0] if unread else 'COLUMN'}"
                )


def take_sources(
    messages: Sequence[Message], columns: Mapping[str, Sequence[Any]], rules: MediaRules, other_columns: Collection[str]
) -> list[tuple[str, Any]]:
    """Returns the modality and the source of each mark, in order.

    Where no message has parts for them, the files of the `columns` take the places of their tags, or else come first.
    """
    for modality, _ in (source for each in messages for source in each.get(SOURCES, ())):
        if modality not in rules.modalities:
            takes = " and ".join(["text", *(f"{each}s" for each in rules.modalities)])
            raise ValueError(
                f"a message has a part of the type {modality}, and this model takes only {takes}. Remove it"
            )
    if not any(SOURCES in each for each in messages):
        prompts = [each for each in messages if each["role"] != "assistant" and "content" in each]
        _place_tags(prompts, {modality: len(files) for modality, files in columns.items() if files})
        for message in prompts:
            rules.refuse_tags(message["content"], other_columns)
    if any(each.get(SOURCES) for each in messages if each["role"] == "assistant"):
        raise ValueError("an answer holds an image, and a model answers only in text. Move it to a user's message")
    sources = [source for each in messages for source in each.pop(SOURCES, ())]
    for modality, files in columns.items():
        if (places := sources.count((modality, None))) != len(files):
            raise ValueError(
                f"the messages have {places} places for {IN_WORDS[modality]}, "
                f"but the row lists {len(files)} {modality}s"
            )
    rest = {modality: iter(files) for modality, files in columns.items()}
    return [(modality, next(rest[modality]) if source is None else source) for modality, source in sources]


def _place_tags(prompts: Sequence[Message], counts: dict[str, int]) -> None:
    for modality, count in reversed(counts.items()):
        if not any(f"<{modality}>" in each["content"] for each in prompts):
            first = next((each for each in prompts if each["role"] == "user"), prompts[0])
            first["content"] = f"<{modality}>" * count + first["content"]
    for message in prompts:
        message[SOURCES] = [(modality, None) for modality in _TAG.findall(message["content"]) if modality in counts]
        for modality in counts:
            message["content"] = message["content"].replace(f"<{modality}>", MARKS[modality])
