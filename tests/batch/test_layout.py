"""Which rank has each token."""

import itertools

import pytest
import torch

from deepspeed_alst.batch.documents import find_documents
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.parallel.groups import Group, Topology


@pytest.mark.parametrize(("ring", "ulysses", "length"), list(itertools.product([1, 2, 3], [1, 2, 3], [3, 23])))
def test_the_owner_of_a_slot_is_the_rank_whose_shard_has_it(ring, ulysses, length):
    mask = torch.arange(length) < torch.tensor([[length - 2], [length]])
    documents = find_documents({"input_ids": mask.long(), "attention_mask": mask.long()})
    for rank in range(ring * ulysses):
        places = (ring * ulysses, rank), (ulysses, rank % ulysses), (ring, rank // ulysses)
        layout = Layout(documents, Topology(*(Group(None, tuple(range(size)), at) for size, at in places)))
        slots = layout.real_slots()[layout.owned()[layout.owned() < layout.count]]
        assert layout.owners(slots).tolist() == [rank] * len(slots)
