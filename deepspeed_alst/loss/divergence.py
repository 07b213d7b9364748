"""The divergence of a student's distribution from a teacher's, in the memory of their logits."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.loss.logprobs import LOG_ZERO, log_softmax_, row_groups, tempered


@dataclass(frozen=True)
class Divergence:
    """`[tokens, 2]`: the generalized Jensen-Shannon divergence (Agarwal et al., 2024), and the student's entropy.

    With `m = (1 - beta) * student + beta * teacher` it is `beta * KL(teacher, m) + (1 - beta) * KL(student, m)`. At a
    `beta` of 0 it is `KL(teacher, student)`, and at 1 `KL(student, teacher)`. The entropy has no gradient.
    """

    beta: float
    temperature: float = 1.0

    def __call__(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> Tensor:
        return _Divergence.apply(*(tempered(each, self.temperature) for each in (logits, teacher_logits)), self.beta)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
        student = log_softmax_(logits)
        result = student.new_empty(len(student), 2)
        for rows in row_groups(student):
            log_p = student[rows].clamp_(min=LOG_ZERO)
            log_q = log_softmax_(teacher_logits[rows]).clamp_(min=LOG_ZERO)
            p = log_p.exp()
            result[rows, 1] = -(p * log_p).sum(1)
            result[rows, 0], gradient = _value_and_gradient(p, log_p, log_q, beta)
            student[rows] = gradient
        ctx.save_for_backward(student)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0].mul_(grad[:, :1]), None, None


def _value_and_gradient(p: Tensor, log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """The gradient is by the student's logits."""
    if beta == 0:
        q = log_q.exp()
        return (log_q - log_p).mul_(q).sum(1), p.sub_(q)
    log_m = log_q if beta == 1 else torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
    terms = (log_p - log_m).mul_(p)
    from_student = terms.sum(1)
    gradient = terms.addcmul_(p, from_student[:, None], value=-1)
    if beta == 1:
        return from_student, gradient
    from_teacher = (log_q - log_m).mul_(log_q.exp()).sum(1)
    return beta * from_teacher + (1 - beta) * from_student, gradient.mul_(1 - beta)
