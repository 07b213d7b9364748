"""Several sources of training data as one, and the data that the flags describe."""

import argparse
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.packing import Corpus, PackedRows, Rows
from deepspeed_alst.corpus.sources import Selection, check_path, is_hidden
from deepspeed_alst.flags import Source


class Mixture(Rows):
    """The rows of all `parts`, numbered through. With `weights`, each part gets that share of the tokens."""

    def __init__(self, parts: Mapping[str, PackedRows], weights: Sequence[float] | None) -> None:
        self.parts, self._corpora = parts, list(parts.values())
        self._first_rows = np.cumsum([0, *map(len, self._corpora)])
        self.row_tokens = np.concatenate([corpus.row_tokens for corpus in self._corpora])
        self.images, self.longest = self._corpora[0].images, max(corpus.longest for corpus in self._corpora)
        sizes = np.array([corpus.row_tokens.sum() for corpus in self._corpora])
        self._is_weighted = weights is not None
        self._shares = sizes / sizes.sum() if weights is None else np.array(weights) / sum(weights)
        self._repeats = self._shares * sizes.sum() / sizes  # in an epoch, which has as many tokens as all parts

        summaries = [corpus.summary for corpus in self._corpora]
        self.summary: dict[str, Any] = {
            key: sum(each.get(key, 0) for each in summaries) for key in ("images", "videos")
        }
        self.summary["checksum"] = " ".join(each["checksum"] for each in summaries)
        self.summary["date"] = summaries[0]["date"]
        self.summary["new_stops"] = sorted({stop for each in summaries for stop in each["new_stops"]})

    def __len__(self) -> int:
        """Returns the rows of an epoch."""
        return round(float(self._repeats @ np.diff(self._first_rows)))

    def order(self, seed: int, start: int) -> Iterator[int]:
        if not self._is_weighted:
            return super().order(seed, start)
        return itertools.islice(self._weighted_order(seed), start, None)

    def describe(self) -> str:
        return "\n".join(f"{name}: {corpus.describe()}" for name, corpus in self.parts.items())

    def describe_shares(self, epochs: float | None = None) -> str:
        """Says how often each source repeats in a run of so many `epochs`, or else in one."""
        lines = [
            f"Each source's share of the tokens, and the passes over it in {'this run' if epochs else 'an epoch'}:"
        ]
        for name, share, repeats in zip(self.parts, self._shares, self._repeats, strict=True):
            lines.append(f"  {share:>6.1%} {repeats * (epochs or 1):>8,.2f}  {name}")
        return "\n".join(lines)

    def largest_image(self) -> dict[str, Any]:
        return max(self._corpora, key=lambda corpus: corpus.largest_image_tokens).largest_image()

    def locate(self, row: int) -> tuple[PackedRows, np.ndarray]:
        part = int(np.searchsorted(self._first_rows, row, "right")) - 1
        return self._corpora[part].locate(row - self._first_rows[part])

    def _weighted_order(self, seed: int) -> Iterator[int]:
        """Rows differ in length. So the next comes from the part that is furthest behind its share of the tokens."""
        orders = [corpus.order(hash((seed, part)) % 2**63, 0) for part, corpus in enumerate(self._corpora)]
        queue = [(0.0, part) for part in range(len(orders))]
        while True:
            progress, part = queue[0]
            row = int(self._first_rows[part]) + next(orders[part])
            heapq.heapreplace(queue, (progress + self.row_tokens[row] / self._shares[part], part))
            yield row


def corpora(args: argparse.Namespace, encoder: Encoder, output_dir: Path) -> tuple[Rows | None, dict[str, PackedRows]]:
    """Returns the rows to train on, if the flags name any, and those of each source to evaluate on."""
    output = output_dir.resolve()
    for source in (*args.sources, *args.eval_sources):
        check_path(source.path)
        folder = Path(source.path).resolve()
        is_inside = output.is_relative_to(folder) and not any(map(is_hidden, output.relative_to(folder).parts))
        if args.output_dir and is_inside:
            raise ValueError(
                f"--output-dir lies in {source.path}, so its files would be read as data. Choose one outside."
            )

    def read_each(sources: Sequence[Source], common: Selection) -> dict[str, PackedRows]:
        parts: dict[str, PackedRows] = {}
        has_only_files = all(Path(source.path).is_file() for source in sources)
        for source in sources:
            # A flag for all sources is meant for the data sets among them.
            shared = common if has_only_files or not Path(source.path).is_file() else Selection()
            selection = Selection(source.split or shared.split, source.subset or shared.subset, common.for_evaluation)
            plain = source.name or source.path
            names = plain, f"{plain} ({source.subset or source.split or len(parts) + 1})", f"{plain} ({len(parts) + 1})"
            if (name := next((each for each in names if each not in parts), None)) is None:
                raise ValueError(f"Two sources are named {plain}. Give each a name of its own.")
            own_encoder = encoder.with_columns(source.columns) if source.columns else encoder
            parts[name] = Corpus([source.path], own_encoder, args.max_length, output_dir / "data", selection)
        return parts

    held_out = Selection(args.eval_split, args.subset if args.eval_data == args.data else None, for_evaluation=True)
    evaluation, selection = read_each(args.eval_sources, held_out), Selection(args.split, args.subset)
    if not args.sources:
        return None, evaluation
    training: Rows
    if all(source == Source(source.path) for source in args.sources):
        training = Corpus(args.data, encoder, args.max_length, output_dir / "data", selection)
    else:
        training = Mixture(read_each(args.sources, selection), args.weights)
    for corpus in evaluation.values():
        if corpus.summary["checksum"] in training.summary["checksum"]:
            corpus.summary["notes"].append("This is the training data, so nothing is held out. See --eval-data.")
    return training, evaluation
