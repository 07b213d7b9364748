"""Computes the loss on held-out data, by source and by position, and runs the needle test.

The head returns only two numbers for each token, so no rank ever holds the whole logits.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import IGNORE, find_documents
from deepspeed_alst.corpus.packing import PackedRows
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.queries import QUERY, TokenQuery
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.parallel.groups import local_device
from deepspeed_alst.train.needles import Needle

_POSITION_RANGES = 40  # Range k holds the positions from 2**k up to 2**(k + 1).


@dataclass(frozen=True)
class _RowScores:
    """A `_RowScores` holds the model's results on a batch of one row.

    Each tensor has the shape `[tokens]`, and its entry t is about the token after position t. `router_loss` is the
    balance loss of an MoE model, times its coefficient.
    """

    batch: dict[str, Any]
    targets: Tensor
    losses: Tensor
    is_top1: Tensor
    router_loss: float


@dataclass(frozen=True)
class Evaluation:
    """An `Evaluation` scores a model on the rows of each named source of evaluation data, and on the `needles`."""

    sources: Mapping[str, PackedRows]
    needles: Sequence[Needle] = ()

    @torch.no_grad()
    def __call__(self, engine: Any) -> dict[str, Any]:
        """Returns the evaluation's metrics. All ranks must call it, and all get the same result."""
        engine.eval()
        metrics = self._loss_metrics(engine)
        if self.needles:
            metrics |= self._needle_metrics(engine)
        engine.train()
        return metrics

    def _loss_metrics(self, engine: Any) -> dict[str, Any]:
        corpora = list(self.sources.values())
        rows = [(source, row) for source, corpus in enumerate(corpora) for row in range(len(corpus))]

        def batch_at(index: int) -> dict[str, Any]:
            source, row = rows[index]
            return corpora[source].batch([row])

        # In both tables, column 0 is a sum of losses and column 1 is the count that it is divided by.
        by_source = torch.zeros(len(corpora), 2, dtype=torch.float64)
        by_position = torch.zeros(_POSITION_RANGES, 2, dtype=torch.float64)
        for index, scores in _score_rows(engine, len(rows), batch_at):
            source, _ = rows[index]
            documents = find_documents(scores.batch)
            weights, count = documents.weights(scores.targets[None], engine.mpu.settings.loss_reduction)
            loss_sum = float((scores.losses * weights[0]).sum()) + scores.router_loss * count
            by_source[source] += torch.tensor([loss_sum, count], dtype=torch.float64)
            _add_by_position(by_position, documents.positions[0], scores)

        loss_sums, counts = _sum_over_world(by_source, engine).T
        return {
            "eval_loss": float(loss_sums.sum() / counts.sum()),
            "eval_loss_by_source": dict(zip(self.sources, (loss_sums / counts).tolist(), strict=True)),
            "eval_loss_by_position": _position_ranges(_sum_over_world(by_position, engine)),
        }

    def _needle_metrics(self, engine: Any) -> dict[str, Any]:
        """A needle is found if every token of its answer is the model's first choice."""
        found_and_loss = torch.zeros(len(self.needles), 2, dtype=torch.float64)
        for index, scores in _score_rows(engine, len(self.needles), lambda index: self.needles[index].batch()):
            is_answer = scores.targets != IGNORE
            found_and_loss[index, 0] = scores.is_top1[is_answer].all()
            found_and_loss[index, 1] = scores.losses[is_answer].mean()
        results = _sum_over_world(found_and_loss, engine).tolist()
        cells = [
            {"length": needle.length, "depth": needle.depth, "found": bool(is_found), "loss": loss}
            for needle, (is_found, loss) in zip(self.needles, results, strict=True)
        ]
        return {"eval_needle_accuracy": sum(cell["found"] for cell in cells) / len(cells), "eval_needles": cells}


def _score_rows(engine: Any, count: int, batch_at: Callable[[int], dict[str, Any]]) -> Iterator[tuple[int, _RowScores]]:
    """Deals `count` rows out to the replicas, and yields each row's index and scores on exactly one rank.

    ZeRO-3 needs all ranks to run equally many passes. So a replica that has no row left repeats an earlier one, and
    yields nothing for it.
    """
    mpu = engine.mpu
    group_size = 1 if mpu.settings.disable_in_eval else mpu.settings.size
    replicas = mpu.world.size // group_size
    replica, rank_in_group = divmod(mpu.world.rank, group_size)
    query = TokenQuery(Logprobs(statistics=("is_top1",)))
    router_coefficient = getattr(language_model(engine.module).config.get_text_config(), "router_aux_loss_coef", 0)
    for turn in range(math.ceil(count / replicas)):
        index = turn * replicas + replica
        batch = batch_at(index % count)
        output = engine(**batch, **{QUERY: query})
        if index < count and rank_in_group == 0:
            logprobs, is_top1 = output.logits[0].cpu().double().T  # The query's results are `[1, tokens, 2]`.
            scores = _RowScores(
                batch=batch,
                targets=find_documents(batch).targets(batch)[0],
                losses=-logprobs,
                is_top1=is_top1.bool(),
                router_loss=float(output.get("aux_loss", 0)) * router_coefficient,
            )
            yield index, scores


def _add_by_position(table: Tensor, positions: Tensor, scores: _RowScores) -> None:
    """Adds each labelled token's loss, and a count of 1, to the row of the `[ranges, 2]` table for its position."""
    is_labelled = scores.targets != IGNORE
    target_positions = positions[is_labelled] + 1
    ranges = torch.frexp(target_positions.double()).exponent.long() - 1  # This is floor(log2), without rounding error.
    losses = scores.losses[is_labelled]
    table.index_add_(0, ranges, torch.stack([losses, torch.ones_like(losses)], dim=1))


def _position_ranges(table: Tensor) -> list[dict[str, Any]]:
    """Returns the mean loss of each range of positions that has a labelled token."""
    return [
        {"start": 2**power, "stop": 2 ** (power + 1), "tokens": round(tokens), "loss": loss_sum / tokens}
        for power, (loss_sum, tokens) in enumerate(table.tolist())
        if tokens
    ]


def _sum_over_world(values: Tensor, engine: Any) -> Tensor:
    return sum_across(values.to(local_device()), engine.mpu.world).cpu()
