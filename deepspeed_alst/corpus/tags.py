"""This module finds the images and videos of a chat.

They are either parts of its messages, or files in the row's columns, whose places tags such as `<image>` give.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from deepspeed_alst.corpus.messages import MEDIA_MARKERS, MEDIA_SOURCES, MediaSource, Message

WITH_ARTICLE = {"image": "an image", "video": "a video"}  # for messages
_TAG = re.compile("<(image|video|audio)>")  # LLaVA's and LLaMA-Factory's data place the files of a column this way.


class MediaRules(NamedTuple):
    """`MediaRules` say which `modalities` a model's rows may hold, and whether a tag without a file makes a bad row.

    Where it does not, the tag stays text.
    """

    modalities: tuple[str, ...] = ()
    refuses_stray_tags: bool = False

    def check_stray_tags(self, prompt: str, unread_columns: Collection[str]) -> None:
        """Raises `ValueError` if the prompt, whose files have been placed, still has a tag that must not stay text."""
        if not self.refuses_stray_tags:
            return
        for modality in _TAG.findall(prompt):
            likely_columns = [name for name in unread_columns if modality in name]
            if likely_columns and modality not in self.modalities:
                raise ValueError(
                    f"a prompt has the tag <{modality}> for `{likely_columns[0]}`, which this model cannot take"
                )
            if modality in MEDIA_MARKERS:
                column = likely_columns[0] if likely_columns else "COLUMN"
                raise ValueError(
                    f"a prompt has the tag <{modality}>, but the row lists no {modality}. List its file under "
                    f"`{modality}s`, or name the column with --columns {modality}s={column}"
                )


def pop_media_sources(
    messages: Sequence[Message],
    media_columns: Mapping[str, Sequence[Any]],
    rules: MediaRules,
    unread_columns: Collection[str],
) -> list[MediaSource]:
    """Returns the source of each image and video of a chat, in order, and leaves only their markers in the messages.

    `media_columns` has the row's files for each modality. If no message has parts for them, they take the places of
    their tags.
    """
    _check_modalities(messages, rules)
    if not any(MEDIA_SOURCES in message for message in messages):
        prompts = [message for message in messages if message["role"] != "assistant" and "content" in message]
        file_counts = {modality: len(files) for modality, files in media_columns.items() if files}
        _add_missing_tags(prompts, file_counts)
        for prompt in prompts:
            _replace_tags_by_markers(prompt, file_counts.keys())
            rules.check_stray_tags(prompt["content"], unread_columns)
    if any(message.get(MEDIA_SOURCES) for message in messages if message["role"] == "assistant"):
        raise ValueError("an answer holds an image, and a model answers only in text. Move it to a user's message")
    sources = [source for message in messages for source in message.pop(MEDIA_SOURCES, ())]
    return _filled_from_columns(sources, media_columns)


def _check_modalities(messages: Sequence[Message], rules: MediaRules) -> None:
    for message in messages:
        for source in message.get(MEDIA_SOURCES, ()):
            if source.modality not in rules.modalities:
                accepted = " and ".join(["text", *(f"{modality}s" for modality in rules.modalities)])
                raise ValueError(
                    f"a message has a part of the type {source.modality}, and this model takes only {accepted}. "
                    "Remove it"
                )


def _add_missing_tags(prompts: Sequence[Message], file_counts: dict[str, int]) -> None:
    """Puts the files of a column that has no tags at the start of the first user message."""
    for modality, count in reversed(file_counts.items()):  # Each goes in front, so the first modality is added last.
        tag = f"<{modality}>"
        if prompts and not any(tag in prompt["content"] for prompt in prompts):
            first_question = next((prompt for prompt in prompts if prompt["role"] == "user"), prompts[0])
            first_question["content"] = tag * count + first_question["content"]


def _replace_tags_by_markers(prompt: Message, modalities: Collection[str]) -> None:
    tagged = _TAG.findall(prompt["content"])
    prompt[MEDIA_SOURCES] = [MediaSource(modality, location=None) for modality in tagged if modality in modalities]
    for modality in modalities:
        prompt["content"] = prompt["content"].replace(f"<{modality}>", MEDIA_MARKERS[modality])


def _filled_from_columns(sources: list[MediaSource], media_columns: Mapping[str, Sequence[Any]]) -> list[MediaSource]:
    """Gives each source that has no location the next file of its modality's column."""
    filled = list(sources)
    for modality, files in media_columns.items():
        vacant = [index for index, source in enumerate(sources) if source == MediaSource(modality, location=None)]
        if len(vacant) != len(files):
            raise ValueError(
                f"the messages have {len(vacant)} places for {WITH_ARTICLE[modality]}, "
                f"but the row lists {len(files)} {modality}s"
            )
        for index, file in zip(vacant, files, strict=True):
            filled[index] = MediaSource(modality, file)
    return filled
