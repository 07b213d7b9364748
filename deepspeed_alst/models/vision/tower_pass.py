"""Runs the tower's part of a pass: each rank encodes its share of the items, and sends the features to their tokens."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from deepspeed_alst.activations.plan import TowerPlan
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.intercept.positions import without_own_checkpointing
from deepspeed_alst.models.vision.features import FeatureFormat, stack_features
from deepspeed_alst.models.vision.media import Media
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.parallel.collectives import exchange_rows, gather_objects
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.tiling.gradients import GradientSums, in_order
from deepspeed_alst.tiling.rerun import ModuleState, RngState
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import copy_hooks, with_hooks
from deepspeed_alst.upstream.transformers import is_input_gradient_hook
from deepspeed_alst.zero.hooks import call_gathered, gradients_held, parameters_of

_MAX_PATCHES_ON_CPU = 1024  # A larger chunk would not fit in the processor's cache.


@dataclass(frozen=True)
class _FeatureExchange:
    """A `_FeatureExchange` is the all-to-all that routes one modality's features to the ranks with their tokens."""

    group: Group
    send_order: Tensor  # This permutation sorts the rank's features by the rank that they go to.
    send_counts: list[int]
    receive_counts: list[int]
    receive_order: Tensor | None  # Trees change the order of tokens. This permutation sorts what arrives by its rows.

    @classmethod
    def between(cls, layout: Layout, slots: Tensor, counts: Sequence[int], device: torch.device) -> "_FeatureExchange":
        """Rank `r` has encoded the next `counts[r]` of the features that belong in `slots`."""
        group = layout.topology.sequence
        destinations_by_rank = layout.owners(slots).split(list(counts))
        own_destinations = destinations_by_rank[group.rank]
        rows, _ = layout.find(slots)
        return cls(
            receive_order=rows.argsort().to(device) if layout.copies else None,
            group=group,
            send_order=own_destinations.argsort(stable=True).to(device),
            send_counts=own_destinations.bincount(minlength=group.size).tolist(),
            receive_counts=[int((destinations == group.rank).sum()) for destinations in destinations_by_rank],
        )

    def send(self, sorted_features: Tensor) -> Tensor:
        """Takes this rank's features in `send_order`, and returns the features of its shard's tokens."""
        received = exchange_rows(sorted_features, self.send_counts, self.receive_counts, self.group)
        return received if self.receive_order is None else received[self.receive_order]

    def send_back(self, grad: Tensor) -> Tensor:
        """Takes the gradient of what `send` returned, and returns that of this rank's features, unsorted."""
        if self.receive_order is not None:
            grad = grad[self.receive_order.argsort()]
        sorted_grad = exchange_rows(grad.contiguous(), self.receive_counts, self.send_counts, self.group)
        return sorted_grad[self.send_order.argsort()]


@dataclass(frozen=True)
class _EncodedModality:
    """An `_EncodedModality` holds what backward needs to know of one modality's forward."""

    feature_format: FeatureFormat
    exchange: _FeatureExchange
    chunks: list[range]  # These are the items of each of this rank's calls of the encoder.
    chunk_tokens: list[int]
    kept_features: list[Tensor]  # These hold each chunk's graph. The list is empty if backward recomputes the chunks.


class _EncodingReport(NamedTuple):
    """An `_EncodingReport` tells the other ranks how this rank's encoding went."""

    tokens: int
    feature_format: FeatureFormat | None  # A rank without items does not know it.
    failure: str | None


