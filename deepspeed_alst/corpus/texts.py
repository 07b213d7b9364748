"""This module tokenizes and labels the examples that have no chat template: a text, or a prompt and its completion."""

import numpy as np

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.examples import Completion, Text
from deepspeed_alst.corpus.tokens import TextTokenizer

_SEARCHED_TAIL = 200  # A stop token's spelling is looked for among this many of a text's last characters.


def text_document(
    example: Text | Completion, tokens: TextTokenizer, parse_special: bool, notes: list[str]
) -> np.ndarray:
    """Returns `[tokens, 2]` ids and labels, between the tokenizer's start and end tokens. A prompt gets no labels.

    With `parse_special`, a special token's spelling becomes that token. Warnings for the user are added to `notes`.
    """
    if isinstance(example, Completion):
        prompt, body = example.prompt, Text(example.completion)
    else:
        prompt, body = "", example
    if not prompt and not body.text:
        return np.empty((0, 2), np.int32)
    if not parse_special and (tokens.special_pattern.search(body.text) or tokens.special_pattern.search(prompt)):
        notes.append("Texts that spell a special token, which stays text (--parse-special-tokens makes it that token)")

    # The prompt is tokenized alone, as it would be at inference.
    sections = [tokens.ids(prompt, parse_special)] if prompt else []
    sections.append(tokens.ids(body.text, parse_special, continues=bool(prompt) or not body.is_first))
    has_start = sections[0][: len(tokens.start)].tolist() == tokens.start
    if body.is_first and not has_start:
        sections.insert(0, np.array(tokens.start, np.int32))
    prompt_length = sum(map(len, sections[:-1])) if prompt else 0

    has_end = parse_special and _ends_with_stop_token(body.text, tokens)
    if body.is_last and tokens.eos is not None and not has_end:
        sections.append(np.array([tokens.eos], np.int32))
    ids = np.concatenate(sections)
    document = np.empty((len(ids), 2), np.int32)
    document[:, 0] = ids
    document[:, 1] = ids
    document[:prompt_length, 1] = IGNORE
    return document


def _ends_with_stop_token(text: str, tokens: TextTokenizer) -> bool:
    tail = text[-_SEARCHED_TAIL:].rstrip()
    matches = list(tokens.added_pattern.finditer(tail))
    if not matches or matches[-1].end() != len(tail):
        return False
    return tokens.added_ids[matches[-1][0]] in tokens.stops
