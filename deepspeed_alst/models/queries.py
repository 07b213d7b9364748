"""What a prepared language model can be asked in place of its logits, by the argument `token_query`."""

from dataclasses import dataclass

from torch import Tensor

from deepspeed_alst.loss.head import PerToken, Teacher
from deepspeed_alst.parallel.groups import Topology

QUERY = "token_query"


@dataclass(frozen=True)
class TokenQuery:
    """The model's `logits` are then `[batch, seq, columns]`: `function` at each position that predicts a label.

    `labels` are for a caller that cannot pass them to the model. A `function` that is not ours `may_fail`: it then has
    one column, and its error is raised on every rank.
    """

    function: PerToken
    teacher: Teacher | None = None
    labels: Tensor | None = None
    may_fail: bool = False


@dataclass
class TeacherQuery:
    """The model runs on the shards of `topology`, makes no logits, and leaves its `answer` here."""

    topology: Topology
    answer: Teacher | None = None
