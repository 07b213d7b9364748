"""Seeded random trees of documents, and the batches that hold them."""

import random

import torch

from deepspeed_alst.verifier.samples import collate_packed, collate_padded
from deepspeed_alst.verifier.shrink import VOCABULARY


def random_documents(seed, count=5, longest=60):
    """Returns documents that go on from random points of earlier ones, each with labels on a random half of its tokens.

    Some are plain, some are copies, and some end inside another.
    """
    rng = random.Random(seed)

    def text(length):
        return [rng.randrange(3, VOCABULARY) for _ in range(length)]

    paths = [text(rng.randint(36, 44))]
    if count > 1:
        paths.append(paths[0][:20] + text(3))
    while len(paths) < count:
        earlier = rng.choice(paths)
        kept = rng.choice([0, 17, 17, 18, 34, 35, len(earlier)])
        paths.append((earlier[:kept] + text(rng.choice([0, 1, 2, 5, 20])) or text(3))[:longest])
    rng.shuffle(paths)
    documents = []
    for path in paths:
        labels = [token if rng.random() < 0.5 else -100 for token in path]
        documents.append({"input_ids": torch.tensor([path]), "labels": torch.tensor([labels])})
    return documents


def tree_batch(seed, form="packed", **sizes):
    """Returns random documents as one packed row, or as rows that are padded on the "left" or the "right"."""
    documents = random_documents(seed, **sizes)
    return collate_packed(documents) if form == "packed" else collate_padded(documents, form)


def answers_to_one_prompt(prompt, answers, length, seed=0):
    """Returns rows of one prompt with answers of `length` tokens, which differ from their first token on."""
    ids = torch.randint(3, VOCABULARY, (answers, prompt + length), generator=torch.Generator().manual_seed(seed))
    ids[:, :prompt] = ids[0, :prompt]
    ids[:, prompt] = 3 + torch.arange(answers)
    return {"input_ids": ids, "labels": ids.index_fill(1, torch.arange(prompt), -100)}
