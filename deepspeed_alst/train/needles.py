"""Makes the needle-in-a-haystack test, in which a fact is hidden in the evaluation text and asked for at its end."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.packing import PackedRows
from deepspeed_alst.corpus.tokens import TextTokenizer

_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_LENGTH_COUNT = 5  # The lengths go down from `--max-length` by halves.
_CITIES = ("Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Hanoi", "Perth", "Cairo", "Oslo", "Lima", "Delhi")


@dataclass(frozen=True)
class Needle:
    """A `Needle` is one test document of `length` tokens, in which only the answer is labelled.

    The document is `start`, filler from `haystack`, `question` and `answer`, all of them token ids. The `fact` is put
    into the filler at `depth`, where 0 is the filler's start and 1 its end.
    """

    length: int
    depth: float
    haystack: np.ndarray
    start: list[int]
    fact: list[int]
    question: list[int]
    answer: list[int]

    @property
    def own_tokens(self) -> int:
        """Returns the number of the document's tokens that are not filler."""
        return len(self.start) + len(self.fact) + len(self.question) + len(self.answer)

    def batch(self) -> dict[str, Tensor]:
        """Returns `input_ids` and `labels` of shape `[1, length]`."""
        filler = self.haystack[: self.length - self.own_tokens]
        cut = round(self.depth * len(filler))
        parts = self.start, filler[:cut], self.fact, filler[cut:], self.question, self.answer
        ids = torch.from_numpy(np.concatenate([np.asarray(part, np.int64) for part in parts]))[None]
        labels = ids.clone()
        labels[:, : -len(self.answer)] = IGNORE
        return {"input_ids": ids, "labels": labels}


def make_needles(sources: Iterable[PackedRows], tokens: TextTokenizer, max_length: int) -> list[Needle]:
    """Returns a needle for each length and depth, shortest first. They are the same in every run, so runs compare.

    A length is left out if less than half of its documents would be filler.
    """
    haystack = _make_haystack(sources, tokens, max_length)
    generator = random.Random(0)
    needles: list[Needle] = []
    for halvings in range(_LENGTH_COUNT):
        length = max_length // 2**halvings
        of_this_length = [_make_needle(length, depth, haystack, tokens, generator) for depth in _DEPTHS]
        min_length = 2 * max(needle.own_tokens for needle in of_this_length)
        if length >= min_length:
            needles = of_this_length + needles
        elif not needles:
            raise ValueError(f"--eval-needles needs a --max-length of {min_length} or more.")
    return needles


def _make_needle(
    length: int, depth: float, haystack: np.ndarray, tokens: TextTokenizer, generator: random.Random
) -> Needle:
    def encode(text: str) -> list[int]:
        return tokens.ids(text, parse_special=False, continues=True).tolist()

    city = generator.choice(_CITIES)
    number = generator.randrange(10_000, 100_000)
    statement = f"The secret number of {city} is"
    question = f"\nWhat is the secret number of {city}? {statement}"
    answered = encode(f"{question} {number}")
    # A token may span the end of the question, and then belongs to the answer.
    answer_start = _common_prefix_length(encode(question), answered)
    return Needle(
        length=length,
        depth=depth,
        haystack=haystack,
        start=tokens.start,
        fact=encode(f"\n{statement} {number}.\n"),
        question=answered[:answer_start],
        answer=answered[answer_start:],
    )


def _common_prefix_length(shorter: list[int], longer: list[int]) -> int:
    for index, token in enumerate(shorter):
        if token != longer[index]:
            return index
    return len(shorter)


def _make_haystack(sources: Iterable[PackedRows], tokens: TextTokenizer, length: int) -> np.ndarray:
    """Returns at least `length` tokens of the evaluation text without special tokens, repeated if it is too short."""
    special_ids = list(tokens.tokenizer.added_tokens_decoder)
    parts = []
    count = 0
    for corpus in sources:
        for ids in corpus.token_stream(length):
            plain_ids = ids[~np.isin(ids, special_ids)]
            parts.append(plain_ids)
            count += len(plain_ids)
            if count >= length:
                return np.concatenate(parts)
    if count == 0:
        raise ValueError("--eval-needles hides facts in the text of --eval-data, which has none.")
    return np.resize(np.concatenate(parts), length)
