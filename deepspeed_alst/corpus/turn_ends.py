"""This module finds where a model would stop generating a turn that its chat template has rendered."""

from deepspeed_alst.corpus.messages import Message
from deepspeed_alst.corpus.template import (
    PROBE,
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_RESULT,
    TRY_ANOTHER_TEMPLATE,
    ChatTemplate,
)
from deepspeed_alst.corpus.tokens import TextTokenizer

_SEARCHED_TAIL = 200  # The tokens that close a turn are looked for among this many of its last characters.


class TurnEnds:
    """`TurnEnds` learns from probe chats how a template ends an assistant's turn, and cuts turns at their stop token.

    Most templates close a turn with added tokens, such as `<|im_end|>`. Some, such as GLM's, close it with nothing, and
    the model stops by generating the next role's token.
    """

    def __init__(self, template: ChatTemplate, tokens: TextTokenizer) -> None:
        self._template = template
        self._tokens = tokens
        after_answer = template.probe([PROBE_QUESTION, PROBE_ANSWER]).partition(PROBE)[2]
        turn_closing = self._turn_closing(after_answer)
        # This ends a whole chat, and is no part of its last turn.
        self._chat_closing = after_answer[len(turn_closing) :]
        self._tokens_between_calls = self._find_tokens_between_calls()

        self._next_role_ends_turns = not turn_closing.strip()
        self._role_after_answer: int | None = None
        self._role_after_call: int | None = None
        if self._next_role_ends_turns:
            self._role_after_answer = self._leading_token(self._after_probe(PROBE_ANSWER, PROBE_QUESTION))
            # In a tool call the probe is an argument, so the rest of the call comes before the next role's token.
            rest_of_call = template.probe([PROBE_QUESTION, PROBE_CALL]).rpartition(PROBE)[2]
            after_call = self._after_probe(PROBE_CALL, PROBE_RESULT).removeprefix(rest_of_call)
            self._role_after_call = self._leading_token(after_call)

    def cut_at_stop(self, turn: str, calls_tools: bool) -> tuple[str, int]:
        """Returns the text that a model would generate for a chat's last `turn`, and the token that then stops it."""
        turn = turn.removesuffix(self._chat_closing)
        if self._next_role_ends_turns:
            stop = self._role_after_call if calls_tools else self._role_after_answer
            if stop is None:
                turn = turn.rstrip()
        else:
            turn, stop = self._cut_closing_tokens(turn)
        if stop is None:
            stop = self._tokens.eos
        if stop is None:
            raise ValueError(
                f"neither the chat template nor the tokenizer has an end token. Add one, {TRY_ANOTHER_TEMPLATE}"
            )
        if calls_tools and stop in self._tokens_between_calls:
            raise ValueError(
                f"the chat template never ends a turn with this tool call. Repair it, {TRY_ANOTHER_TEMPLATE}"
            )
        return turn, stop

    def _cut_closing_tokens(self, turn: str) -> tuple[str, int | None]:
        """Returns the turn's text before its stop token, and that token, or `None` if no added token closes the turn.

        Of the added tokens that close the turn, the stop token is the first that ends generation, or else the last.
        """
        tokens = self._tokens
        text_end = len(turn.rstrip())
        closing_start = text_end
        stop = None
        for match in reversed(list(tokens.added_pattern.finditer(turn, max(text_end - _SEARCHED_TAIL, 0)))):
            if turn[match.end() : closing_start].strip():
                break  # Text follows this token, so it does not close the turn.
            closing_start = match.start()
            token = tokens.added_ids[match[0]]
            if stop is None or token in tokens.stops:
                stop = token
                text_end = match.start()
        return turn[:text_end], stop

    def _turn_closing(self, after_answer: str) -> str:
        """Returns the part of the text after a chat's last answer that belongs to the answer's turn.

        The rest is a prompt for one more answer, or an end-of-text token.
        """
        closing = after_answer.removesuffix(self._unasked_generation_prompt())
        added = list(self._tokens.added_pattern.finditer(closing))
        if len(added) > 1 and not self._after_probe(PROBE_ANSWER, PROBE_QUESTION).startswith(closing.rstrip()):
            return closing[: added[-1].start()]  # The last token is gone once the chat goes on, so it ends the text.
        return closing

    def _unasked_generation_prompt(self) -> str:
        """Returns the generation prompt if the template adds it to every chat, and else an empty string."""
        prompt = self._template.probe([PROBE_QUESTION], as_prompt=True)
        if self._template.probe([PROBE_QUESTION]) != prompt:
            return ""
        after_question = prompt.rpartition(PROBE_QUESTION["content"])[2]
        end_of_question = self._tokens.added_pattern.search(after_question)
        return after_question[end_of_question.end() :] if end_of_question else ""

    def _find_tokens_between_calls(self) -> set[int]:
        """Returns the added tokens that stand between two tool calls of one turn, and so cannot end a turn."""
        two_calls = {**PROBE_CALL, "tool_calls": PROBE_CALL["tool_calls"] * 2}
        between = "".join(self._template.probe([PROBE_QUESTION, two_calls]).split(PROBE)[1:-1])
        spellings = self._tokens.added_pattern.findall(between)
        return {self._tokens.added_ids[spelling] for spelling in spellings} - self._tokens.stops

    def _after_probe(self, answer: Message, next_message: Message) -> str:
        """Returns what the template writes after the `PROBE` in `answer`, when `next_message` follows."""
        return self._template.probe([PROBE_QUESTION, answer, next_message], as_prompt=True).rpartition(PROBE)[2]

    def _leading_token(self, text: str) -> int | None:
        match = self._tokens.added_pattern.match(text.lstrip())
        return self._tokens.added_ids[match[0]] if match else None
