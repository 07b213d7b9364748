"""This module renders a chat as passages in which every trained answer follows exactly its own prompt.

Where the template keeps history, a chat is one passage. Where it rewrites earlier turns, a new passage starts.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from deepspeed_alst.corpus.examples import Chat
from deepspeed_alst.corpus.messages import Message
from deepspeed_alst.corpus.passages import Passage, Reply
from deepspeed_alst.corpus.replies import ReplyRenderer
from deepspeed_alst.corpus.template import TRY_ANOTHER_TEMPLATE

_FEWEST_TURNS_TO_GUESS = 4  # With fewer answers left, it is faster to render every prompt whole.
_OPENING_TAIL = 200  # A shortened chat keeps this many characters of each message before the first answer.


class _GuessedTurn(NamedTuple):
    """A `_GuessedTurn` has a `reply`, and the `gap`: the text between the previous reply's end and this one's start."""

    gap: str
    reply: Reply


class ChatRenderer:
    """A `ChatRenderer` renders one chat. Here a *turn* is the number of an answer among the trained answers.

    Rendering every answer's prompt whole would take quadratic time. So in a long chat each turn is *guessed* from a
    shortened chat that has only its neighbours, and many guesses are then checked at once against one whole prompt.
    """

    def __init__(self, chat: Chat, replies: ReplyRenderer) -> None:
        self._replies = replies
        self._template = replies.template
        self._trained = chat.trained
        self._tools = chat.tools
        self._first_tool = chat.tools[:1] if chat.tools else None  # It stands for all tools in a shortened chat.
        self._messages = [
            replies.with_parsed_reasoning(message) if _is_answer(message) else message for message in chat.messages
        ]
        self._first_answer = next(index for index, message in enumerate(self._messages) if _is_answer(message))
        self._guesses: dict[int, _GuessedTurn | None] = {}
        self._check_roles_are_shown()

    def passages(self) -> Iterator[Passage]:
        passage = Passage()
        turn = 0
        while turn < len(self._trained):
            index = self._trained[turn]
            prompt = self._whole_prompt(turn)
            reply = self._replies.reply(self._messages[:index], self._messages[index], self._tools, prompt)
            if not prompt.startswith(passage.text):  # The template has rewritten an earlier turn.
                yield passage
                passage = Passage()
            passage.text = prompt + reply.text
            passage.replies.append((len(prompt), reply))
            turn += 1
            if len(self._trained) - turn >= _FEWEST_TURNS_TO_GUESS:
                turn += self._append_guessed_turns(passage, turn)
        if passage.replies:
            yield passage

    def _check_roles_are_shown(self) -> None:
        """Raises `ValueError` if the template would drop a message that comes before a trained answer."""
        last_trained = max(self._trained, default=0)
        for index, message in enumerate(self._messages[:last_trained]):
            role = message["role"]
            if role != "assistant" and not self._template.shows_role(role, is_first=index == 0):
                which = "" if index == 0 or role == "tool" else " after the first"
                raise ValueError(
                    f"the chat template leaves out {role} messages{which}. Change the row, {TRY_ANOTHER_TEMPLATE}"
                )

    def _whole_prompt(self, turn: int) -> str:
        return self._template.render(self._messages[: self._trained[turn]], self._tools, as_prompt=True)

    def _append_guessed_turns(self, passage: Passage, first_turn: int) -> int:
        """Appends turns from `first_turn` on, as far as the template keeps history, and returns how many.

        The guesses are right if together they give the last turn's whole prompt. If not, half as many are tried.
        """
        guesses = self._guess_turns(first_turn, previous=passage.replies[-1][1])
        while guesses:
            texts = [passage.text]
            placed_replies = []
            length = len(passage.text)
            for gap, reply in guesses:
                texts += [gap, reply.text]
                placed_replies.append((length + len(gap), reply))
                length += len(gap) + len(reply.text)
            guessed_prompt = "".join(texts[:-1])
            if guessed_prompt == self._whole_prompt(first_turn + len(guesses) - 1):
                passage.text = guessed_prompt + texts[-1]
                passage.replies += placed_replies
                return len(guesses)
            guesses = guesses[: len(guesses) // 2]
        return 0

    def _guess_turns(self, first_turn: int, previous: Reply) -> list[_GuessedTurn]:
        """Returns guesses for the turns from `first_turn` on, up to the first that cannot be guessed."""
        guesses = []
        for turn in range(first_turn, len(self._trained)):
            if turn not in self._guesses:
                self._guesses[turn] = self._guess_turn(turn, previous)
            guess = self._guesses[turn]
            if guess is None:
                break
            guesses.append(guess)
            previous = guess.reply
        return guesses

    def _guess_turn(self, turn: int, previous: Reply) -> _GuessedTurn | None:
        """Renders a turn in a shortened chat: the opening, and then the messages from about the previous answer on.

        Returns `None` if the template does not keep the `previous` reply in the history.
        """
        messages = self._messages
        previous_index = self._trained[turn - 1]
        index = self._trained[turn]
        start = self._shortened_chat_start(previous_index)
        try:
            if start == previous_index:
                known_text = self._opening_prompt + previous.text
            else:
                known_text = self._shortened_prompt(messages[start:previous_index]) + previous.text
            prompt = self._shortened_prompt(messages[start:index])
            if not prompt.startswith(known_text):
                return None
            history = self._opening + messages[start:index]
            reply = self._replies.reply(history, messages[index], self._first_tool, prompt)
        except ValueError:  # The whole chat will show whether this is a fault of the row.
            return None
        return _GuessedTurn(gap=prompt[len(known_text) :], reply=reply)

    def _shortened_chat_start(self, answer_index: int) -> int:
        """Returns the index of the first message after the opening, in a shortened chat that must hold this answer.

        The answer must follow a message of the same role as in the real chat. If the opening ends with another role,
        as when the answer follows a tool's result, the shortened chat starts one answer earlier.
        """
        messages = self._messages
        if messages[answer_index - 1]["role"] != messages[self._first_answer - 1]["role"]:
            for index in reversed(range(answer_index)):
                if _is_answer(messages[index]):
                    return index
        return answer_index

    def _shortened_prompt(self, messages: list[Message]) -> str:
        return self._template.render(self._opening + messages, self._first_tool, as_prompt=True)

    @functools.cached_property
    def _opening(self) -> list[Message]:
        """Returns the messages before the first answer, each cut to its last few characters."""
        opening = self._messages[: self._first_answer]
        return [{**message, "content": message.get("content", "")[-_OPENING_TAIL:]} for message in opening]

    @functools.cached_property
    def _opening_prompt(self) -> str:
        return self._shortened_prompt([])


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant"
