"""Computes the divergence between a student's and a teacher's distributions, in place in their logits."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.loss.logprobs import LOG_ZERO, log_softmax_, row_groups, tempered


@dataclass(frozen=True)
class Divergence:
    """Maps a tile's logits to `[tokens, 2]`: the divergence from the teacher, and the student's entropy.

    The divergence is the generalized Jensen-Shannon divergence (Agarwal et al., 2024). With the mixture
    `m = (1 - beta) * student + beta * teacher`, it is `beta * KL(teacher, m) + (1 - beta) * KL(student, m)`. At a
    `beta` of 0 it is `KL(teacher, student)`, and at 1 it is `KL(student, teacher)`. The entropy has no gradient.
    """

    beta: float
    temperature: float = 1.0

    def __call__(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> Tensor:
        student = tempered(logits, self.temperature)
        teacher = tempered(teacher_logits, self.temperature)
        return _Divergence.apply(student, teacher, self.beta)


class _Divergence(torch.autograd.Function):
    """Forward overwrites the student's logits with their gradient. Backward scales that in place, so it runs once."""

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
        (gradient,) = ctx.saved_tensors
        return gradient.mul_(grad[:, :1]), None, None


def _value_and_gradient(p: Tensor, log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Returns each token's divergence, and its gradient with respect to the student's logits.

    `p` is the student's distribution and `q` the teacher's, both `[tokens, vocabulary]`. `p` may be overwritten.
    """
    if beta == 0:
        q = log_q.exp()
        return (log_q - log_p).mul_(q).sum(1), p.sub_(q)
    if beta == 1:
        log_m = log_q
    else:
        log_m = torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
    terms = (log_p - log_m).mul_(p)
    student_kl = terms.sum(1)
    gradient = terms.addcmul_(p, student_kl[:, None], value=-1)
    if beta == 1:
        return student_kl, gradient
    teacher_kl = (log_q - log_m).mul_(log_q.exp()).sum(1)
    return beta * teacher_kl + (1 - beta) * student_kl, gradient.mul_(1 - beta)
