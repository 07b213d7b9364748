"""What a row means: each layout that data sets use becomes one of four kinds of example."""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.files import CsvRow
from deepspeed_alst.corpus.limits import parse_json
from deepspeed_alst.corpus.messages import KNOWN_ROLES, REASONING, Message, pop_is_trained, read_message
from deepspeed_alst.corpus.tags import MediaRules, take_sources

# The fields that mark each layout. The first layout that a row has is taken.
_LAYOUTS = (
    ("input_ids",),
    ("messages",),
    ("prompt", "completion"),
    ("text",),
    ("conversations",),
    ("instruction", "output"),
)
_LABEL_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
FIELDS = (
    *(name for layout in _LAYOUTS for name in layout),
    *("labels", "attention_mask", *_LABEL_MASKS, "position_ids", "seq_lengths"),
    *("input", "history", "system", "tools", "chat_template_kwargs", "images", "image", "videos", "video"),
)
# Fields that, unlike an id or a source, would be part of a prompt or an answer.
_CONTENT = re.compile(r"system(_\w+)?|context|input|history|tools|functions|reasoning|chosen|(image|video|audio)s?")
_ROW_MASK = re.compile(r"shift_labels|(?!special_tokens)\w+_masks?")
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*{\s*"(role|content|from|value)"\s*:')


@dataclass(frozen=True)
class Tokenized:
    documents: list[np.ndarray]  # `[tokens, 2]`: ids and labels


@dataclass(frozen=True)
class Text:
    """A document, or a part of a long one."""

    text: str
    is_first: bool = True
    is_last: bool = True


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[int]  # indices of the answers to train on
    tools: list[Any] | None
    template_kwargs: dict[str, Any]
    images: Sequence[tuple[str, Any]] = ()  # the modality of each image and video, and where it is


def read_example(
    row: Any, columns: Mapping[str, str], vocabulary: int, notes: list[str], rules: MediaRules
) -> Tokenized | Text | Completion | Chat:
    """`columns` maps fields to the row's own names for them. What a user should know is added to `notes`.

    Columns of images and videos are read as the `rules` say.
    """
    given = {key: value for key, value in row.items() if value is not None} if isinstance(row, dict) else {}
    fields = {key: value for key, value in given.items() if key not in columns.values() and key not in columns}
    fields |= {key: given[each] for key, name in columns.items() for each in (name.lower(), name) if each in given}
    wanted = [layout for layout in _LAYOUTS if columns.keys() & layout] or _LAYOUTS
    layouts = [layout[0] for layout in wanted if all(key in fields for key in layout)]
    for key in columns.keys() - fields.keys() if layouts else ():
        notes.append(f"Rows without `{columns[key]}`, which --columns names")
    media = {kind: _files(fields.pop(f"{kind}s", None) or fields.pop(kind, None), kind) for kind in rules.modalities}
    if any(media.values()) and layouts and layouts[0] in ("input_ids", "text"):
        notes.append(f"Rows of `{layouts[0]}` whose images the model does not see, as only chats can place them")
    chat = functools.partial(_chat, fields=fields, notes=notes, media=media, rules=rules)
    match layouts[0] if layouts else None:
        case "input_ids":
            return _tokenized(fields, vocabulary, notes)
        case "messages" | "conversations":
            return chat(_list(fields, layouts[0]), 0)
        case "prompt" if (
            _is_text(fields["prompt"]) and isinstance(fields["completion"], str) and not any(media.values())
        ):
            rules.refuse_tags(fields["prompt"], fields)
            _check_answers([fields["completion"]], fields, notes)
            _note_unread(fields, (), notes)
            return Completion(fields["prompt"], fields["completion"])
        case "prompt":
            prompt, completion = _turns(fields, "prompt", "user"), _turns(fields, "completion", "assistant")
            return chat(prompt + completion, len(prompt))
        case "text" if isinstance(fields["text"], str):
            if len(layouts) > 1:
                key = layouts[1]
                notes.append(f"Rows trained on all of `text`, though they have `{key}` (--columns {key}={key} uses it)")
            return Text(fields["text"])
        case "instruction":
            return chat(_alpaca(fields), 0, read=("input", "history"))
    found = ", ".join(f"{key} ({type(value).__name__})" for key, value in given.items()) or type(row).__name__
    if isinstance(row, CsvRow):
        found += f". {row.header}"
    if columns:
        needed = " or ".join(" and ".join(columns.get(key, key) for key in layout) for layout in wanted)
        raise ValueError(f"by --columns, a row must have {needed}; found {found}")
    raise ValueError(
        "a row must be an object with text, input_ids, messages, conversations, prompt and completion, or instruction "
        f"and output; found {found}. Give other names with --columns, as in --columns text=body"
    )


def _files(column: Any, modality: str) -> list[Any]:
    is_json = isinstance(column, str) and column.lstrip().startswith("[")
    column = _list({f"{modality}s": column}, f"{modality}s") if is_json else column
    return column if isinstance(column, list) else [column] if column else []


def _note_unread(fields: Mapping[str, Any], read: Collection[str], notes: list[str]) -> None:
    for key, value in fields.items():
        if _CONTENT.fullmatch(key) and key not in read and value not in ("", []):
            notes.append(f"Rows whose `{key}` the model does not see (--columns can map it to a field that is read)")


def _check_answers(answers: list[str], fields: Mapping[str, Any], notes: list[str]) -> None:
    for key in ("label", "kto_tag"):
        if str(fields.get(key)).lower() == "false":
            raise ValueError(f"{key} is false, as preference data marks a bad answer. Remove the row, or that field")
    if not all(map(str.strip, answers)):
        notes.append("Rows with an empty answer, which teach the model to stop at once")


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _MESSAGES_AS_JSON.match(value)


def _decoded(fields: Mapping[str, Any], key: str) -> Any:
    """Tables and CSV files hold nested values as JSON text."""
    value = fields.get(key)
    try:
        return (parse_json(value) if value.strip() else None) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{key} is text, and not valid JSON: {error.msg}") from None


def _list(fields: Mapping[str, Any], key: str) -> list[Any]:
    value = _decoded(fields, key)
    if not isinstance(value, list | None):
        raise ValueError(f"{key} must be a list, not {type(value).__name__}")
    return value or []


def _turns(fields: Mapping[str, Any], key: str, role: str) -> list[Any]:
    if not isinstance(fields[key], str | list):
        raise ValueError(f"{key} must be a string or a list of messages, not {type(fields[key]).__name__}")
    return [{"role": role, "content": fields[key]}] if _is_text(fields[key]) else _list(fields, key)


def _alpaca(fields: Mapping[str, Any]) -> list[Any]:
    parts = [fields["instruction"], fields.get("input", "")]
    history = _list(fields, "history")
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("instruction and input must be strings")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("history must be a list of [question, answer] pairs")
    pairs = [*history, ["\n\n".join(filter(None, parts)), fields["output"]]]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _chat(
    turns: list[Any],
    first_trained: int,
    fields: Mapping[str, Any],
    notes: list[str],
    media: Mapping[str, list[Any]],
    rules: MediaRules,
    read: Collection[str] = (),
) -> Chat:
    """`read` are the optional fields that `turns` hold."""
    messages = list(map(read_message, turns))
    weights = list(map(pop_is_trained, messages))
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at >= first_trained]
    trained = [at for at in answers if weights[at]]
    if fields.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, read_message({"role": "system", "content": fields["system"]}))
        answers, trained = [at + 1 for at in answers], [at + 1 for at in trained]
    if not any(answers):
        raise ValueError("there is no assistant turn after a prompt to train on")
    sources = take_sources(messages, media, rules, fields)
    if trained and trained[0] == 0:
        notes.append("Chats that open with an assistant turn, which has no prompt and is not trained on")
        del trained[0]
    if any(message["role"] not in KNOWN_ROLES for message in messages):
        notes.append("Chats with a role other than system, user, assistant and tool, whose turns are not trained on")
    answered = [messages[at] for at in trained if not messages[at].keys() & {"tool_calls", REASONING}]
    _check_answers([message["content"] for message in answered], fields, notes)
    has_system = messages[0].get("content") == fields.get("system") or not isinstance(fields.get("system"), str)
    _note_unread(fields, [*read, "tools", *["system"] * has_system], notes)
    kwargs = _decoded(fields, "chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise ValueError("chat_template_kwargs must be an object")
    tools = [_tool(tool) for tool in _list(fields, "tools")]
    return Chat(messages, trained, tools or None, kwargs, sources)


def _tool(tool: Any) -> dict[str, Any]:
    """Templates take the layout of chat APIs. ShareGPT lists the bare functions."""
    tool = _decoded({"a tool": tool}, "a tool")
    if not isinstance(tool, dict):
        raise ValueError("tools must be a list of JSON schemas")
    return {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool


def _tokenized(fields: Mapping[str, Any], vocabulary: int, notes: list[str]) -> Tokenized:
    for key in filter(_ROW_MASK.fullmatch, sorted(fields.keys() - FIELDS)):
        notes.append(
            f"Rows whose `{key}` is not applied (only `labels` and masks such as --columns loss_mask=NAME are)"
        )
    ids = _integers(fields, "input_ids", None)
    labels = _integers(fields, "labels", len(ids)) if "labels" in fields else ids.copy()
    for key in fields.keys() & _LABEL_MASKS:
        labels[~_mask(fields, key, len(ids))] = IGNORE
    real = (
        np.flatnonzero(_mask(fields, "attention_mask", len(ids))) if "attention_mask" in fields else np.arange(len(ids))
    )
    if (np.diff(real) != 1).any():
        raise ValueError("attention_mask has zeros between ones. Pad on the left or right")
    tokens = np.stack([ids, labels], 1)[real]
    used = np.concatenate([tokens[:, 0], tokens[tokens[:, 1] != IGNORE, 1]])
    for token in used[(used < 0) | (used >= vocabulary)][:1]:
        raise ValueError(f"{token} is not a token id of this model, whose vocabulary has {vocabulary}")
    scored = np.flatnonzero(labels[:-1] != IGNORE)
    if (labels[scored] == ids[scored + 1]).all() and (labels[scored] != ids[scored]).any():
        notes.append("Rows whose labels seem shifted already, and are shifted again (put each at its own token)")
    starts: Any = []
    if "position_ids" in fields:
        starts = np.flatnonzero(np.diff(_integers(fields, "position_ids", len(ids))[real]) != 1) + 1
    elif "seq_lengths" in fields:
        *starts, total = np.cumsum([0, *_integers(fields, "seq_lengths", None)])[1:].tolist() or [0]
        if total != len(tokens):
            raise ValueError(f"seq_lengths add up to {total}, but the row has {len(tokens)} tokens")
    return Tokenized(np.split(tokens.astype(np.int32), starts))


def _integers(fields: Mapping[str, Any], key: str, length: int | None, kinds: tuple[type, ...] = (int,)) -> np.ndarray:
    values = _list(fields, key)
    if length not in (None, len(values)):
        raise ValueError(f"input_ids and {key} must be lists of the same length")
    if not set(map(type, values)).issubset(kinds) or max(map(abs, values), default=0) >= 2**63:
        odd = next(value for value in values if type(value) not in kinds or abs(value) >= 2**63)
        raise ValueError(f"{key} must be a flat list of token ids or other small integers, but holds {odd!r:.40}")
    return np.array(values, np.int64)


def _mask(fields: Mapping[str, Any], key: str, length: int) -> np.ndarray:
    mask = _integers(fields, key, length, (int, bool, float))
    if not set(_list(fields, key)) <= {0, 1}:
        raise ValueError(f"{key} must hold only 0 and 1")
    return mask.astype(bool)
