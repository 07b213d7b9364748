"""Runs a part of a TRL trainer on each replica's first rank, its leader, and shares the result with the other ranks."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

from deepspeed_alst.integrations.replicas import Replicas
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.parallel.collectives import gather_or_raise, share_first
from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.upstream import trl
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import without_zero_hooks


class Outcome(NamedTuple):
    """An `Outcome` holds the result or the error of a leader's work. On other ranks, both fields are None."""

    result: Any = None
    error: Exception | None = None


class LeaderRunner:
    """A `LeaderRunner` runs work on the leaders while the other ranks wait, and raises any error on all ranks.

    `models` is the live list of the trainer's prepared models. They run unsharded during the work.
    """

    def __init__(self, trainer: Any, replicas: Replicas, models: Sequence[PreparedModel]) -> None:
        self._trainer = trainer
        self._replicas = replicas
        self._models = models
        self._another_leader_failed = False

    def run(self, work: Callable[[], Any]) -> Any:
        """Returns the leader's `work()` on every rank of its replica. All ranks call this."""
        return self.share(self.attempt(work))

    def attempt(self, work: Callable[[], Any]) -> Outcome:
        """Runs `work` if this rank is a leader. All ranks must then pass the outcome to `share`.

        The work may gather across replicas, and a leader that has failed would never join such a gather. So the leaders
        exchange their status before each gather, and once more at the end. A failure stops the others at their next
        exchange.
        """
        if not self._replicas.is_leader:
            return Outcome()
        self._another_leader_failed = False
        with ExitStack() as stack:
            stack.enter_context(patch_attribute(self._replicas, "before_collective", self._raise_if_another_failed))
            # One of ZeRO-3's hooks stays active while weights are gathered, and it would wait for all ranks.
            modules = [self._trainer.model, *(prepared.model for prepared in self._models)]
            stack.enter_context(without_zero_hooks(modules))
            for prepared in self._models:
                stack.enter_context(patch_attribute(prepared, "is_alone", True))
            try:
                outcome = Outcome(result=work())
            except Exception as error:
                outcome = Outcome(error=error)
        if not self._another_leader_failed:
            with suppress(Exception):  # `share` raises the error, on all ranks.
                gather_or_raise(self._replicas.peers, outcome.error)
        return outcome

    def share(self, outcome: Outcome, for_other_ranks: Callable[[Any], Any] = lambda result: result) -> Any:
        """Returns the leader's result, or raises any leader's error. All ranks call this.

        The other ranks get `for_other_ranks(result)`, which must be picklable. They also take over the leader's
        metrics, and its random state, by which TRL goes on to shuffle the batch.
        """
        result, error = outcome
        message = b""
        if self._replicas.is_leader and error is None:
            try:
                message = pickle.dumps((for_other_ranks(result), trl.log_state(self._trainer), torch.get_rng_state()))
            except Exception as pickling_error:
                error = pickling_error
        gather_or_raise(world_group(), error)
        message = share_first(message, self._replicas.members)
        if not self._replicas.is_leader:
            result, log_state, rng_state = pickle.loads(message)
            trl.set_log_state(self._trainer, log_state)
            torch.set_rng_state(rng_state)
        return result

    def _raise_if_another_failed(self) -> None:
        try:
            gather_or_raise(self._replicas.peers, None)
        except Exception:
            self._another_leader_failed = True
            raise
