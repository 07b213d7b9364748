"""Reads the data that a run trains and evaluates on."""

import argparse
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.images import MODALITIES
from deepspeed_alst.corpus.mixture import load_corpora
from deepspeed_alst.corpus.packing import Rows
from deepspeed_alst.corpus.version_1 import corpora_of_version_1
from deepspeed_alst.train.compatibility import Compatibility
from deepspeed_alst.train.evaluation import Evaluation
from deepspeed_alst.train.needles import make_needles
from deepspeed_alst.train.run_state import DATA_CHECKSUM, PROCESSOR_CHECKSUM


@dataclass(frozen=True)
class RunData:
    """A `RunData` holds a run's tokenized and packed data. `training` is None if the run only evaluates."""

    encoder: Encoder
    training: Rows | None
    evaluation: Evaluation | None

    @classmethod
    def from_flags(
        cls, args: argparse.Namespace, saved_date: str | None, compatibility: Compatibility, keeps_chats_together: bool
    ) -> "RunData":
        """Tokenizes the data, or finds it in the cache. Chat templates print a resumed run's `saved_date` as today."""
        today = date.fromisoformat(saved_date) if saved_date else None
        encoder = Encoder.from_flags(args, today, compatibility.first_version, keeps_chats_together)
        if args.steps == 0:
            args = argparse.Namespace(**(vars(args) | {"sources": []}))
        read_corpora = corpora_of_version_1 if compatibility.reads_data_as_version_1 else load_corpora
        training, held_out = read_corpora(args, encoder, Path(args.output_dir))
        needles = make_needles(held_out.values(), encoder.text_tokenizer, args.max_length) if args.eval_needles else []
        evaluation = Evaluation(held_out, needles) if held_out else None
        return cls(encoder, training, evaluation)

    @property
    def all_corpora(self) -> list[Rows]:
        """Returns the training rows, and then the rows of each source of evaluation data."""
        result: list[Rows] = []
        if self.training is not None:
            result.append(self.training)
        if self.evaluation is not None:
            result += self.evaluation.sources.values()
        return result

    @property
    def modalities(self) -> list[str]:
        """Returns the modalities besides text, such as "image", that the run trains or evaluates on."""
        return [modality for modality in MODALITIES if any(_contains(rows, modality) for rows in self.all_corpora)]

    @property
    def trains_on_media(self) -> bool:
        return self.training is not None and any(_contains(self.training, modality) for modality in MODALITIES)

    def fixed_values(self) -> dict[str, str]:
        """Returns the checksums by which a resumed run finds that its training data has changed."""
        checksums = {}
        if self.training is not None:
            checksums[DATA_CHECKSUM] = self.training.summary["checksum"]
        if self.trains_on_media:
            checksums[PROCESSOR_CHECKSUM] = self.encoder.processor_checksum()
        return checksums

    def stop_tokens(self) -> list[int]:
        """Returns the model's stop tokens and the further ones that end the data's answers, or [] if it adds none."""
        if self.training is None or not self.training.summary.get("new_stops"):
            return []
        return [*sorted(self.encoder.text_tokenizer.stops), *self.training.summary["new_stops"]]


def _contains(rows: Rows, modality: str) -> bool:
    return bool(rows.summary.get(f"{modality}s"))
