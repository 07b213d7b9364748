"""Needles: facts that are hidden in the evaluation text, and asked for at its end."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.packing import PackedRows
from deepspeed_alst.corpus.tokens import Tokens

_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_LENGTHS = 5  # from the longest down, by halves
_OWNERS = ("Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Hanoi", "Perth", "Cairo", "Oslo", "Lima", "Delhi")
_FACT = "The secret number of {owner} is"


@dataclass(frozen=True)
class Needle:
    """One document of `length` tokens. Its `fact` comes after the share `depth` of its text, which is from `hay`."""

    length: int
    depth: float
    hay: np.ndarray
    start: list[int]
    fact: list[int]
    question: list[int]
    answer: list[int]

    def batch(self) -> dict[str, Tensor]:
        text = self.hay[: self.length - self.own_tokens]
        place = round(self.depth * len(text))
        parts = self.start, text[:place], self.fact, text[place:], self.question, self.answer
        ids = torch.from_numpy(np.concatenate([np.asarray(part, np.int64) for part in parts]))[None]
        labels = ids.clone()
        labels[:, : -len(self.answer)] = IGNORE
        return {"input_ids": ids, "labels": labels}

    @property
    def own_tokens(self) -> int:
        return sum(map(len, (self.start, self.fact, self.question, self.answer)))


def make_needles(sources: Iterable[PackedRows], tokens: Tokens, max_length: int) -> list[Needle]:
    """They are the same in every run, so that runs can be compared."""
    hay, generator, needles = _hay(sources, tokens, max_length), random.Random(0), list[Needle]()
    for halvings in range(_LENGTHS):
        row = [_needle(max_length >> halvings, depth, hay, tokens, generator) for depth in _DEPTHS]
        shortest = 2 * max(needle.own_tokens for needle in row)
        if row[0].length >= shortest:
            needles = row + needles
        elif not needles:
            raise ValueError(f"--eval-needles needs a --max-length of {shortest} or more.")
    return needles


def _needle(length: int, depth: float, hay: np.ndarray, tokens: Tokens, generator: random.Random) -> Needle:
    def ids(text: str) -> list[int]:
        return tokens.ids(text, parse_special=False, continues=True).tolist()

    owner, number = generator.choice(_OWNERS), generator.randrange(10_000, 100_000)
    fact = _FACT.format(owner=owner)
    question = f"\nWhat is the secret number of {owner}? {fact}"
    # A token may span the end of the question, and then belongs to the answer.
    asked, whole = ids(question), ids(f"{question} {number}")
    shared = next((at for at, token in enumerate(asked) if token != whole[at]), len(asked))
    return Needle(length, depth, hay, tokens.start, ids(f"\n{fact} {number}.\n"), whole[:shared], whole[shared:])


def _hay(sources: Iterable[PackedRows], tokens: Tokens, length: int) -> np.ndarray:
    """Returns the evaluation text as one stream without special tokens, repeated if it is too short."""
    special, parts, count = list(tokens.tokenizer.added_tokens_decoder), [], 0
    for corpus in sources:
        for text in corpus.token_stream(length):
            parts.append(text[~np.isin(text, special)])
            count += len(parts[-1])
            if count >= length:
                return np.concatenate(parts)
    if not count:
        raise ValueError("--eval-needles hides facts in the text of --eval-data, which has none.")
    return np.resize(np.concatenate(parts), length)
