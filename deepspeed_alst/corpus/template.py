"""A chat template, and what trial chats show of its habits."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from deepspeed_alst.corpus.messages import MARKS, REASONING, Message
from deepspeed_alst.corpus.tokens import BREAK

PROBE = "Zq7probe"
USER: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": PROBE}
_FUNCTION = {"name": "look_up", "arguments": {"key": PROBE}}
_SCHEMA = {"name": PROBE, "description": "Looks up", "parameters": {"type": "object", "properties": {}, "required": []}}
CALL: Message = {"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}]}
RESULT: Message = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "Found"}
OTHER_TEMPLATE = "or give another template with --chat-template"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PARTS = {mark: {"type": modality} for modality, mark in MARKS.items()}
_MARK = re.compile(f"({'|'.join(_PARTS)})")
_ESCAPED_BREAK = ascii(BREAK)[1:-1]


class ChatTemplate:
    """Takes the messages of `read_message`, and spells them as this template reads them."""

    def __init__(self, source: str, variables: Mapping[str, Any], today: date) -> None:
        # With the day fixed, a run can make the same tokens again.
        self.source = _TODAY.sub(lambda found: json.dumps(today.strftime(found[2])), source)
        self.has_marks = bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))
        self.knows_think_tags = "think>" in source
        self._variables = variables
        self._as_parts = self._arguments_as_text = self._empty_content = False
        self.shows = functools.cache(self._shows)

        self._as_parts = PROBE not in self.trial([USER, ANSWER])
        if PROBE not in self.trial([USER, ANSWER]):
            self._as_parts = False
            self.render([USER, ANSWER])  # An error of the template's own says more.
            raise ValueError(f"the chat template leaves out answers. Repair it, {OTHER_TEMPLATE}")
        self.reads_reasoning = PROBE in self.trial([USER, {**ANSWER, "content": "Hi", REASONING: PROBE}])
        self.has_tool_calls = self._settle_tool_calls()
        self.lists_tools = PROBE in self.trial([USER], prompt=True, tools=[{"type": "function", "function": _SCHEMA}])

    def _spelled(self, message: Message) -> Message:
        message = dict(message)
        if REASONING in message:
            message["reasoning"] = message[REASONING]
        if "tool_calls" not in message or self._empty_content:
            message.setdefault("content", "")
        if _MARK.search(message.get("content", "")):
            pieces = filter(None, _MARK.split(message["content"]))
            message["content"] = [_PARTS.get(each) or {"type": "text", "text": each} for each in pieces]
        elif self._as_parts and "content" in message:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return message

    def render(
        self, messages: Sequence[Message], tools: Any = None, prompt: bool = False, marks: list[Any] | None = None
    ) -> str:
        """With `prompt`, as for generating the next answer. The ranges of `{% generation %}` are added to `marks`."""
        with_marks = marks is not None and self.has_marks
        try:
            (text,), ranges = render_jinja_template(
                [list(map(self._spelled, messages))],
                tools,
                chat_template=self.source,
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=with_marks,
                **self._variables,
            )
        except Exception as error:  # A template is a program.
            raise ValueError(
                f"the chat template failed ({str(error).rstrip('.')}). Change the row, {OTHER_TEMPLATE}"
            ) from None
        if marks is not None and with_marks:
            marks += ranges[0]
        if _ESCAPED_BREAK in text and _ESCAPED_BREAK not in json.dumps([messages, tools], ensure_ascii=False):
            return text.replace(_ESCAPED_BREAK, BREAK)  # The template printed a value as ASCII.
        return text

    def trial(self, messages: Sequence[Message], prompt: bool = False, tools: Any = None) -> str:
        """Empty if the template fails."""
        try:
            return self.render(messages, tools, prompt)
        except ValueError:
            return ""

    def _shows(self, role: str, is_first: bool) -> bool:
        """False if a message of this role is dropped in silence."""
        message = {**(RESULT if role == "tool" else {}), "role": role, "content": "Zq7shown"}
        before = [USER, CALL if role == "tool" and self.has_tool_calls else ANSWER] * (not is_first)
        text = self.trial([*before, message, *[USER] * (role not in ("user", "tool"))], prompt=True)
        return not text or "Zq7shown" in text

    def _settle_tool_calls(self) -> bool:
        for as_text in (False, True):
            self._arguments_as_text, self._empty_content = as_text, False
            without, empty = (self.trial([USER, call]) for call in (CALL, {**CALL, "content": ""}))
            # Without any content, some templates fail, and some leave the turn open.
            self._empty_content = PROBE in empty and (PROBE not in without or empty.startswith(without))
            text = empty if self._empty_content else without
            if PROBE in text and str(_FUNCTION["arguments"]) not in text:  # The second is Python's spelling, not JSON.
                return True
        self._arguments_as_text = False
        return False


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
