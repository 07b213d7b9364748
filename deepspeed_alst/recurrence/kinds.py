"""Implements short convolutions, delta rules and both Mambas, each computed by the kernel that its model calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype, autocast
from deepspeed_alst.recurrence.base import Recurrence, Summary

_OutputAndState = tuple[Tensor, Tensor | None]
_SPARE_CHANNELS = 16  # One would do, but kernels are faster on aligned rows.
_INSTANT = 2.0**-30  # Nothing decays in so short a time step.


class Convolution(Recurrence):
    """A `Convolution` is a causal convolution, `kernel([1, channels, tokens])`.

    Its state is its last inputs, `[1, reach, channels]`.
    """

    reach: int

    def __init__(self, kernel: Callable[..., Any], reach: int, inputs: Tensor) -> None:
        super().__init__(kernel, inputs)
        self.reach = reach

    def step(self, tokens: Sequence[Tensor], state: Tensor | None, final: bool) -> _OutputAndState:
        (inputs,) = tokens
        if state is None:
            output = self.kernel(inputs.mT).mT
        else:
            inputs = torch.cat([state.to(inputs.dtype), inputs], 1)
            output = self.kernel(inputs.mT).mT[:, self.reach :]
        return output, self._last_inputs(inputs) if final else None

    def summary(self) -> Summary:
        (inputs,) = self.tokens
        offset = self._last_inputs(inputs).to(accumulation_dtype(inputs.dtype))
        # Fewer tokens than the reach shift the state along, and more tokens replace it.
        shift = torch.eye(self.reach, dtype=offset.dtype, device=offset.device)[inputs.shape[1] :]
        return Summary(F.pad(shift, (0, 0, 0, self.reach - len(shift))), offset, dense=True)

    def _last_inputs(self, inputs: Tensor) -> Tensor:
        """Cuts the inputs to their last `reach` tokens, or fills them up with zeros at the front."""
        return F.pad(inputs, (0, 0, self.reach - inputs.shape[1], 0))


class DeltaRule(Recurrence):
    """A `DeltaRule` is a gated delta rule on q, k, v, g and beta, as flash-linear-attention takes them.

    Its state is `[1, heads, key dim, value dim]`.
    """

    values = 2

    def step(self, tokens: Sequence[Tensor], state: Tensor | None, final: bool) -> _OutputAndState:
        q, k, v, g, beta = tokens
        return self.kernel(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=final)

    def summary(self) -> Summary:
        # Value channels do not mix. So extra channels that start as an identity and get no input end as the transition.
        q, k, v, g, beta = self.tokens
        heads, key_dim, value_dim = v.shape[2], k.shape[3], v.shape[3]
        identity = torch.eye(key_dim, dtype=torch.float32, device=v.device).expand(1, heads, -1, -1)
        _, state = self.step([q, k, F.pad(v, (0, key_dim)), g, beta], F.pad(identity, (value_dim, 0)), final=True)
        assert state is not None
        return Summary(state[..., value_dim:], state[..., :value_dim], dense=True)


class Mamba2Scan(Recurrence):
    """A `Mamba2Scan` is Mamba-2's scan on x, dt, B and C, as `mamba_chunk_scan_combined` takes them.

    Its state is `[1, heads, head dim, state size]`.
    """

    def step(self, tokens: Sequence[Tensor], state: Tensor | None, final: bool) -> _OutputAndState:
        result = self.kernel(*tokens, initial_states=state, return_final_states=final)
        if final:
            return result
        return result, None

    def summary(self) -> Summary:
        # A head decays as a whole. So an extra channel that starts at one and gets no input ends as the transition.
        x, dt, b, c = self.tokens
        ones = x.new_ones(1, x.shape[2], _SPARE_CHANNELS, b.shape[3], dtype=torch.float32)
        first_state = F.pad(ones, (0, 0, x.shape[3], 0))
        _, state = self.step([F.pad(x, (0, _SPARE_CHANNELS)), dt, b, c], first_state, final=True)
        assert state is not None
        return Summary(state[:, :, -1:, :1], state[:, :, :-_SPARE_CHANNELS], dense=False)


class Mamba1Scan(Recurrence):
    """A `Mamba1Scan` is Mamba-1's scan on x, the time step, B and C.

    `rates` is the matrix A, and the state `[1, channels, state size]`.

    `selective_scan_fn` takes no initial state, and gives its last state no gradient. So made-up tokens write the state
    before the real ones and read it after them, one token for each of its columns. That needs fp32 inputs.
    """

    def __init__(self, kernel: Callable[..., Any], rates: Tensor, *tokens: Tensor) -> None:
        super().__init__(kernel, *(tensor.to(accumulation_dtype(tensor.dtype)) for tensor in tokens))
        self._rates = rates

    def step(self, tokens: Sequence[Tensor], state: Tensor | None, final: bool) -> _OutputAndState:
        x = tokens[0]
        channels, state_size = self._rates.shape
        each_column = torch.eye(state_size, dtype=x.dtype, device=x.device).expand(len(x), -1, -1)
        no_column = torch.zeros_like(each_column)
        zeros = x.new_zeros(len(x), state_size, channels)
        runs = [tokens]
        writing_tokens = reading_tokens = 0
        if state is not None:
            runs.insert(0, (state.mT / _INSTANT, zeros + _INSTANT, each_column, no_column))
            writing_tokens = state_size
        if final:
            runs.append((zeros, zeros, no_column, each_column))
            reading_tokens = state_size
        with autocast(x.device, None):
            output = self.kernel(*(torch.cat(parts, 1).mT for parts in zip(*runs, strict=True))).mT
        _, output, last_state = output.split([writing_tokens, x.shape[1], reading_tokens], 1)
        return output, last_state.mT.clone() if final else None

    def summary(self) -> Summary:
        _, state = self.step(self.tokens, None, final=True)
        assert state is not None
        total_time = self.tokens[1].sum(1)[..., None]
        return Summary((self._rates * total_time).exp(), state, dense=False)
