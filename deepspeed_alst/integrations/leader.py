"""Runs a part of a TRL trainer on each replica's first rank, its leader, and shares the result with the other ranks."""

import functools
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

from deepspeed_alst.integrations.replicas import Replicas
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.parallel.collectives import gather_or_raise, is_on_all_ranks, share_first
from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.upstream import trl
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import without_zero_hooks

# Leaders meet for one of these, or before a function from `on_whole_replica`, which has a number from 0.
_GATHER = -1
_END = -2


class Outcome(NamedTuple):
    """An `Outcome` holds the result or the error of a leader's work. On other ranks, both fields are None."""

    result: Any = None
    error: Exception | None = None


class LeaderRunner:
    """A `LeaderRunner` runs work on the leaders while the other ranks wait, and raises any error on all ranks.

    `models` is the live list of the trainer's prepared models. They run unsharded during the work, except in a
    function from `on_whole_replica`, which the waiting ranks join.
    """

    def __init__(self, trainer: Any, replicas: Replicas, models: Sequence[PreparedModel]) -> None:
        self._trainer = trainer
        self._replicas = replicas
        self._models = models
        self._another_leader_failed = False
        self._is_out_of_step = False
        self._functions: list[Callable[..., Any]] = []
        self._alone: ExitStack | None = None  # It undoes what lets the leader work alone.

    def on_whole_replica(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a stand-in for `function`, by which a leader has its whole replica call that. All ranks call this.

        The other ranks get the positional arguments only. Pass `joins_replicas=True` if `function` waits for the other
        replicas too. Outside the leader's work, it is a plain call.
        """
        self._functions.append(function)
        return functools.partial(self._call_on_replica, len(self._functions) - 1)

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
            self._join_calls_of_leader()
            return Outcome()
        self._another_leader_failed = False
        self._begin_alone()
        try:
            outcome = Outcome(result=work())
        except Exception as error:
            if self._is_out_of_step:
                # No collective would reach the others. The launcher ends them when this rank exits.
                raise
            outcome = Outcome(error=error)
        finally:
            self._end_alone()
        share_first(None, self._replicas.members)
        if not self._another_leader_failed:
            with suppress(Exception):  # `share` raises the error, on all ranks.
                self._meet_other_leaders(_END, outcome.error)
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

    def _begin_alone(self) -> None:
        self._alone = stack = ExitStack()
        meet = functools.partial(self._meet_other_leaders, _GATHER)
        stack.enter_context(patch_attribute(self._replicas, "before_collective", meet))
        # One of ZeRO-3's hooks stays active while weights are gathered, and it would wait for all ranks.
        modules = [self._trainer.model, *(prepared.model for prepared in self._models)]
        stack.enter_context(without_zero_hooks(modules))
        for prepared in self._models:
            stack.enter_context(patch_attribute(prepared, "is_alone", True))

    def _end_alone(self) -> None:
        assert self._alone is not None
        self._alone.close()
        self._alone = None

    def _call_on_replica(self, number: int, *args: Any, joins_replicas: bool = False, **own_kwargs: Any) -> Any:
        function = self._functions[number]
        if self._alone is None:
            return function(*args, **own_kwargs)
        if joins_replicas:
            self._meet_other_leaders(number)
        share_first((number, args), self._replicas.members)
        self._end_alone()
        try:
            return function(*args, **own_kwargs)
        except Exception as error:
            self._is_out_of_step = not is_on_all_ranks(error)
            raise
        finally:
            self._begin_alone()

    def _join_calls_of_leader(self) -> None:
        while (message := share_first(None, self._replicas.members)) is not None:
            number, args = message
            try:
                self._functions[number](*args)
            except Exception as error:
                if not is_on_all_ranks(error):  # Otherwise the leader has it too, and decides what follows.
                    raise

    def _meet_other_leaders(self, purpose: int, error: Exception | None = None) -> None:
        """Raises on all leaders if one has failed, or if they have come for different collectives."""
        try:
            purposes = gather_or_raise(self._replicas.peers, error, [purpose])
            if purposes.count([purpose]) < len(purposes):
                raise ValueError(
                    "The replicas do not sample and gather in the same order. In this setup they sample together, so "
                    "each must do so as often in a rollout as the others."
                )
        except Exception:
            self._another_leader_failed = True
            raise
