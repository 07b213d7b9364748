"""This module finds what a model must generate for one answer, after the prompt that its template gives it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from deepspeed_alst.corpus.messages import REASONING, Message
from deepspeed_alst.corpus.omissions import omitted_part
from deepspeed_alst.corpus.passages import Reply, in_pairs
from deepspeed_alst.corpus.template import PROBE, PROBE_ANSWER, PROBE_QUESTION, TRY_ANOTHER_TEMPLATE, ChatTemplate
from deepspeed_alst.corpus.tokens import TextTokenizer
from deepspeed_alst.corpus.turn_ends import TurnEnds

# This character makes a template take another branch, and is then removed from the template's output.
_INVISIBLE = "\udbfe"
_OPEN_THINK = "<think>"
_CLOSE_THINK = "</think>"
_DISGUISED_CLOSE_THINK = f"</th{_INVISIBLE}ink>"
_ENDS_WITH_OPEN_THINK = re.compile(r"<think>\s*\Z")
_ENDS_WITH_CLOSING_TAG = re.compile(r"(</\w+>|<\w+\|>)\s*\Z")
_PROMPT_TAIL = 99  # Think tags are looked for among this many of a prompt's last characters.
_NO_ROOM_FOR_REASONING = (
    "the chat template leaves no room for this answer's reasoning. Turn it on, as with "
    f"""--chat-template-kwargs '{{"enable_thinking": true}}', remove it from the row, {TRY_ANOTHER_TEMPLATE}"""
)


class _RenderedTurn(NamedTuple):
    """A `_RenderedTurn` is all the `text` after a prompt, with the ranges of the `{% generation %}` blocks in it."""

    text: str
    generation_ranges: list[tuple[int, int]]


class ReplyRenderer:
    """A `ReplyRenderer` turns an assistant's message into the `Reply` that a model must generate to say it."""

    def __init__(self, template: ChatTemplate, tokens: TextTokenizer) -> None:
        self.template = template
        self._turn_ends = TurnEnds(template, tokens)
        prompt = template.probe([PROBE_QUESTION], as_prompt=True)
        self._prompt_opens_reasoning = bool(_ENDS_WITH_OPEN_THINK.search(prompt))

        # Some templates end their prompts with an empty block of reasoning that finished turns do not show.
        before_answer = template.probe([PROBE_QUESTION, PROBE_ANSWER]).partition(PROBE)[0]
        self._empty_reasoning = ""
        if prompt.startswith(before_answer) and _ENDS_WITH_CLOSING_TAG.search(prompt):
            self._empty_reasoning = prompt[len(before_answer) :]

    def with_parsed_reasoning(self, answer: Message) -> Message:
        """Returns the answer with reasoning in think tags moved to its own field, as a server would hand it back."""
        if REASONING in answer or not (self.template.knows_think_tags and self.template.shows_reasoning):
            return answer
        reasoning, content = self._split_reasoning(answer.get("content", ""))
        if reasoning is None:
            return answer
        parsed = {**answer, "content": content}
        if reasoning:
            parsed[REASONING] = reasoning
        return parsed

    def reply(self, history: Sequence[Message], answer: Message, tools: Any, prompt: str) -> Reply:
        """Returns the reply that says `answer` after `prompt`, which is `history` rendered for generation.

        Raises `ValueError` if the template gives no reply that holds all of the answer.
        """
        calls_tools = "tool_calls" in answer
        if calls_tools and not self.template.shows_tool_calls:
            raise ValueError(f"the chat template has no tool calls. Write them as content, {TRY_ANOTHER_TEMPLATE}")
        has_reasoning = self._has_reasoning(answer)
        prompt_tail = prompt[-_PROMPT_TAIL:]
        if has_reasoning and prompt_tail.rstrip().endswith(_CLOSE_THINK):
            raise ValueError(_NO_ROOM_FOR_REASONING)

        omitted = None
        for spelling in self._spellings(answer, prompt_tail):
            turn = self._render_turn(history, spelling, tools, prompt, has_reasoning)
            if turn is None:
                continue
            reply = self._as_reply(turn, calls_tools)
            omitted = omitted_part(answer, reply.labelled_text)
            if omitted is None:
                return reply
        raise ValueError(_refusal(omitted, has_reasoning))

    def _has_reasoning(self, answer: Message) -> bool:
        if answer.get(REASONING, "").strip():
            return True
        return self.template.knows_think_tags and bool(self._split_reasoning(answer.get("content", ""))[0])

    def _split_reasoning(self, content: str) -> tuple[str | None, str]:
        """Returns the reasoning in leading think tags, or `None` without such tags, and the rest of the content."""
        head, closing_tag, rest = content.partition(_CLOSE_THINK)
        if not closing_tag:
            return None, content
        head = head.lstrip()
        # Where the prompt opens the tag, an answer only closes it.
        if head.startswith(_OPEN_THINK) or (self._prompt_opens_reasoning and _OPEN_THINK not in head):
            return head.removeprefix(_OPEN_THINK).strip(), rest.lstrip()
        return None, content

    def _spellings(self, answer: Message, prompt_tail: str) -> Iterator[Message]:
        """Yields ways to give one answer to the template, the plainest first.

        Templates are made for prompts, so many cut the reasoning out of a finished turn. The later spellings keep a
        template from doing so.
        """
        yield answer

        content = answer.get("content", "")
        if _CLOSE_THINK in content:  # The template cannot cut at a tag that it does not find.
            answer = {**answer, "content": content.replace(_CLOSE_THINK, _DISGUISED_CLOSE_THINK)}
            yield answer

        opened_in_prompt = _ENDS_WITH_OPEN_THINK.search(prompt_tail)
        if self.template.shows_reasoning:
            if REASONING not in answer:  # Some templates write the think tags only around some reasoning.
                yield {**answer, REASONING: _INVISIBLE}
        elif self.template.knows_think_tags and (opened_in_prompt or REASONING in answer):
            # The template has no field for reasoning, so the whole block goes into the content.
            inline_reasoning, content = self._split_reasoning(content)
            reasoning = answer.get(REASONING, inline_reasoning or "").strip()
            opening = opened_in_prompt[0] if opened_in_prompt else f"{_OPEN_THINK}\n"
            content = f"{opening}{reasoning}\n{_CLOSE_THINK}\n\n{content}"
            yield {**answer, "content": content.replace(_CLOSE_THINK, _DISGUISED_CLOSE_THINK)}

    def _render_turn(
        self, history: Sequence[Message], answer: Message, tools: Any, prompt: str, has_reasoning: bool
    ) -> _RenderedTurn | None:
        """Returns what the template writes for `answer` after `prompt`, or `None` if the turn starts in another way."""
        text, ranges = self.template.render_with_ranges([*history, answer], tools)
        if text.startswith(prompt):
            return _turn_from(len(prompt), text, ranges)

        # Adding the answer may have changed earlier turns. So a probe takes the place of the last message, and only the
        # header that follows it is compared.
        history = [*history[:-1], {**history[-1], "content": PROBE}]
        _, probe, header = self.template.render(history, tools, as_prompt=True).rpartition(PROBE)
        text, ranges = self.template.render_with_ranges([*history, answer], tools)
        if not probe or PROBE not in text or not prompt.endswith(header):
            return None
        header_start = text.rindex(PROBE) + len(PROBE)
        if not has_reasoning and not text.startswith(header, header_start):
            header = header.removesuffix(self._empty_reasoning)
        if not text.startswith(header, header_start):
            return None
        return _turn_from(header_start + len(header), text, ranges)

    def _as_reply(self, turn: _RenderedTurn, calls_tools: bool) -> Reply:
        text, stop = self._turn_ends.cut_at_stop(turn.text, calls_tools)
        unlabelled = []
        if self.template.has_generation_blocks:
            for start, end in _gaps_between(turn.generation_ranges, text):
                unlabelled.append((_visible_offset(text, start), _visible_offset(text, end)))
        return Reply(text.replace(_INVISIBLE, ""), stop, unlabelled)


