"""Reads from a batch what it needs beyond a pass over as many tokens of one plain document."""

from deepspeed_alst.config import Settings
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.queries import TokenQuery
from deepspeed_alst.models.structure.parts import HeadKind, mixers_of
from deepspeed_alst.planner.costs.common import chunks_per_rank
from deepspeed_alst.planner.measuring.profile import HeadWork
from deepspeed_alst.recurrence.spans import Spans
from deepspeed_alst.upstream.deepspeed import whole_shape


def head_requirements(inputs: ShardedInputs) -> tuple[HeadWork, int]:
    """Returns what the head computes, and the bytes that it takes beyond what was measured."""
    parts, query = inputs.findings.parts, inputs.query
    if isinstance(query, TokenQuery):
        work = HeadWork.LOGPROBS if isinstance(query.function, Logprobs) else HeadWork.ANY_FUNCTION
        teacher_bytes = 0
        if query.teacher:
            teacher_bytes = query.teacher.hidden.nbytes + _gathered_rows(inputs) * query.teacher.hidden[0].nbytes
        return work, teacher_bytes + _gathered_rows(inputs) * _hidden_bytes(inputs)
    if parts.head_kind is HeadKind.LANGUAGE and not inputs.has_labels:  # Every rank gets the whole logits.
        slots = inputs.layout.real if inputs.kept_slots is None else inputs.kept_slots
        weight = next(parts.head.parameters())
        return HeadWork.LOGPROBS, 3 * slots.numel() * max(whole_shape(weight)) * weight.itemsize
    if parts.head_kind is HeadKind.NONE:  # Every rank gets the whole batch's hidden states, and their gradient.
        return HeadWork.LOSS, 3 * inputs.layout.real.numel() * _hidden_bytes(inputs)
    return HeadWork.LOSS, _gathered_rows(inputs) * _hidden_bytes(inputs)


def copies_with_logits(inputs: ShardedInputs, settings: Settings) -> int:
    """Returns how many copies of shared tokens get logits of their own, from a router or from an untiled head."""
    in_config = any(getattr(config, "output_router_logits", False) for config in inputs.findings.parts.configs)
    if inputs.kwargs.get("output_router_logits", in_config) or settings.tiled_loss is False:
        return inputs.layout.copies
    return 0


def extra_spans(inputs: ShardedInputs, settings: Settings) -> int:
    """Returns how many spans the branches of trees and the ring's stretches add to this rank's mixers."""
    layout, layers = inputs.layout, inputs.findings.parts.layers
    if not inputs.findings.get("has mixers", lambda: any(map(mixers_of, layers))):
        return 0
    spans = Spans(layout.topology, layout.segments, layout.ring_spans)
    return max(spans.own_count - chunks_per_rank(settings), 0)


def _gathered_rows(inputs: ShardedInputs) -> int:
    """Counts the hidden states that the head copies for the predictions of a batch with trees, and their gradients."""
    labels = inputs.labels.tokens
    if labels is None or labels.rows is None:
        return 0
    return 2 * len(labels.rows)


def _hidden_bytes(inputs: ShardedInputs) -> int:
    weight = next(inputs.findings.parts.decoder.parameters())
    return whole_shape(weight)[-1] * weight.itemsize
