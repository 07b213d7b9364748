"""This module turns text into token ids, in pieces, so that memory does not grow with a text's length.

Cutting a text must not change its tokens. So a cut is made only where a trial shows that no token lies across it. Many
tokenizers also add a space at the start of a text, so each later piece is encoded after a short *lead*, whose tokens
are then removed.
"""

import copy
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# No token reaches across a `BREAK`, and the character itself is dropped. Put inside a special token's spelling, it
# keeps that spelling plain text. No row may hold a lone surrogate, so no data is mistaken for it.
BREAK = "\udbfd"

# These sizes are in characters.
_PIECE_SIZE = 1 << 14
_CUT_SEARCH_SIZE = 1 << 18  # After this many characters without a safe cut, the text is cut anyway.
_CALL_SIZE = 1 << 17  # The tokenizer gets this much text in one call.
_LEAD_SIZE = 48
_TRIAL_SIZE = 100  # A trial tokenizes this much on each side of a cut.

# Most tokenizers start a new token at these places, whatever came before. The best come first.
_LIKELY_CUTS = (
    re.compile(r"(?<=\w) (?=\w)"),  # between words
    re.compile(r"(?<=\S\n)\w"),  # at the start of a line
    re.compile(r"(?<=[^\W_])[^\w\s']"),  # at punctuation
)
_TRIALS_PER_PATTERN = 100


class _Piece(NamedTuple):
    """A `_Piece` is a `text` to encode after its `lead`. `boundary` is its offset, if it starts at a boundary."""

    text: str
    lead: str
    boundary: int | None


