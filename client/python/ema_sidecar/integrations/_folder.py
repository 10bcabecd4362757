"""Makes the files of an export appear only when all of them have been written."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from ema_sidecar._errors import InvalidArgument


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a place to write to, whose files go to `folder` unless there is an exception.

    A new folder appears at once. In one that exists, files of other names stay, apart from the
    weights of an earlier export.
    """
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise InvalidArgument(f"{folder} is a file; name a folder")
    # A rename cannot cross file systems, and a folder that exists may be a mount point.
    hidden = (folder if folder.exists() else folder.parent) / f".export-{uuid.uuid4().hex}"
    stage = hidden / folder.name
    try:
        stage.mkdir(parents=True)
        # PEFT adds to a model card that is there.
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(folder / "README.md", stage / "README.md")
        yield stage
        for path in stage.rglob("*"):
            _sync(path)
        with contextlib.suppress(OSError):  # It is there, or another rank has just made it.
            if not folder.exists():
                stage.rename(folder)
        if stage.exists():
            _merge(stage, folder)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _merge(stage: Path, folder: Path) -> None:
    names = {path.name for path in stage.iterdir()}
    for name in names:
        if (stage / name).is_dir() and (folder / name).is_dir():
            _merge(stage / name, folder / name)
        else:
            (stage / name).replace(folder / name)
    # Left in place, an earlier whole file would be loaded instead of new shards, or the reverse.
    wholes = set(map(_whole_file, names))
    for path in folder.iterdir():
        if path.name not in names and _whole_file(path.name) in wholes:
            path.unlink()


def _whole_file(name: str) -> str:
    """For a shard or an index, the name that the weights would have in a single file."""
    name = re.sub(r"-\d{5}-of-\d{5}(?=\.)", "", name)
    return re.sub(r"(\.safetensors|\.bin)\.index(\..+)?\.json$", r"\2\1", name)
