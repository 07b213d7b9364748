"""Writes a file or a folder so that it appears whole or not at all, even if the process is killed."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DISK_FULL = "The disk is full"
# A full disk is recognized by its message, because torch and safetensors raise no OSError and torch hides the cause.
_DISK_FULL_ERRORS = re.compile(
    "No space left|quota exceeded|File too large|file write failed|unexpected pos|iostream error"
)


@contextmanager
def writing(folder: Path, partial: Path | None = None) -> Iterator[None]:
    """Turns any library's error for a full disk into one `OSError` that names `folder`.

    In that case the half-written folder `partial` is removed, to free its space.
    """
    try:
        yield
    except Exception as error:
        if not _DISK_FULL_ERRORS.search(str(error)):
            raise
        if partial:
            shutil.rmtree(partial, ignore_errors=True)
        raise OSError(
            f"{DISK_FULL}, or a quota is reached: no space is left to write in {folder}. Finished checkpoints are "
            "whole. Make room, then run the same command with --resume."
        ) from None


def publish(partial: Path, target: Path) -> None:
    """Flushes `partial` to disk and renames it to `target`, replacing whatever had that name."""
    flush(partial)
    if target.is_dir():
        discard(target)
    os.replace(partial, target)
    _fsync(target.parent)


def flush(path: Path) -> None:
    """Flushes a file, or a folder and everything in it, to disk."""
    for entry in [*path.rglob("*"), path]:
        _fsync(entry)


def discard(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a half-deleted folder is never taken for a whole one."""
    renamed = folder.with_name(f"{folder.name}.discarded")
    shutil.rmtree(renamed, ignore_errors=True)
    os.replace(folder, renamed)
    shutil.rmtree(renamed)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
