"""This module renders chats with a chat template.

Templates differ in how they want a message spelled and in what they leave out, and none of them says so. A
`ChatTemplate` finds out by rendering small *probe* chats, in which the word `PROBE` shows where a text ends up.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from deepspeed_alst.corpus.messages import MEDIA_MARKERS, REASONING, Message
from deepspeed_alst.corpus.tokens import BREAK

TRY_ANOTHER_TEMPLATE = "or give another template with --chat-template"

PROBE = "Zq7probe"
_OTHER_PROBE = "Zq7shown"
_PROBE_FUNCTION = {"name": "look_up", "arguments": {"key": PROBE}}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE,
        "description": "Looks up",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
PROBE_QUESTION: Message = {"role": "user", "content": "Hello"}
PROBE_ANSWER: Message = {"role": "assistant", "content": PROBE}
PROBE_CALL: Message = {
    "role": "assistant",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _PROBE_FUNCTION}],
}
PROBE_RESULT: Message = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "Found"}

_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_MEDIA_PARTS = {marker: {"type": modality} for modality, marker in MEDIA_MARKERS.items()}
_MEDIA_MARKER = re.compile(f"({'|'.join(MEDIA_MARKERS.values())})")
_ESCAPED_BREAK = ascii(BREAK).strip("'")


class ChatTemplate:
    """A `ChatTemplate` takes the messages of `read_message`, and spells them as its Jinja template reads them.

    Attributes:
        source: The template's text.
        has_generation_blocks: Whether it marks what to train on with `{% generation %}`.
        knows_think_tags: Whether it mentions `<think>` tags.
        shows_reasoning: Whether it prints the last answer's `reasoning_content`.
        shows_tool_calls: Whether it prints an answer's tool calls, with their arguments.
        shows_tools: Whether it prints the list of available tools.
    """

    def __init__(self, source: str, variables: Mapping[str, Any], today: date) -> None:
        # With the day fixed, a run can make the same tokens again.
        self.source = _STRFTIME_NOW.sub(lambda call: json.dumps(today.strftime(call["format"])), source)
        self.has_generation_blocks = bool(_GENERATION_BLOCK.search(source))
        self.knows_think_tags = "think>" in source
        self._variables = variables
        self.shows_role = functools.cache(self._shows_role)

        # These three say how messages are spelled. The probes below set them.
        self._content_as_parts = False
        self._arguments_as_text = False
        self._calls_need_content = False
        self._choose_content_spelling()

        reasoned_answer = {**PROBE_ANSWER, "content": "Hi", REASONING: PROBE}
        self.shows_reasoning = PROBE in self.probe([PROBE_QUESTION, reasoned_answer])
        self.shows_tool_calls = self._choose_tool_call_spelling()
        self.shows_tools = PROBE in self.probe([PROBE_QUESTION], as_prompt=True, tools=[_PROBE_TOOL])

    def render(self, messages: Sequence[Message], tools: Any = None, as_prompt: bool = False) -> str:
        """Returns the chat's text. `as_prompt` adds the generation prompt, which asks for the next answer."""
        return self._render(messages, tools, as_prompt, with_ranges=False)[0]

    def render_with_ranges(self, messages: Sequence[Message], tools: Any) -> tuple[str, list[tuple[int, int]]]:
        """Returns the chat's text, and the character ranges of its `{% generation %}` blocks, if it has any."""
        return self._render(messages, tools, as_prompt=False, with_ranges=self.has_generation_blocks)

    def probe(self, messages: Sequence[Message], as_prompt: bool = False, tools: Any = None) -> str:
        """Renders a chat that the template may refuse, and returns an empty string if it does."""
        try:
            return self.render(messages, tools, as_prompt)
        except ValueError:
            return ""

    def _render(
        self, messages: Sequence[Message], tools: Any, as_prompt: bool, with_ranges: bool
    ) -> tuple[str, list[tuple[int, int]]]:
        try:
            (text,), ranges = render_jinja_template(
                [[self._spelled(message) for message in messages]],
                tools,
                chat_template=self.source,
                add_generation_prompt=as_prompt,
                return_assistant_tokens_mask=with_ranges,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(
                f"the chat template failed ({str(error).rstrip('.')}). Change the row, {TRY_ANOTHER_TEMPLATE}"
            ) from None
        # A template that prints a value as ASCII escapes a `BREAK` in it. The row itself might spell that escape too.
        if _ESCAPED_BREAK in text and _ESCAPED_BREAK not in json.dumps([messages, tools], ensure_ascii=False):
            text = text.replace(_ESCAPED_BREAK, BREAK)
        return text, ranges[0] if with_ranges else []

    def _spelled(self, message: Message) -> Message:
        """Returns a copy of the message in the form that this template reads."""
        message = dict(message)
        if REASONING in message:  # Templates use either name.
            message["reasoning"] = message[REASONING]
        if "tool_calls" not in message or self._calls_need_content:
            message.setdefault("content", "")
        if _MEDIA_MARKER.search(message.get("content", "")):
            message["content"] = _parts_with_media(message["content"])
        elif self._content_as_parts and "content" in message:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return message

    def _choose_content_spelling(self) -> None:
        """Gives content as a string if the template prints that, or else as a list of parts."""
        chat = [PROBE_QUESTION, PROBE_ANSWER]
        for as_parts in (False, True):
            self._content_as_parts = as_parts
            if PROBE in self.probe(chat):
                return
        self._content_as_parts = False
        self.render(chat)  # If the template raises an error of its own, that says more than the one below.
        raise ValueError(f"the chat template leaves out answers. Repair it, {TRY_ANOTHER_TEMPLATE}")

    def _choose_tool_call_spelling(self) -> bool:
        """Finds a spelling of tool calls that the template prints as it should, and returns whether there is one."""
        for as_text in (False, True):
            self._arguments_as_text = as_text
            self._calls_need_content = False
            without_content = self.probe([PROBE_QUESTION, PROBE_CALL])
            with_content = self.probe([PROBE_QUESTION, {**PROBE_CALL, "content": ""}])
            # Without any content, some templates fail, and some leave the turn open.
            if PROBE in with_content and (PROBE not in without_content or with_content.startswith(without_content)):
                self._calls_need_content = True
            text = with_content if self._calls_need_content else without_content
            prints_python_dict = str(_PROBE_FUNCTION["arguments"]) in text  # The model must learn JSON.
            if PROBE in text and not prints_python_dict:
                return True
        self._arguments_as_text = False
        return False

    def _shows_role(self, role: str, is_first: bool) -> bool:
        """Returns `False` if the template drops a message of this role in silence, as a chat's first or a later one."""
        chat = []
        if not is_first:
            chat.append(PROBE_QUESTION)
            chat.append(PROBE_CALL if role == "tool" and self.shows_tool_calls else PROBE_ANSWER)
        if role == "tool":
            chat.append({**PROBE_RESULT, "content": _OTHER_PROBE})
        else:
            chat.append({"role": role, "content": _OTHER_PROBE})
        if role not in ("user", "tool"):
            chat.append(PROBE_QUESTION)
        text = self.probe(chat, as_prompt=True)
        # A template that refuses the probe is not silent. It will refuse the real chat with its own message.
        return not text or _OTHER_PROBE in text


def _parts_with_media(content: str) -> list[dict[str, str]]:
    parts = []
    for piece in _MEDIA_MARKER.split(content):
        if piece in _MEDIA_PARTS:
            parts.append(_MEDIA_PARTS[piece])
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {**call, "function": {**function, "arguments": arguments}}
