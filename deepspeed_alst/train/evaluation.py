"""The loss on held-out data, by source and by position, and the needle test. No rank holds whole logits."""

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

_RANGES = 40  # of positions: from 1 to 2, from 2 to 4, and so on


@dataclass(frozen=True)
class _Scores:
    """One row's results. Entry t of each tensor is about the token after position t."""

    batch: dict[str, Any]
    targets: Tensor
    losses: Tensor
    is_first_choice: Tensor
    router_loss: float


@dataclass(frozen=True)
class Evaluation:
    """`sources` has the rows of each source of evaluation data, by name."""

    sources: Mapping[str, PackedRows]
    needles: Sequence[Needle] = ()

    @torch.no_grad()
    def __call__(self, engine: Any) -> dict[str, Any]:
        """All ranks call this, and get the same metrics."""
        engine.eval()
        metrics = self._losses(engine)
        if self.needles:
            metrics |= self._needle_grid(engine)
        engine.train()
        return metrics

    def _losses(self, engine: Any) -> dict[str, Any]:
        rows = [
            (source, corpus, row) for source, corpus in enumerate(self.sources.values()) for row in range(len(corpus))
        ]
        by_source = torch.zeros(len(self.sources), 2, dtype=torch.float64)  # sums of losses, and their divisors
        by_position = torch.zeros(_RANGES, 2, dtype=torch.float64)
        for index, scores in _scored(engine, len(rows), lambda index: rows[index][1].batch([rows[index][2]])):
            documents, targets = find_documents(scores.batch), scores.targets[None]
            weights, count = documents.weights(targets, engine.mpu.settings.loss_reduction)
            total = float((scores.losses * weights[0]).sum()) + scores.router_loss * count
            by_source[rows[index][0]] += torch.tensor([total, count], dtype=torch.float64)

            is_labelled = scores.targets != IGNORE
            positions, losses = documents.positions[0][is_labelled] + 1, scores.losses[is_labelled]
            ranges = torch.frexp(positions.double()).exponent.long() - 1
            by_position.index_add_(0, ranges, torch.stack([losses, torch.ones_like(losses)], 1))
        by_source, by_position = _summed(by_source, engine), _summed(by_position, engine)
        return {
            "eval_loss": float(by_source[:, 0].sum() / by_source[:, 1].sum()),
            "eval_loss_by_source": dict(zip(self.sources, (by_source[:, 0] / by_source[:, 1]).tolist(), strict=True)),
            "eval_loss_by_position": [
                {"start": 2**power, "stop": 2 ** (power + 1), "tokens": round(tokens), "loss": total / tokens}
                for power, (total, tokens) in enumerate(by_position.tolist())
                if tokens
            ],
        }

    def _needle_grid(self, engine: Any) -> dict[str, Any]:
        results = torch.zeros(len(self.needles), 2, dtype=torch.float64)
        for index, scores in _scored(engine, len(self.needles), lambda index: self.needles[index].batch()):
            answer = scores.targets != IGNORE
            results[index, 0], results[index, 1] = scores.is_first_choice[answer].all(), scores.losses[answer].mean()
        cells = [
            {"length": needle.length, "depth": needle.depth, "found": bool(found), "loss": loss}
            for needle, (found, loss) in zip(self.needles, _summed(results, engine).tolist(), strict=True)
        ]
        return {"eval_needle_accuracy": sum(cell["found"] for cell in cells) / len(cells), "eval_needles": cells}


def _scored(engine: Any, count: int, batch_at: Callable[[int], dict[str, Any]]) -> Iterator[tuple[int, _Scores]]:
    """Deals the rows out to the replicas, and yields each on one rank. All ranks pass as often, as ZeRO-3 needs."""
    mpu, query = engine.mpu, TokenQuery(Logprobs(statistics=("is_top1",)))
    size = 1 if mpu.settings.disable_in_eval else mpu.settings.size
    readers, (reader, place) = mpu.world.size // size, divmod(mpu.world.rank, size)
    text_config = language_model(engine.module).config.get_text_config()
    for turn in range(math.ceil(count / readers)):
        index = turn * readers + reader
        batch = batch_at(index % count)
        output = engine(**batch, **{QUERY: query})
        if index < count and not place:
            logprobs, is_first_choice = output.logits[0].cpu().double().T
            targets = find_documents(batch).targets(batch)[0]
            router_loss = float(output.get("aux_loss", 0)) * getattr(text_config, "router_aux_loss_coef", 0)
            yield index, _Scores(batch, targets, -logprobs, is_first_choice.bool(), router_loss)


def _summed(values: Tensor, engine: Any) -> Tensor:
    return sum_across(values.to(local_device()), engine.mpu.world).cpu()
