"""This module labels the tokens of a rendered chat."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.tokens import TextTokenizer


@dataclass(frozen=True)
class Reply:
    """A `Reply` is what a model generates for one answer: `text`, and then the token `stop`.

    `unlabelled` has the character ranges of the text that the template leaves outside its `{% generation %}` blocks.
    """

    text: str
    stop: int
    unlabelled: Sequence[tuple[int, int]] = ()

    @property
    def edges(self) -> list[int]:
        """Returns the start and the end of each labelled range of the text, as one flat list."""
        return [0, *itertools.chain.from_iterable(self.unlabelled), len(self.text)]

    @property
    def labelled_text(self) -> str:
        return "".join(self.text[start:end] for start, end in in_pairs(self.edges))


@dataclass
class Passage:
    """A `Passage` is a rendered chat in which each trained reply follows exactly its own prompt.

    The `text` ends with the last reply's text. `replies` has each reply after the character offset where it starts.
    """

    text: str = ""
    replies: list[tuple[int, Reply]] = field(default_factory=list)


class _TokenizedReply(NamedTuple):
    """A `_TokenizedReply` has a reply's `edges` as indices of tokens in its document, and its `stop` token."""

    edges: list[int]
    stop: int


def label_passage(passage: Passage, tokens: TextTokenizer) -> list[np.ndarray]:
    """Returns the documents of a passage, each as `[tokens, 2]` ids and labels.

    A reply is labelled in place if the tokens before it are those that its prompt has alone. Where a token lies across
    an edge of a reply, that reply gets a document of its own.
    """
    reply_edges = [[start + edge for edge in reply.edges] for start, reply in passage.replies]
    boundaries = sorted({edge for edges in reply_edges for edge in edges})
    ids, ids_before = tokens.ids_with_boundaries(passage.text, boundaries)

    in_place = []
    separate_documents = []
    for edges, (_, reply) in zip(reply_edges, passage.replies, strict=True):
        if all(edge in ids_before for edge in edges):
            in_place.append(_TokenizedReply([ids_before[edge] for edge in edges], reply.stop))
        else:
            separate_documents.append(_separate_document(passage.text, edges, reply.stop, tokens))
    if not in_place:
        return separate_documents
    return [_labelled_document(ids, in_place), *separate_documents]


def in_pairs(edges: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the ranges that a flat list of starts and ends describes."""
    return list(zip(edges[::2], edges[1::2], strict=True))


def _separate_document(text: str, edges: list[int], stop: int, tokens: TextTokenizer) -> np.ndarray:
    """Returns the document of one reply, whose prompt and text are tokenized apart, as they would be at inference."""
    sections = [
        tokens.ids(text[start:end], parse_special=True, continues=start > 0)
        for start, end in itertools.pairwise([0, *edges])
    ]
    token_edges = list(itertools.accumulate(map(len, sections)))
    return _labelled_document(np.concatenate(sections), [_TokenizedReply(token_edges, stop)])


def _labelled_document(ids: np.ndarray, replies: list[_TokenizedReply]) -> np.ndarray:
    """Returns `[tokens, 2]` ids and labels, up to and with the stop token of the last reply."""
    length = replies[-1].edges[-1]
    document = np.full((length + 1, 2), IGNORE, np.int32)
    document[:length, 0] = ids[:length]
    document[length, 0] = replies[-1].stop
    for reply in replies:
        for start, end in in_pairs(reply.edges):
            document[start:end, 1] = ids[start:end]
        # The stop token is the label after a reply, whatever token the history shows there.
        document[reply.edges[-1], 1] = reply.stop
    return document
