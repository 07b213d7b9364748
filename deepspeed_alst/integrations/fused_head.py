"""Answers calls of TRL's fused head from our tiled head. TRL's calls the decoder directly, and so runs unsharded."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.loss.logprobs import STATISTICS, Logprobs, LogprobsInSupport
from deepspeed_alst.models.queries import QUERY, TokenQuery
from deepspeed_alst.upstream.trl import FUSED_HEAD_FLAG, fused_output


class FusedHead:
    """A `FusedHead` wraps a prepared model's forward, and takes over the calls that ask for TRL's fused head.

    `options` are the arguments, by name, that the trainer gave to TRL's `add_fused_lm_head`.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        unknown = set(options["outputs"]) - {"log_probs", *STATISTICS}
        if unknown:
            raise ValueError(f"This trainer asks its head for {sorted(unknown)}. Use token_losses instead.")
        self._statistics = tuple(name for name in STATISTICS if name in options["outputs"])
        self._logprobs = Logprobs(options["temperature"], self._statistics)
        self._has_routers = any(re.search("expert|router|moe", name) for name, _ in options["model"].named_parameters())

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop(FUSED_HEAD_FLAG, False):
            return forward(*args, **kwargs)
        if kwargs.get("score_ids") is not None:
            raise ValueError("The score_ids of TRL's fused head cannot be sharded. Use token_losses instead.")
        query, support = TokenQuery(self._logprobs), kwargs.pop("support_ids", None)
        if support is not None:
            if kwargs.get("shift_labels") is None:  # Then it lines up with the labels, and not with their predictions.
                support = support.roll(-1, 1)
            query = TokenQuery(LogprobsInSupport(self._logprobs), by_position=support)
        if kwargs.get("output_router_logits") and not self._has_routers:
            # TRL asks every model of a family with experts. Without experts, the family's balance loss would fail.
            kwargs["output_router_logits"] = False
        output = forward(*args, **{**kwargs, QUERY: query})
        targets = kwargs.get("shift_labels")
        if targets is None:
            targets = kwargs["labels"][:, 1:]
        return self._as_fused_output(output, targets)

    def _as_fused_output(self, output: Any, targets: Tensor) -> Any:
        """Splits the answer to our query, `[batch, seq, columns]`, into TRL's fields, each shaped like `targets`."""
        answer = output.logits[:, : targets.shape[1]]
        # Contiguous columns make a policy's sums and its reference's round alike, so that they tie at the first step.
        log_probs, *columns = (column.contiguous() for column in answer.unbind(-1))
        statistics = {}
        for name, column in zip(self._statistics, columns, strict=True):
            if name == "entropy":  # An entropy bonus in the loss needs this gradient.
                statistics[name] = column
            elif name == "is_top1":
                statistics[name] = column.bool()
            else:
                statistics[name] = column.detach()
        return fused_output(
            log_probs=log_probs,
            label_mask=(targets != IGNORE).to(log_probs.device),
            aux_loss=output.get("aux_loss", log_probs.new_zeros(())),
            **statistics,
        )
