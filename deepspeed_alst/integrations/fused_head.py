"""Answering TRL's fused head from ours. Its own calls the decoder directly, which would run unsharded."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.loss.logprobs import STATISTICS, Logprobs
from deepspeed_alst.models.queries import QUERY, TokenQuery
from deepspeed_alst.upstream.trl import FLAG, fused_output


class FusedHead:
    """Wraps a prepared model's forward. `options` are the arguments that TRL gave its `add_fused_lm_head`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if unknown := {*options["outputs"]} - {"log_probs", *STATISTICS}:
            raise ValueError(f"This trainer asks its head for {sorted(unknown)}. Use token_losses instead.")
        self._statistics = tuple(name for name in STATISTICS if name in options["outputs"])
        self._query = TokenQuery(Logprobs(options["temperature"], self._statistics))
        self._has_routers = any(re.search("expert|router|moe", name) for name, _ in options["model"].named_parameters())

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop(FLAG, False):
            return forward(*args, **kwargs)
        for name in (name for name in ("support_ids", "score_ids") if kwargs.get(name) is not None):
            raise ValueError(f"The {name} of TRL's fused head cannot be sharded. Use token_losses instead.")
        if kwargs.get("output_router_logits") and not self._has_routers:
            kwargs["output_router_logits"] = False  # TRL asks by the family, whose own balance loss would then fail.
        output = forward(*args, **{**kwargs, QUERY: self._query})
        shifted = kwargs.get("shift_labels")
        labels = kwargs["labels"][:, 1:] if shifted is None else shifted
        # Contiguous, so that a policy's sums and its reference's round alike, and tie at the first step.
        log_probs, *columns = (each.contiguous() for each in output.logits[:, : labels.shape[1]].unbind(-1))
        fields = {
            name: column if name == "entropy" else column.bool() if name == "is_top1" else column.detach()
            for name, column in zip(self._statistics, columns, strict=True)
        }
        mask, aux_loss = (labels != IGNORE).to(log_probs.device), output.get("aux_loss", log_probs.new_zeros(()))
        return fused_output(log_probs=log_probs, label_mask=mask, aux_loss=aux_loss, **fields)
