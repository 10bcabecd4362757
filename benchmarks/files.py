"""Plain reads of files, as a baseline."""

import os
from pathlib import Path


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(files: list[Path], into_new_memory: bool) -> None:
    block = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            if into_new_memory:
                file.readall()
            while file.readinto(block):
                pass
