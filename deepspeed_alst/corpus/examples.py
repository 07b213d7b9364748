"""This module says what a row means: each layout that data sets use becomes one of four kinds of example."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deepspeed_alst.corpus.fields import LAYOUTS, list_value, nested_value
from deepspeed_alst.corpus.messages import KNOWN_ROLES, REASONING, MediaSource, Message, pop_is_trained, read_message
from deepspeed_alst.corpus.pretokenized import read_token_ids
from deepspeed_alst.corpus.records import CsvRow
from deepspeed_alst.corpus.tags import MediaRules, pop_media_sources

# A field of such a name, unlike an id or a source, would be part of a prompt or an answer.
_CONTENT_NAME = re.compile(
    r"system(_\w+)?|context|input|history|tools|functions|reasoning|chosen|(image|video|audio)s?"
)
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*{\s*"(role|content|from|value)"\s*:')


@dataclass(frozen=True)
class Pretokenized:
    """A `Pretokenized` example needs no tokenizer. Each of its documents is `[tokens, 2]`: ids and labels."""

    documents: list[np.ndarray]


@dataclass(frozen=True)
class Text:
    """A `Text` is a document that is trained on whole, or one piece of a long one."""

    text: str
    is_first: bool = True
    is_last: bool = True


@dataclass(frozen=True)
class Completion:
    """A `Completion` is two strings that are joined without a chat template. Only the second is trained on."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    """A `Chat` is rendered by the chat template. `trained` has the indices of the messages that get labels."""

    messages: list[Message]
    trained: list[int]
    tools: list[Any] | None
    template_kwargs: dict[str, Any]
    media: Sequence[MediaSource] = ()


Example = Pretokenized | Text | Completion | Chat


def read_example(row: Any, columns: Mapping[str, str], vocabulary: int, notes: list[str], rules: MediaRules) -> Example:
    """Returns the example that a row holds, or raises `ValueError` for a bad row.

    `columns` maps fields to the row's own names for them. Warnings for the user are added to `notes`.
    """
    cells = {}
    if isinstance(row, dict):
        cells = {name: value for name, value in row.items() if value is not None}
    fields = _rename_columns(cells, columns)

    # If --columns names a field that some layout requires, the user wants that layout and no other.
    allowed = [layout for layout in LAYOUTS if columns.keys() & layout] or LAYOUTS
    layouts = [layout[0] for layout in allowed if all(name in fields for name in layout)]
    if layouts:
        for name, column in columns.items():
            if name not in fields:
                notes.append(f"Rows without `{column}`, which --columns names")
        example = _ExampleReader(fields, notes, rules).read(layouts, vocabulary)
        if example is not None:
            return example

    contents = ", ".join(f"{name} ({type(value).__name__})" for name, value in cells.items()) or type(row).__name__
    if isinstance(row, CsvRow):
        contents += f". {row.header_hint}"
    raise ValueError(_no_layout_message(contents, columns, allowed))


def _rename_columns(cells: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    fields = {name: value for name, value in cells.items() if name not in columns and name not in columns.values()}
    for name, column in columns.items():
        if column in cells:
            fields[name] = cells[column]
        elif column.lower() in cells:  # A CSV file's header is read in lower case.
            fields[name] = cells[column.lower()]
    return fields


def _no_layout_message(contents: str, columns: Mapping[str, str], allowed: Sequence[Sequence[str]]) -> str:
    if columns:
        choices = [" and ".join(columns.get(name, name) for name in layout) for layout in allowed]
        return f"by --columns, a row must have {' or '.join(choices)}; found {contents}"
    return (
        "a row must be an object with text, input_ids, messages, conversations, prompt and completion, or instruction "
        f"and output; found {contents}. Give other names with --columns, as in --columns text=body"
    )


class _ExampleReader:
    """An `_ExampleReader` turns the fields of one row into an example, and adds its warnings to `notes`."""

    def __init__(self, fields: dict[str, Any], notes: list[str], rules: MediaRules) -> None:
        self._fields = fields
        self._notes = notes
        self._rules = rules
        self._media_columns = {modality: _pop_media_column(fields, modality) for modality in rules.modalities}
        self._has_media = any(self._media_columns.values())

    def read(self, layouts: list[str], vocabulary: int) -> Example | None:
        """Reads the first of the `layouts` that the row has. Returns `None` if that is `text` and holds no string."""
        layout = layouts[0]
        if self._has_media and layout in ("input_ids", "text"):
            self._notes.append(f"Rows of `{layout}` whose images the model does not see, as only chats can place them")
        if layout == "input_ids":
            return Pretokenized(read_token_ids(self._fields, vocabulary, self._notes))
        if layout in ("messages", "conversations"):
            return self._chat(self._list(layout))
        if layout == "prompt":
            return self._prompt_and_completion()
        if layout == "instruction":
            return self._chat(self._alpaca_messages(), used_fields=("input", "history"))
        return self._text(other_layouts=layouts[1:])

    def _text(self, other_layouts: list[str]) -> Text | None:
        if not isinstance(self._fields["text"], str):
            return None
        if other_layouts:
            name = other_layouts[0]
            self._notes.append(
                f"Rows trained on all of `text`, though they have `{name}` (--columns {name}={name} uses it)"
            )
        return Text(self._fields["text"])

    def _prompt_and_completion(self) -> Completion | Chat:
        prompt, completion = self._fields["prompt"], self._fields["completion"]
        if _is_plain_text(prompt) and isinstance(completion, str) and not self._has_media:
            self._rules.check_stray_tags(prompt, self._fields)
            self._check_answers([completion])
            self._note_unread_fields(used_fields=())
            return Completion(prompt, completion)
        prompt_messages = self._as_messages("prompt", role="user")
        completion_messages = self._as_messages("completion", role="assistant")
        return self._chat(prompt_messages + completion_messages, prompt_length=len(prompt_messages))

    def _as_messages(self, name: str, role: str) -> list[Any]:
        """Returns the messages that a field holds. A plain string becomes one message of this `role`."""
        value = self._fields[name]
        if not isinstance(value, str | list):
            raise ValueError(f"{name} must be a string or a list of messages, not {type(value).__name__}")
        if _is_plain_text(value):
            return [{"role": role, "content": value}]
        return self._list(name)

    def _alpaca_messages(self) -> list[Any]:
        question_parts = [self._fields["instruction"], self._fields.get("input", "")]
        history = self._list("history")
        if not all(isinstance(part, str) for part in question_parts):
            raise ValueError("instruction and input must be strings")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError("history must be a list of [question, answer] pairs")
        last_question = "\n\n".join(part for part in question_parts if part)
        messages = []
        for question, answer in [*history, (last_question, self._fields["output"])]:
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer})
        return messages

    def _chat(self, raw_messages: list[Any], prompt_length: int = 0, used_fields: Collection[str] = ()) -> Chat:
        """Returns the chat of these messages, with the row's system prompt, tools and media.

        The first `prompt_length` messages are never trained on. `used_fields` names the optional fields of the row that
        have gone into the messages already.
        """
        messages = [read_message(raw) for raw in raw_messages]
        system = self._fields.get("system")
        is_trained = [pop_is_trained(message) for message in messages]
        if system and messages and messages[0]["role"] != "system":
            messages.insert(0, read_message({"role": "system", "content": system}))
            is_trained.insert(0, False)
            prompt_length += 1

        answers = [index for index in range(prompt_length, len(messages)) if messages[index]["role"] == "assistant"]
        if not any(index > 0 for index in answers):
            raise ValueError("there is no assistant turn after a prompt to train on")
        media = pop_media_sources(messages, self._media_columns, self._rules, unread_columns=self._fields)
        trained = [index for index in answers if is_trained[index]]
        if 0 in trained:
            self._notes.append("Chats that open with an assistant turn, which has no prompt and is not trained on")
            trained.remove(0)
        self._check_chat(messages, trained, used_fields)

        template_kwargs = nested_value(self._fields.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(template_kwargs, dict):
            raise ValueError("chat_template_kwargs must be an object")
        tools = [_read_tool(tool) for tool in self._list("tools")]
        return Chat(messages, trained, tools or None, template_kwargs, media)

    def _check_chat(self, messages: list[Message], trained: list[int], used_fields: Collection[str]) -> None:
        """Warns of unknown roles, empty answers and fields that the model will not see."""
        if any(message["role"] not in KNOWN_ROLES for message in messages):
            self._notes.append(
                "Chats with a role other than system, user, assistant and tool, whose turns are not trained on"
            )
        # An answer with a tool call or reasoning may well have no text.
        answers = [messages[index] for index in trained]
        self._check_answers([answer["content"] for answer in answers if not answer.keys() & {"tool_calls", REASONING}])

        used_fields = [*used_fields, "tools"]
        system = self._fields.get("system")
        # The field is not used if the messages bring another system prompt of their own.
        if not isinstance(system, str) or messages[0].get("content") == system:
            used_fields.append("system")
        self._note_unread_fields(used_fields)

    def _check_answers(self, answers: list[str]) -> None:
        for name in ("label", "kto_tag"):
            if str(self._fields.get(name)).lower() == "false":
                raise ValueError(
                    f"{name} is false, as preference data marks a bad answer. Remove the row, or that field"
                )
        if not all(answer.strip() for answer in answers):
            self._notes.append("Rows with an empty answer, which teach the model to stop at once")

    def _note_unread_fields(self, used_fields: Collection[str]) -> None:
        for name, value in self._fields.items():
            if _CONTENT_NAME.fullmatch(name) and name not in used_fields and value not in ("", []):
                self._notes.append(
                    f"Rows whose `{name}` the model does not see (--columns can map it to a field that is read)"
                )

    def _list(self, name: str) -> list[Any]:
        return list_value(self._fields.get(name), name)


def _pop_media_column(fields: dict[str, Any], modality: str) -> list[Any]:
    """Removes the column `images` or `image`, or that of another modality, and returns the files in it."""
    column = fields.pop(f"{modality}s", None) or fields.pop(modality, None)
    if not column:
        return []
    if isinstance(column, list) or (isinstance(column, str) and column.lstrip().startswith("[")):
        return list_value(column, f"{modality}s")
    return [column]


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not _MESSAGES_AS_JSON.match(value)


def _read_tool(tool: Any) -> dict[str, Any]:
    """Returns a tool's schema in the layout of chat APIs, which templates expect."""
    tool = nested_value(tool, "a tool")
    if not isinstance(tool, dict):
        raise ValueError("tools must be a list of JSON schemas")
    if "name" in tool and "type" not in tool:  # ShareGPT lists the bare functions.
        return {"type": "function", "function": tool}
    return tool