class TowerPass:
    """A `TowerPass` runs the vision tower's forward and backward for one batch.

    On every rank ZeRO sees one call, and one gradient for each weight, whatever images its replica has. An error is
    added to `errors`, and the pass goes on without features, so that all ranks can raise the error together.
    """

    def __init__(
        self, tower: Tower, media: Mapping[str, Media], layout: Layout, plan: TowerPlan, errors: list[Exception]
    ) -> None:
        self._tower = tower
        self._media = media
        self._layout = layout
        self._plan = plan
        self._errors = errors
        self._weights = [weight for weight in parameters_of(tower.modules) if weight.requires_grad]
        self._keeps_graph = plan.keeps_graph and torch.is_grad_enabled() and bool(self._weights)
        self._encoded: dict[str, _EncodedModality] = {}

    def run(self, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
        """Returns all features of this rank's shard, `[tokens, depths, width]`. This is a collective.

        The second result has the same features by modality, in the form in which the model's encoder returns them.
        """
        self._device = device
        self._rng = RngState(device)
        self._module_state = ModuleState(self._tower.modules)
        features = call_gathered(
            self._tower.modules, lambda _: _Encode.apply(self, *in_order(self._weights)), torch.empty(0, device=device)
        )
        outputs = {
            modality: self._encoded[modality].feature_format.as_output(rows)
            for modality, rows in self._split_by_modality(features).items()
        }
        return features, outputs

    def forward(self) -> Tensor:
        """Returns the features of this rank's shard, one modality after another. Only autograd calls this."""
        received = []
        for modality in self._media:
            features = self._encode_and_send(modality)
            if features is not None:
                received.append(features)
        if not received:
            return torch.empty(0, device=self._device)
        return received[0] if len(received) == 1 else torch.cat(received)

    def backward(self, grad: Tensor) -> list[Tensor]:
        """Takes the gradient of the result of `forward`, and returns those of the tower's trained weights."""
        sums = GradientSums([], [], self._weights, False)
        with torch.enable_grad(), self._module_state.restored(), gradients_held(self._weights):
            for modality, shard_grad in self._split_by_modality(grad).items():
                encoded = self._encoded[modality]
                chunk_grads = encoded.exchange.send_back(shard_grad).split(encoded.chunk_tokens)
                # A rank without items has no chunks, but `split` still returns one empty tensor.
                for items, chunk_grad in zip(encoded.chunks, chunk_grads, strict=False):
                    if encoded.kept_features:
                        features = encoded.kept_features.pop(0)
                    else:
                        features = self._encode(modality, items)[0]
                    sums.add(slice(0), [], [features], [chunk_grad], fresh=True)
                    del features  # Its memory is free before the next chunk is recomputed.
        _, weight_grads, undeclared = sums.take()
        if any(isinstance(tensor, torch.nn.Parameter) for tensor in undeclared):
            raise ValueError("The tower uses weights of the decoder, which only the ranks with images would train.")
        return weight_grads[: len(self._weights)]

    def _split_by_modality(self, rows: Tensor) -> dict[str, Tensor]:
        """Splits the result of `forward`, or its gradient."""
        if not self._encoded:
            return {}
        counts = [sum(encoded.exchange.receive_counts) for encoded in self._encoded.values()]
        return dict(zip(self._encoded, rows.split(counts), strict=True))

    def _encode_and_send(self, modality: str) -> Tensor | None:
        """Returns one modality's features for this rank's shard, or None on all ranks if any of them failed."""
        media = self._media[modality]
        group = self._layout.topology.sequence
        max_patches = self._plan.patches
        if self._device.type == "cpu":
            max_patches = min(max_patches, _MAX_PATCHES_ON_CPU)
        chunks = media.chunks(media.items_of_rank(group.rank, group.size), max_patches)
        chunk_features, own_report = self._encode_chunks(modality, chunks)

        reports: list[_EncodingReport] = gather_objects(own_report, group)
        error = _error_in(reports, modality, placeholders=len(media.slots))
        if error is not None:
            self._errors.append(error)
            return None

        feature_format = next(report.feature_format for report in reports if report.feature_format is not None)
        counts = [report.tokens for report in reports]
        exchange = _FeatureExchange.between(self._layout, media.slots, counts, self._device)
        self._encoded[modality] = _EncodedModality(
            feature_format=feature_format,
            exchange=exchange,
            chunks=chunks,
            chunk_tokens=[len(features) for features in chunk_features],
            kept_features=chunk_features if self._keeps_graph else [],
        )
        # Each step frees its input, so that at most two copies of the features exist at once.
        features = torch.cat(chunk_features) if chunk_features else feature_format.empty(self._device)
        del chunk_features
        features = features[exchange.send_order]
        return exchange.send(features)

    def _encode_chunks(self, modality: str, chunks: Sequence[range]) -> tuple[list[Tensor], _EncodingReport]:
        chunk_features = []
        feature_format = None
        failure = None
        try:
            with torch.set_grad_enabled(self._keeps_graph):
                for items in chunks:
                    features, feature_format = self._encode(modality, items)
                    chunk_features.append(features)
        except Exception as error:
            failure = f"The tower failed on this batch's {modality}s: {error}"
        tokens = sum(map(len, chunk_features))
        return chunk_features, _EncodingReport(tokens=tokens, feature_format=feature_format, failure=failure)

    def _encode(self, modality: str, items: range) -> tuple[Tensor, FeatureFormat]:
        """Returns the features of these items, `[tokens, depths, width]`. A recompute draws the same random numbers."""
        pixels, arguments = self._media[modality].tower_inputs(items, self._device)
        encoder: Any = self._tower.encoder(modality)
        random_stream = hash((modality == "video", items.start))
        with self._rng.tile(random_stream), self._checkpointing_as_planned():
            output = encoder(pixels, **arguments, return_dict=True)
        return stack_features(output)

    @contextmanager
    def _checkpointing_as_planned(self) -> Iterator[None]:
        """Replaces transformers' own checkpointing, which would also build a graph through frozen layers."""
        modules = self._tower.submodules
        with ExitStack() as stack:
            stack.enter_context(without_own_checkpointing(modules))
            for module in modules:
                stack.enter_context(with_hooks(module, copy_hooks(module, without=is_input_gradient_hook)))
            if self._plan.recomputes_layers and torch.is_grad_enabled():
                for layer in self._tower.layers:
                    forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
                    stack.enter_context(patch_attribute(layer, "forward", forward))
            yield


def tie(embeddings: Tensor, features: Tensor) -> Tensor:
    """Returns `embeddings`, tied to `features` so that backward reaches the tower even on a rank that uses none."""
    return _Tie.apply(embeddings, features) if features.requires_grad else embeddings


def _error_in(reports: Sequence[_EncodingReport], modality: str, placeholders: int) -> ValueError | None:
    for report in reports:
        if report.failure:
            return ValueError(report.failure)
    feature_count = sum(report.tokens for report in reports)
    if feature_count != placeholders:
        return ValueError(
            f"{modality.capitalize()} features and {modality} tokens do not match, tokens: {placeholders}, features: "
            f"{feature_count}. Pass the processor's batch whole, and truncate no {modality}."
        )
    return None


class _Encode(torch.autograd.Function):
    """This node stands for the whole tower in the graph, and returns each weight's gradient once."""

    @staticmethod
    def forward(ctx: Any, tower_pass: TowerPass, *weights: Tensor) -> Tensor:
        ctx.tower_pass = tower_pass
        return tower_pass.forward()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.tower_pass.backward(grad)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, features: Tensor) -> Tensor:
        return embeddings.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
