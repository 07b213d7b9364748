"""This module brings the messages of chat APIs, ShareGPT and transformers into one form, a `Message`."""

import json
from typing import Any, NamedTuple

from deepspeed_alst.corpus.limits import parse_json

# A `Message` has a `role`. It may have `content` as a string, `reasoning_content`, `tool_calls` whose arguments are
# objects, and other keys, which reach the chat template unchanged.
Message = dict[str, Any]
REASONING = "reasoning_content"

# A marker stands in a message's content for an image or a video. No row may hold a lone surrogate, so no data is
# mistaken for one.
MEDIA_MARKERS = {"image": "\udbfc", "video": "\udbfb"}
# Under this key a message lists a `MediaSource` for each of its markers.
MEDIA_SOURCES = "\udbfcsources"

_MODALITY_OF_PART = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
    "input_video": "video",
}
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "ai", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
KNOWN_ROLES = {"user", "assistant", "tool", "system", "developer", "ipython"}
# Trainers leave an answer out of the loss by these keys. Each is given with the value that does so.
_UNTRAINED_VALUES = {"weight": 0, "train": 0, "training": 0, "loss": 0, "loss_mask": 0, "masked": 1}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


class MediaSource(NamedTuple):
    """A `MediaSource` says where an image or a video is.

    Its `location` is a path, a URL, bytes or a dict with one of them. `None` means the next file of the row's column.
    """

    modality: str
    location: Any


def read_message(raw: Any) -> Message:
    """Returns a row's message as a `Message`, or raises `ValueError` if it is malformed."""
    if not isinstance(raw, dict) or not isinstance(raw.get("role") or raw.get("from"), str):
        raise ValueError("messages must be a list of objects with role and content, or with from and value")
    message: Message = {_SHAREGPT_KEYS.get(key) or key: value for key, value in raw.items() if value is not None}
    raw_role = message["role"].strip().lower()
    message["role"] = _ROLE_ALIASES.get(raw_role, raw_role)
    if len(message) == 2 and isinstance(message.get("content"), str) and raw_role != "function_call":
        return message  # Most messages are only a role and a string.

    _normalize_tool_calls(message, raw_role)
    _normalize_content_and_reasoning(message)
    if not message.keys() & {"content", "tool_calls", REASONING}:
        raise ValueError(f"a message from {raw_role} has no content; found {', '.join(raw)}")
    return message


def pop_is_trained(message: Message) -> bool:
    """Returns whether the row lets this answer be trained on, and removes the keys that say so."""
    is_trained = True
    for key, untrained_value in _UNTRAINED_VALUES.items():
        if key not in message:
            continue
        value = message.pop(key)
        if message["role"] == "assistant" and value not in (0, 1):
            raise ValueError(f"a message has the {key} {value!r:.40}. Use 0 or 1")
        if value == untrained_value:
            is_trained = False
    return is_trained


def _normalize_tool_calls(message: Message, raw_role: str) -> None:
    """Moves the message's tool calls, however they are given, into a list under `tool_calls`."""
    if raw_role == "function_call":  # ShareGPT gives the calls as the content.
        message["tool_calls"] = _as_list(_parse_if_text(message.pop("content", None), "a function_call"))
    if "function_call" in message:  # OpenAI's older API has one call.
        message["tool_calls"] = [message.pop("function_call")]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_read_tool_call(call) for call in _as_list(_parse_if_text(calls, "tool_calls"))]


def _read_tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call must be an object with a name and arguments")
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = _parse_if_text(arguments, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be a JSON object")
    normalized = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        return {"id": call["id"], **normalized}
    return normalized


def _normalize_content_and_reasoning(message: Message) -> None:
    """Makes the message's content one string, and moves its reasoning, however it is given, under `REASONING`."""
    reasonings = [message.pop(key) for key in (REASONING, "reasoning", "thinking") if key in message]
    content = message.get("content", "")
    if isinstance(content, list | dict):
        if message["role"] == "tool" and not _is_list_of_parts(content):
            content = json.dumps(content, ensure_ascii=False)  # It is the tool's own result.
        else:
            content, reasoning, sources = _read_parts(content)
            reasonings.append(reasoning)
            if sources:
                message[MEDIA_SOURCES] = sources
        message["content"] = content
    if not all(isinstance(text, str) for text in (content, *reasonings)):
        raise ValueError("a message's content and reasoning must be strings")
    if non_empty := [reasoning for reasoning in reasonings if reasoning]:
        message[REASONING] = non_empty[0]


def _is_list_of_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") for part in content)


def _read_parts(parts: Any) -> tuple[str, str, list[MediaSource]]:
    """Returns the text, the reasoning and the media of a list of parts. The text has a marker for each file."""
    if not isinstance(parts, list):
        raise ValueError("a message's content must be a string or a list of parts")
    texts, reasonings, sources = [], [], []
    for part in parts:
        part_type = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            texts.append(part)
        elif part_type in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif part_type == "thinking" and isinstance(part.get("thinking"), str):
            reasonings.append(part["thinking"])
        elif modality := _MODALITY_OF_PART.get(str(part_type)):
            texts.append(MEDIA_MARKERS[modality])
            sources.append(MediaSource(modality, _location_in(part, modality)))
        else:
            raise ValueError(
                f"a message has a part of the type {part_type}, and only text, images and videos are read. Remove it"
            )
    return "".join(texts), "".join(reasonings), sources


def _location_in(part: dict[str, Any], modality: str) -> Any:
    for key in (modality, f"{modality}_url", "path", "url"):
        if part.get(key) is not None:
            return part[key]
    return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_if_text(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} must be valid JSON: {error.msg}") from None
