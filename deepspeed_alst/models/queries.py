"""Defines queries, which ask a prepared language model for something other than its logits.

A caller passes a query to the model as the keyword argument that `QUERY` names.
"""

from dataclasses import dataclass

from torch import Tensor

from deepspeed_alst.loss.head import PerToken, Teacher
from deepspeed_alst.parallel.groups import Topology

QUERY = "token_query"


@dataclass(frozen=True)
class TokenQuery:
    """A `TokenQuery` asks for a function of the logits at each position that predicts a label.

    The model's output then has the function's results, `[batch, seq, columns]`, as its `logits`.

    Attributes:
        function: It takes a tile's logits, its targets and any teacher's logits, and returns `[tokens, columns]`.
        teacher: The answer to a `TeacherQuery`, if `function` takes a teacher's logits.
        labels: The batch's labels, for a caller that cannot pass them to the model itself.
        may_fail: The function is a user's. It must then return one column, and its error is raised on every rank.
        by_position: It is `[batch, seq, ...]`. If given, `function` also takes its entries for the tile's positions.
    """

    function: PerToken
    teacher: Teacher | None = None
    labels: Tensor | None = None
    may_fail: bool = False
    by_position: Tensor | None = None

    @property
    def is_alike_for_copies(self) -> bool:
        """Tells whether all copies of a token are sure to get the same result for the same target.

        A user's function may draw random numbers, and a teacher may not take the tokens for copies.
        """
        return not self.may_fail and self.teacher is None and self.by_position is None


@dataclass
class TeacherQuery:
    """A `TeacherQuery` asks a teacher to run on its student's shards, which `topology` gives, and make no logits.

    The teacher leaves its head and its last hidden states in `answer`.
    """

    topology: Topology
    answer: Teacher | None = None
