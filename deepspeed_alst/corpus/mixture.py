"""This module mixes several sources of training data, and builds the corpora that a command's flags describe."""

import argparse
import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.folders import is_hidden
from deepspeed_alst.corpus.packing import Corpus, PackedRows, Rows, StoredBundle
from deepspeed_alst.corpus.sources import Selection, check_path
from deepspeed_alst.flags import Source


class Mixture(Rows):
    """A `Mixture` has the rows of several named corpora, its `parts`, numbered one corpus after another.

    With `weights`, each corpus gets that share of the tokens, and an epoch has as many tokens as all corpora together.
    Without them, all rows are shuffled together.
    """

    def __init__(self, parts: Mapping[str, PackedRows], weights: Sequence[float] | None) -> None:
        self.parts = parts
        self._corpora = list(parts.values())
        self._row_offsets = np.cumsum([0, *map(len, self._corpora)])
        self.row_tokens = np.concatenate([corpus.row_tokens for corpus in self._corpora])
        self.longest = max(corpus.longest for corpus in self._corpora)
        self.media = self._corpora[0].media
        self.summary = _joint_summary([corpus.summary for corpus in self._corpora])

        token_counts = np.array([corpus.row_tokens.sum() for corpus in self._corpora])
        self._is_weighted = weights is not None
        if weights is None:
            self._shares = token_counts / token_counts.sum()
        else:
            self._shares = np.array(weights) / sum(weights)
        self._passes_per_epoch = self._shares * token_counts.sum() / token_counts

    def __len__(self) -> int:
        """Returns the number of rows in an epoch."""
        row_counts = np.diff(self._row_offsets)
        return round(float(self._passes_per_epoch @ row_counts))

    def order(self, seed: int, start: int) -> Iterator[int]:
        if not self._is_weighted:
            return super().order(seed, start)
        return itertools.islice(self._weighted_order(seed), start, None)

    def describe(self) -> str:
        return "\n".join(f"{name}: {corpus.describe()}" for name, corpus in self.parts.items())

    def describe_shares(self, epochs: float | None = None) -> str:
        """Returns each source's share of the tokens, and how often it repeats in `epochs` epochs, or else in one."""
        period = "this run" if epochs else "an epoch"
        lines = [f"Each source's share of the tokens, and the passes over it in {period}:"]
        for name, share, passes in zip(self.parts, self._shares, self._passes_per_epoch, strict=True):
            lines.append(f"  {share:>6.1%} {passes * (epochs or 1):>8,.2f}  {name}")
        return "\n".join(lines)

    def largest_media_inputs(self) -> dict[str, Any]:
        return max(self._corpora, key=lambda corpus: corpus.largest_image_tokens).largest_media_inputs()

    def bundles(self, row: int) -> list[StoredBundle]:
        part = int(np.searchsorted(self._row_offsets, row, "right")) - 1
        return self._corpora[part].bundles(row - self._row_offsets[part])

    def _weighted_order(self, seed: int) -> Iterator[int]:
        """Yields rows without end, each from the corpus that is furthest behind its share of the tokens.

        Taking turns by a count of rows would not do, since rows differ in length.
        """
        # The hash of a tuple of integers is the same in every process.
        orders = [corpus.order(hash((seed, part)) % 2**63, start=0) for part, corpus in enumerate(self._corpora)]
        # A corpus's progress is the tokens that it has given, divided by its share.
        progress_heap = [(0.0, part) for part in range(len(orders))]
        while True:
            progress, part = progress_heap[0]
            row = int(self._row_offsets[part]) + next(orders[part])
            heapq.heapreplace(progress_heap, (progress + self.row_tokens[row] / self._shares[part], part))
            yield row


def _joint_summary(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "images": sum(summary.get("images", 0) for summary in summaries),
        "videos": sum(summary.get("videos", 0) for summary in summaries),
        "checksum": " ".join(summary["checksum"] for summary in summaries),
        "date": summaries[0]["date"],
        "new_stops": sorted({stop for summary in summaries for stop in summary["new_stops"]}),
    }


def load_corpora(
    args: argparse.Namespace, encoder: Encoder, output_dir: Path
) -> tuple[Rows | None, dict[str, PackedRows]]:
    """Returns the rows to train on, if the flags name any, and the rows of each source to evaluate on, by its name."""
    for source in (*args.sources, *args.eval_sources):
        check_path(source.path)
        if args.output_dir:
            _check_output_is_outside(source.path, output_dir)
    cache = output_dir / "data"

    eval_subset = args.subset if args.eval_data == args.data else None
    held_out = Selection(args.eval_split, eval_subset, for_evaluation=True)
    evaluation = _corpus_for_each(args.eval_sources, held_out, encoder, args.max_length, cache)
    if not args.sources:
        return None, evaluation

    selection = Selection(args.split, args.subset)
    training: Rows
    if all(source == Source(source.path) for source in args.sources):  # No source has a setting of its own.
        training = Corpus(args.data, encoder, args.max_length, cache, selection)
    else:
        training = Mixture(_corpus_for_each(args.sources, selection, encoder, args.max_length, cache), args.weights)
    for corpus in evaluation.values():
        if _is_trained_on(corpus, training):
            corpus.summary["notes"].append("This is the training data, so nothing is held out. See --eval-data.")
    return training, evaluation


def _is_trained_on(corpus: PackedRows, training: Rows) -> bool:
    if corpus.summary["checksum"] in training.summary["checksum"]:  # A mixture lists its corpora's checksums.
        return True
    # Several paths without settings of their own form one corpus with one checksum, so their files are compared.
    return isinstance(corpus, Corpus) and isinstance(training, Corpus) and set(corpus.stamps) <= set(training.stamps)


def _check_output_is_outside(data_path: str, output_dir: Path) -> None:
    output = output_dir.resolve()
    data_folder = Path(data_path).resolve()
    if not output.is_relative_to(data_folder):
        return
    if not any(is_hidden(name) for name in output.relative_to(data_folder).parts):
        raise ValueError(f"--output-dir lies in {data_path}, so its files would be read as data. Choose one outside.")


def _corpus_for_each(
    sources: Sequence[Source], from_flags: Selection, encoder: Encoder, max_length: int, cache: Path
) -> dict[str, PackedRows]:
    """Returns a corpus for each source, by name. A source's own split and subset win over those `from_flags`."""
    corpus_by_name: dict[str, PackedRows] = {}
    has_data_sets = not all(Path(source.path).is_file() for source in sources)
    for source in sources:
        # A flag for all sources is meant for the data sets among them, and not for single files.
        default = Selection() if has_data_sets and Path(source.path).is_file() else from_flags
        selection = Selection(
            split=source.split or default.split,
            subset=source.subset or default.subset,
            for_evaluation=from_flags.for_evaluation,
        )
        name = _unique_name(source, taken=corpus_by_name)
        source_encoder = encoder.with_columns(source.columns) if source.columns else encoder
        corpus_by_name[name] = Corpus([source.path], source_encoder, max_length, cache, selection)
    return corpus_by_name


def _unique_name(source: Source, taken: Collection[str]) -> str:
    """Returns the source's name or path. If that is taken, its subset, its split or its number is added."""
    name = source.name or source.path
    number = len(taken) + 1
    for candidate in (name, f"{name} ({source.subset or source.split or number})", f"{name} ({number})"):
        if candidate not in taken:
            return candidate
    raise ValueError(f"Two sources are named {name}. Give each a name of its own.")
