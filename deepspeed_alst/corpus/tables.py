"""This module reads the rows of Arrow tables through `datasets`, and undoes what storing them in a table changed."""

import glob
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from deepspeed_alst.corpus.limits import parse_json
from deepspeed_alst.corpus.records import Record, file_type

_ROWS_PER_READ = 32


def import_datasets(needed_for: str) -> Any:
    """Returns the optional `datasets` module. If it is missing, the error starts with `needed_for`."""
    try:
        return importlib.import_module("datasets")
    except ImportError:
        raise ValueError(f"{needed_for}: reading it needs the `datasets` package. Install it with pip.") from None


def stream_table(path: Path) -> Any:
    """Opens a Parquet or Arrow file as a streaming data set."""
    datasets = import_datasets(str(path))
    builder = file_type(path).removeprefix(".")
    return datasets.load_dataset(builder, data_files=glob.escape(str(path)), split="train", streaming=True)


def dataset_records(name: str, load: Callable[[], Any]) -> Iterator[Record]:
    """Yields the rows of the data set that `load()` returns. An error in loading or reading it is given its `name`."""
    import_datasets(name)  # A missing package must not be reported as a broken file below.
    number = 0
    try:
        for number, (row, size) in enumerate(_table_rows(load()), start=1):
            yield Record(f"{name}, row {number}", row, size)
    except (OSError, ValueError) as error:
        raise ValueError(f"{name}, after row {number}: cannot read on ({error}). Is the file whole?") from None


def _table_rows(dataset: Any) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each row of a data set, with an estimate of its size in bytes."""
    for table in dataset.with_format("arrow").iter(_ROWS_PER_READ):
        arrow_types = {column.name: column.type for column in table.schema}
        mean_size = table.nbytes // max(len(table), 1)
        for row in table.to_pylist():
            yield {name: _original_value(value, arrow_types[name]) for name, value in row.items()}, mean_size


def _original_value(value: Any, arrow_type: Any) -> Any:
    """Returns a cell as it was before it was stored.

    A table gives each object the keys of all other objects in its column, with null values. Those keys are dropped.
    """
    if isinstance(value, dict):
        return {
            key: _original_value(item, arrow_type.field(key).type) for key, item in value.items() if item is not None
        }
    if isinstance(value, list) and value:
        if isinstance(value[0], tuple):  # Arrow returns a map as a list of pairs.
            return {key: _original_value(item, arrow_type.item_type) for key, item in value}
        if isinstance(value[0], int | float):  # Token ids need no change, and there are many of them.
            return value
        return [_original_value(item, arrow_type.value_type) for item in value]
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return parse_json(value)
    return value
