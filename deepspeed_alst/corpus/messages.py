"""One spelling for the messages of chat APIs, ShareGPT and transformers."""

import json
from typing import Any

from deepspeed_alst.corpus.limits import parse_json

# `role` and maybe `content` as a string, `reasoning_content`, `tool_calls` with objects for arguments, and other keys.
Message = dict[str, Any]
REASONING = "reasoning_content"
# These stand in a content for an image and a video. No row may hold a lone surrogate.
MARKS = {"image": "\udbfc", "video": "\udbfb"}
# Under this key a message lists the modality and the source of each mark, with None for one in the row's column.
SOURCES = "\udbfcsources"
_MEDIA_PARTS = {kind: modality for modality in MARKS for kind in (modality, f"{modality}_url", f"input_{modality}")}
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "ai", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
KNOWN_ROLES = {*_ROLES.values(), "system", "developer", "ipython"}
# The keys by which trainers leave an answer out, each with the value that does so.
_SWITCHES = {**dict.fromkeys(("weight", "train", "training", "loss", "loss_mask"), 0), "masked": 1}
_SHAREGPT = {"from": "role", "value": "content"}


def read_message(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role") or given.get("from"), str):
        raise ValueError("messages must be a list of objects with role and content, or with from and value")
    message: Message = {_SHAREGPT.get(key) or key: value for key, value in given.items() if value is not None}
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)
    if len(message) == 2 and isinstance(message.get("content"), str) and role != "function_call":
        return message
    if role == "function_call":
        calls = _json(message.pop("content", None), "a function_call")
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if "function_call" in message:
        message["tool_calls"] = [message.pop("function_call")]
    if calls := message.pop("tool_calls", None):
        calls = _json(calls, "tool_calls")
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    reasoning = [message.pop(key) for key in (REASONING, "reasoning", "thinking") if key in message]
    if isinstance(message.get("content"), list | dict):
        message["content"], thought, sources = _content(message["content"], message["role"])
        message |= {SOURCES: sources} if sources else {}
        reasoning.append(thought)
    if not all(isinstance(text, str) for text in (message.get("content", ""), *reasoning)):
        raise ValueError("a message's content and reasoning must be strings")
    if any(reasoning):
        message[REASONING] = next(filter(None, reasoning))
    if not message.keys() & {"content", "tool_calls", REASONING}:
        raise ValueError(f"a message from {role} has no content; found {', '.join(given)}")
    return message


def pop_is_trained(message: Message) -> bool:
    """Whether the row lets this answer be trained on. The keys that say so are removed."""
    switches = {key: message.pop(key) for key in _SWITCHES if key in message}
    for key, value in switches.items():
        if value not in (0, 1) and message["role"] == "assistant":
            raise ValueError(f"a message has the {key} {value!r:.40}. Use 0 or 1")
    return all(value != _SWITCHES[key] for key, value in switches.items())


def _content(content: Any, role: str) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the images among a list of parts. A tool's other results become JSON."""
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if role == "tool" and (
        isinstance(content, dict) or not all(isinstance(part, dict) for part in content) or not all(kinds)
    ):
        return json.dumps(content, ensure_ascii=False), "", []
    if isinstance(content, dict):
        raise ValueError("a message's content must be a string or a list of parts")
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    sources = []
    for part, kind in zip(parts, kinds, strict=True):
        if modality := _MEDIA_PARTS.get(str(kind)):
            keys = modality, f"{modality}_url", "path", "url"
            texts["text"].append(MARKS[modality])
            sources.append((modality, next((part[key] for key in keys if part.get(key) is not None), None)))
            continue
        key = "text" if kind in ("input_text", "output_text") else kind
        if key not in ("text", "thinking") or not isinstance(part.get(key), str):
            raise ValueError(
                f"a message has a part of the type {kind}, and only text, images and videos are read. Remove it"
            )
        texts[key].append(part[key])
    return "".join(texts["text"]), "".join(texts["thinking"]), sources


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call must be an object with a name and arguments")
    arguments = _json(function.get("arguments", function.get("parameters")) or {}, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be a JSON object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _json(value: Any, name: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} must be valid JSON: {error.msg}") from None
