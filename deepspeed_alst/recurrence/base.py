"""Defines one interface for every operation that passes a state from token to token, and is linear in that state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype


class Summary(NamedTuple):
    """A `Summary` is the affine map that a run of tokens applies to a state.

    It is `transition @ state + offset` if `dense`, and otherwise `transition * state + offset`.
    """

    transition: Tensor
    offset: Tensor
    dense: bool

    def __call__(self, state: Tensor) -> Tensor:
        return self._linear_part(state) + self.offset

    def then(self, later: "Summary") -> "Summary":
        """Returns the map of these tokens followed by the `later` ones."""
        return Summary(later._linear_part(self.transition), later(self.offset), self.dense)

    def reversed(self, offset: Tensor) -> "Summary":
        """Returns the map that backward applies to the state's gradient, to which the tokens' outputs add `offset`."""
        transposed = self.transition.mT if self.dense else self.transition
        return Summary(transposed, offset, self.dense)

    def _linear_part(self, state: Tensor) -> Tensor:
        if self.dense:
            return self.transition @ state
        return self.transition * state


class Recurrence:
    """A `Recurrence` is one call of a convolution or a scan, which the model's own `kernel` computes.

    Attributes:
        tokens: The call's arguments that have an entry for each token, as `[1, tokens, ...]`.
        values: The index among `tokens` of the tensor that the output is shaped like.
        reach: For a convolution, the number of last tokens that make up its state.
    """

    values = 0
    reach: int | None = None

    def __init__(self, kernel: Callable[..., Any], *tokens: Tensor) -> None:
        self.kernel = kernel
        self.tokens = tokens

    def step(self, tokens: Sequence[Tensor], state: Tensor | None, final: bool) -> tuple[Tensor, Tensor | None]:
        """Runs tokens of one document, from `state` or, if that is None, from the document's start.

        Returns their output and, if `final`, the state after them. A batch has a document in each row.
        """
        raise NotImplementedError

    def summary(self) -> Summary:
        """Returns what all of `tokens`, taken as one document, do to a state."""
        raise NotImplementedError

    def over_documents(self, lengths: Sequence[int], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Runs `tokens` as documents of these lengths, of which the first goes on from `state`.

        Returns the output and the state after the last document. Both are differentiable.
        """
        documents: Sequence[Sequence[Tensor]] = [self.tokens]
        if len(lengths) > 1:
            documents = list(zip(*(tensor.split(list(lengths), 1) for tensor in self.tokens), strict=True))
        outputs = []
        for index, tokens in enumerate(documents):
            first_state = state if index == 0 else None
            output, state = self.step(tokens, first_state, final=index == len(documents) - 1)
            outputs.append(output)
        assert state is not None
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return output, state.to(accumulation_dtype(state.dtype))

    def as_one_document(self, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Runs all of `tokens` as one document. Returns the output and the last state."""
        return self.over_documents([self.tokens[0].shape[1]], state)


# A mixer's code calls this in place of a convolution or a scan, and gets the output.
Advance = Callable[[Recurrence], Tensor]
