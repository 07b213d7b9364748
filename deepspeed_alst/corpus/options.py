"""This module holds the flags that say how rows are read."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from deepspeed_alst.corpus.fields import FIELDS


@dataclass(frozen=True)
class DataOptions:
    """`DataOptions` has the value of each flag of the same name, as docs/data.md describes it.

    Its `repr` is part of a cache's key. So a change of the class's name or of its fields makes saved runs tokenize
    their data again.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    parse_special_tokens: bool = False
    long_chats: str = "split"
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        if unknown := [name for name in self.columns if name not in FIELDS]:
            raise ValueError(
                f"--columns takes FIELD=COLUMN, and {unknown[0]} is no field. They are {', '.join(FIELDS)}."
            )

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> "DataOptions":
        return cls(**{option.name: getattr(args, option.name) for option in fields(cls)})