def _turn_from(offset: int, text: str, ranges: list[tuple[int, int]]) -> _RenderedTurn:
    """Returns the text from `offset` on, with the ranges that reach into it, counted from there."""
    shifted = [(max(start - offset, 0), end - offset) for start, end in ranges if end > offset]
    return _RenderedTurn(text[offset:], shifted)


def _gaps_between(ranges: list[tuple[int, int]], text: str) -> list[tuple[int, int]]:
    """Returns the ranges of `text` that lie outside `ranges` and hold more than white space."""
    edges = [0, *(edge for start_and_end in ranges for edge in start_and_end), len(text)]
    return [(start, min(end, len(text))) for start, end in in_pairs(edges) if text[start:end].strip()]


def _visible_offset(text: str, offset: int) -> int:
    return offset - text.count(_INVISIBLE, 0, offset)


def _refusal(omitted: str | None, has_reasoning: bool) -> str:
    """Says why no spelling worked. `omitted` is the part that the last reply lacked, or `None` if none rendered."""
    if omitted == "reasoning" or (omitted is None and has_reasoning):
        return _NO_ROOM_FOR_REASONING
    if omitted:
        return f"the chat template leaves out this answer's {omitted}. Change the row, {TRY_ANOTHER_TEMPLATE}"
    return (
        "the chat template writes this answer after another prompt than it gives for generating it. "
        f"Give the row as input_ids and labels, {TRY_ANOTHER_TEMPLATE}"
    )
