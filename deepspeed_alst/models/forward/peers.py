"""Runs the collective before a pass, in which ranks compare their batches and share errors and reports."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from deepspeed_alst.batch.fingerprint import fingerprint
from deepspeed_alst.parallel.collectives import gather_or_raise
from deepspeed_alst.parallel.groups import Group

# These arguments must be the same on all ranks that share a sequence.
_TEXT_ARGUMENTS = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "labels",
    "shift_labels",
    "ignore_index",
    "logits_to_keep",
    "cu_seq_lens_q",
    "seq_idx",
)
_MEDIA_ARGUMENTS = re.compile("^pixel_values|grid_thw$|token_type_ids$|^image_sizes$|^target_sizes|merge_sizes$")
logger = logging.getLogger("deepspeed_alst")


@dataclass(frozen=True)
class RankReport:
    """A `RankReport` holds what one rank knows before a pass, and all ranks need in order to run it alike."""

    gathers_mixers: bool  # The token-wise check found that a mixer must run on the gathered sequence.
    has_media: bool
    shares_prefixes: bool
    plan_request: Sequence[int]


@dataclass(frozen=True)
class _BatchSummary:
    rows: int = 0
    length: int = 0
    checksum: int = 0


@dataclass(frozen=True)
class Peers:
    """`Peers` are the ranks that wait for each other in one pass.

    Attributes:
        group: The ranks that share this rank's sequence, or the whole world if the replicas meet in this pass.
        world: All ranks.
        sequence_size: The number of adjacent ranks of `group` that share one sequence.
        replicas_run_ahead: The other replicas are training too, but meet this one only at the last micro-batch.
        blank_report: What a rank sends if it has failed. A collective needs the same length from every rank.
    """

    group: Group
    world: Group
    sequence_size: int
    replicas_run_ahead: bool
    blank_report: RankReport

    def exchange_reports(self, call: Mapping[str, Any], report: RankReport) -> list[RankReport]:
        """Returns the report of each rank of `group`. This is a collective.

        All ranks raise if one has failed in `sharing_errors`, or if ranks that share a sequence have different batches.
        """
        sent = _encode(self._summarize(call), report)
        received = [_decode(numbers) for numbers in gather_or_raise(self.group, None, sent)]
        self._check_same_batch([batch for batch, _ in received])
        return [report for _, report in received]

    def agree_on_prefixes(self, reports: Sequence[RankReport]) -> bool:
        """Tells whether the ranks of each sequence share its prefixes alike. One rank's hook may prevent it."""
        return all(
            report.shares_prefixes == reports[rank - rank % self.sequence_size].shares_prefixes
            for rank, report in enumerate(reports)
        )

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Sends an error of the block to the peers, which wait in `exchange_reports` and then raise it too."""
        try:
            yield
        except Exception as error:
            self._send_error(error, self.group)
            raise

    @contextmanager
    def telling_other_replicas_of_errors(self) -> Iterator[None]:
        """Sends an error of the block to any replicas that run ahead. They get it when the replicas next meet."""
        try:
            yield
        except Exception as error:
            if self.replicas_run_ahead:
                logger.error("%s The other replicas will stop at this step's last micro-batch.", error)
                self._send_error(error, self.world)
            raise

    def _send_error(self, error: Exception, group: Group) -> None:
        """Takes part in the `exchange_reports` of the other ranks of `group`, with an error in place of a report."""
        gather_or_raise(group, error, _encode(_BatchSummary(), self.blank_report))

    def _summarize(self, call: Mapping[str, Any]) -> _BatchSummary:
        tokens = call["inputs_embeds"] if call.get("input_ids") is None else call["input_ids"]
        checksum = 0
        if self.sequence_size > 1:
            media_arguments = sorted(name for name in call if _MEDIA_ARGUMENTS.search(name))
            checksum = fingerprint([call.get(name) for name in (*_TEXT_ARGUMENTS, *media_arguments)])
        return _BatchSummary(rows=tokens.shape[0], length=tokens.shape[1], checksum=checksum)

    def _check_same_batch(self, batches: Sequence[_BatchSummary]) -> None:
        for rank, batch in enumerate(batches):
            leader = rank - rank % self.sequence_size
            expected = batches[leader]
            if batch != expected:
                raise ValueError(
                    f"Ranks {self.group.ranks[leader]} and {self.group.ranks[rank]} share a sequence but were given "
                    f"different batches (shapes {[expected.rows, expected.length]} and {[batch.rows, batch.length]}). "
                    "Every rank of a sequence-parallel group passes the same whole batch: draw batches through "
                    "deepspeed_alst.wrap_loader."
                )


def _encode(batch: _BatchSummary, report: RankReport) -> list[int]:
    flags = [report.gathers_mixers, report.has_media, report.shares_prefixes]
    return [batch.rows, batch.length, batch.checksum, *flags, *report.plan_request]


def _decode(numbers: Sequence[int]) -> tuple[_BatchSummary, RankReport]:
    rows, length, checksum, gathers_mixers, has_media, shares_prefixes, *plan_request = numbers
    batch = _BatchSummary(rows=rows, length=length, checksum=checksum)
    return batch, RankReport(
        gathers_mixers=bool(gathers_mixers),
        has_media=bool(has_media),
        shares_prefixes=bool(shares_prefixes),
        plan_request=plan_request,
    )
