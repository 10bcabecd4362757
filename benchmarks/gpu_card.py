"""The GPU that is measured, or the driver's double for a rehearsal."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch

import ema_sidecar as es
from ema_sidecar._torch import _cuda
from measure import timed


class Card:
    device = "cuda"
    is_real = True

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        """Gives back what PyTorch has cached, on the GPU and pinned on the host."""
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()

    def take_peak(self) -> int:
        """The most memory in use since the last call: tensors, contexts, staging, the daemon."""
        free, total = torch.cuda.mem_get_info()
        peak = total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def seconds(self, work: Callable[[], object]) -> float:
        """On the GPU's clock."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(5_000_000)  # Hides the time that launching takes.
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


class Double(Card):
    """The sidecar takes its paths for a GPU while PyTorch computes on the CPU."""

    device = "cpu"
    is_real = False

    @property
    def name(self) -> str:
        return "A rehearsal on the driver's double, whose figures say nothing of a GPU"

    def synchronize(self) -> None:
        pass

    def release(self) -> None:
        pass

    def take_peak(self) -> int:
        return 0

    def seconds(self, work: Callable[[], object]) -> float:
        return timed(work)


@contextlib.contextmanager
def double() -> Iterator[Card]:
    """Daemons that start inside load it too."""
    library = Path(es.__file__).parents[2] / "bin" / "libcuda_double.so"
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, EMA_SIDECAR_LIBCUDA=str(library), EMA_DOUBLE_FOLDER=folder),
        mock.patch.multiple(_cuda, gpu_of=lambda _: 0, current_stream=lambda _: 0),
    ):
        Path(folder, "cpu-kernels").touch()
        yield Double()
        if (violations := Path(folder, "violations")).exists():
            raise AssertionError(violations.read_text())