class TextTokenizer:
    """`TextTokenizer` wraps a transformers tokenizer, to encode texts of any length.

    Attributes:
        eos: The tokenizer's end token, or `None`.
        stops: The tokens that end generation.
        start: The tokens that the tokenizer puts before a text, such as a start token.
        added_ids: The id of each added token, by its spelling.
        added_pattern: A pattern that matches the spelling of any added token.
        special_pattern: A pattern that matches the spelling of any special token.
    """

    def __init__(self, tokenizer: Any, stops: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.eos = tokenizer.eos_token_id
        self.stops = {*stops, self.eos} - {None}
        self.start = _start_tokens(tokenizer)

        added = tokenizer.added_tokens_decoder
        self.added_ids = {token.content: token_id for token_id, token in added.items() if token.content.strip()}
        self.added_pattern = any_of(self.added_ids)
        self.special_pattern = any_of(text for text, token_id in self.added_ids.items() if added[token_id].special)
        # A tokenizer splits a text at these tokens first, whatever stands before them.
        self._separator_pattern = any_of(
            token.content for token in added.values() if not (token.lstrip or token.normalized or token.single_word)
        )

        # The back end is copied, since its settings are changed here.
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        self._lead_ids = functools.lru_cache(1024)(lambda lead: self._tokenize([lead], parse_special=True)[0])

    def ids(self, text: str, parse_special: bool, continues: bool = False) -> np.ndarray:
        """Returns `tokenizer.encode(text, add_special_tokens=False)` as an int32 array.

        With `parse_special`, a special token's spelling becomes that token. A text that `continues` another gets no
        leading space.
        """
        return self._encode(text, parse_special, continues, boundaries=())[0]

    def ids_with_boundaries(self, text: str, boundaries: Sequence[int]) -> tuple[np.ndarray, dict[int, int]]:
        """Returns the ids of a text with special tokens, and how many ids come before each of the `boundaries`.

        The boundaries are sorted character offsets. One that a token lies across is missing from the result.
        """
        while True:
            ids, ids_before = self._encode(text, parse_special=True, continues=False, boundaries=boundaries)
            if len(ids_before) == len(boundaries):
                return ids, ids_before
            boundaries = list(ids_before)  # Cutting inside a token has spoiled the ids, so those cuts are dropped.

    def split_stream(self, blocks: Iterable[str], size: int) -> Iterator[str]:
        """Yields the text of the `blocks` again, cut about every `size` characters where that changes no token."""
        rest = ""
        for block in blocks:
            # More text may follow, so a piece is cut off only once the whole range to search for its end is there.
            *pieces, rest = self._split(rest + block, size, longest_rest=size + _CUT_SEARCH_SIZE)
            yield from pieces
        *pieces, rest = self._split(rest, size, longest_rest=size)
        yield from pieces
        if rest:
            yield rest

    def _split(self, text: str, size: int, longest_rest: int) -> list[str]:
        """Cuts pieces off the text while more than `longest_rest` remains. The last item is what remains."""
        pieces = []
        start = 0
        while len(text) - start > longest_rest:
            cut = self._safe_cut(text, earliest=start + size, latest=min(start + size + _CUT_SEARCH_SIZE, len(text)))
            pieces.append(text[start:cut])
            start = cut
        return [*pieces, text[start:]]

    def _safe_cut(self, text: str, earliest: int, latest: int) -> int:
        """Returns an offset in this range at which a cut changes no token, or `latest` if none is found."""
        for pattern in _LIKELY_CUTS:
            for match in itertools.islice(pattern.finditer(text, earliest, latest), _TRIALS_PER_PATTERN):
                cut = match.start()
                if self._same_tokens_apart(text[max(cut - _TRIAL_SIZE, 0) : cut], text[cut : cut + _TRIAL_SIZE]):
                    return cut
        return latest

    def _same_tokens_apart(self, before: str, after: str) -> bool:
        """Returns whether two texts have the same tokens apart as together.

        That is not so at every space, since some vocabularies have tokens of several words.
        """
        modes = [False, True] if self.special_pattern.search(before + after) else [False]
        for parse_special in modes:
            together = self.ids(before + after, parse_special, continues=True)
            apart = self.ids(before + BREAK + after, parse_special, continues=True)
            if not np.array_equal(together, apart):
                return False
        return True

    def _encode(
        self, text: str, parse_special: bool, continues: bool, boundaries: Sequence[int]
    ) -> tuple[np.ndarray, dict[int, int]]:
        """Returns the ids, and how many of them come before each of the `boundaries`.

        If a token lies across a boundary, that boundary is missing from the dict, and the ids are wrong.
        """
        arrays = [np.empty(0, np.int32)]
        ids_before = {}
        count = 0
        for pieces in _grouped_for_calls(self._pieces(text, continues, boundaries)):
            results = self._tokenize([piece.lead + piece.text for piece in pieces], parse_special)
            for piece, ids in zip(pieces, results, strict=True):
                lead_ids = self._lead_ids(piece.lead) if piece.lead else []
                if ids[: len(lead_ids)] == lead_ids:
                    del ids[: len(lead_ids)]
                    if piece.boundary is not None:
                        ids_before[piece.boundary] = count
                elif piece.boundary is None:  # The made-up lead has merged with the text, so the text goes alone.
                    ids = self._tokenize([piece.text], parse_special)[0]
                arrays.append(np.array(ids, np.int32))
                count += len(ids)
        return np.concatenate(arrays), ids_before

    def _pieces(self, text: str, continues: bool, boundaries: Sequence[int]) -> Iterator[_Piece]:
        """Cuts the text at the `boundaries`, at each `BREAK`, and wherever a piece would be too long."""
        for boundary, stop in zip([None, *boundaries], [*boundaries, len(text)], strict=True):
            start = 0 if boundary is None else boundary
            while start < stop or boundary is not None:  # Every boundary gets a piece, even an empty one.
                end, next_start = self._piece_end(text, start, stop)
                if end == start or (start == 0 and not continues):
                    lead = ""
                elif boundary is not None:
                    lead = self._text_before(text, start)
                else:
                    lead = "0" if text[start].isspace() else "\n"  # Such a lead is unlikely to merge with the text.
                yield _Piece(text[start:end], lead, boundary)
                boundary = None
                start = next_start

    def _piece_end(self, text: str, start: int, stop: int) -> tuple[int, int]:
        """Returns where the piece that begins at `start` ends, and where the next one begins."""
        latest = min(start + _PIECE_SIZE + _CUT_SEARCH_SIZE, stop)
        next_break = text.find(BREAK, start, latest)
        end = next_break if next_break >= 0 else latest
        if end - start > _PIECE_SIZE:
            end = self._safe_cut(text, earliest=start + _PIECE_SIZE, latest=end)
        if end == next_break:
            return end, end + len(BREAK)
        return end, end

    def _text_before(self, text: str, boundary: int) -> str:
        """Returns the lead for a piece at a boundary. It is the real text, and so shows a token that lies across."""
        if self._separator_pattern.match(text, boundary):
            return ""
        lead = text[max(boundary - _LEAD_SIZE, 0) : boundary].rpartition(BREAK)[2]
        # Nothing before the last separator can change the tokens after it.
        last_separator = max((match.start() for match in self._separator_pattern.finditer(lead)), default=0)
        return lead[last_separator:]

    def _tokenize(self, texts: list[str], parse_special: bool) -> list[list[int]]:
        if not self._backend:
            options = {"add_special_tokens": False, "split_special_tokens": not parse_special, "verbose": False}
            return [self.tokenizer.encode(text, **options) for text in texts]
        self._backend.encode_special_tokens = not parse_special
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of the texts, the longest first. With no texts, it never matches."""
    alternatives = "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True))
    return re.compile(alternatives or "(?!)")


def _start_tokens(tokenizer: Any) -> list[int]:
    bare = tokenizer.encode("a", add_special_tokens=False)
    framed = tokenizer.encode("a", add_special_tokens=True)
    for index in range(len(framed)):
        if framed[index : index + len(bare)] == bare:
            return framed[:index]
    return []


def _grouped_for_calls(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    group = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.text)
        if size >= _CALL_SIZE:
            yield group
            group = []
            size = 0
    if group:
        yield group
