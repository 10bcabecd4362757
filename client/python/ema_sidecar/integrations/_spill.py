"""Gives a framework a whole model to save, which is on the disk and not in memory."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ema_sidecar.integrations._saved import check_range

# How much is cast at a time, in elements.
_SLICE = 2**20
# Pages that the framework has read are given back this often.
_RELEASE_SECONDS = 0.002


@contextlib.contextmanager
def spilled(
    dtypes: Mapping[str, torch.dtype], fetch: Callable[[str], Tensor], folder: Path
) -> Iterator[dict[str, Tensor]]:
    """Yields the tensors of these names and dtypes, over a file in `folder` that has no name.

    They are ordinary tensors, so whatever the framework does with them before it writes works.
    """
    if not dtypes:
        yield {}
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        places = {}
        for name, dtype in dtypes.items():
            whole = fetch(name).detach()
            places[name] = file.tell(), whole.shape
            for some in whole.reshape(-1).split(_SLICE):
                check_range(name, some, dtype)
                file.write(some.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
            del whole, some
            file.write(bytes(mmap.PAGESIZE - file.tell() % mmap.PAGESIZE))
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)

    def mapped(name: str) -> Tensor:
        offset, shape = places[name]
        flat = torch.frombuffer(memory, dtype=dtypes[name], count=shape.numel() or 1, offset=offset)
        return flat[: shape.numel()].view(shape)

    def release() -> None:
        while not done.wait(_RELEASE_SECONDS):
            memory.madvise(mmap.MADV_DONTNEED)

    done, thread = threading.Event(), threading.Thread(target=release, name="ema-sidecar-export")
    thread.start()
    try:
        yield {name: mapped(name) for name in dtypes}
    finally:
        done.set()
        thread.join()
