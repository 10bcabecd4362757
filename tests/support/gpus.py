"""A real GPU and the driver's double (tests/support/cuda_double), behind the same few methods."""

import contextlib
import ctypes
import os
import weakref
from pathlib import Path
from unittest import mock

import torch

import ema_sidecar as es
from ema_sidecar._torch import _cuda
from harness import Daemon, short_folder, wait_until

# From the package's own build, since Python cannot load one that has sanitizers.
DOUBLE = Path(es.__file__).parents[2] / "bin" / "libcuda_double.so"
BLOCK = 2 << 20


def extent(tensor):
    """The elements from its first to its last."""
    spans = ((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(spans) if tensor.numel() else 0


class Real:
    device = "cuda"

    def __init__(self):
        self.daemon = Daemon("--no-checkpoints").start()

    def capture_for(self, shadow_device):
        return "lend"

    def empty(self, like, offset=0):
        """A GPU tensor with the layout of `like`, `offset` elements into its storage."""
        flat = torch.empty(offset + extent(like), dtype=like.dtype, device="cuda")
        return flat.as_strided(like.shape, like.stride(), offset)

    def write(self, tensor, values):
        """Queues a write on the current stream, and does not wait for it."""
        with torch.no_grad():
            tensor.copy_(values.contiguous().pin_memory(), non_blocking=True)

    def other_stream(self):
        torch.cuda.synchronize()
        return torch.cuda.stream(torch.cuda.Stream())

    @contextlib.contextmanager
    def busy(self):
        """Work queued inside starts late. It fails if the block has waited for the GPU."""
        torch.cuda._sleep(1_000_000_000)
        awake = torch.cuda.Event()
        awake.record()
        yield
        assert not awake.query(), "something waited for the GPU"


class Double:
    """Its tensors are CPU tensors over GPU addresses, which the package is told are on a GPU."""

    device = "cpu"

    def __init__(self, folder):
        self.folder = folder
        self.library = ctypes.CDLL(str(DOUBLE))
        self.library.cuInit(0)
        self.stream = 0
        self.blocks = weakref.WeakValueDictionary()
        self._newest = {}

    def call(self, symbol, *arguments, gpu=0):
        context = ctypes.c_void_p()
        self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
        self.library.cuCtxPushCurrent_v2(context)
        words = [ctypes.c_void_p(a) if isinstance(a, int) else a for a in arguments]
        result = getattr(self.library, symbol)(*words)
        self.library.cuCtxPopCurrent_v2(ctypes.byref(context))
        assert result == 0, symbol

    def gpu_of(self, tensor):
        for address, block in self.blocks.items():
            if address <= tensor.data_ptr() < address + len(block):
                return block.gpu
        return -1

    def _allocate(self, size, gpu):
        address = ctypes.c_void_p()
        self.call("cuMemAlloc_v2", ctypes.byref(address), size, gpu=gpu)
        block = type("Block", (ctypes.c_char * size,), {}).from_address(address.value)
        block.gpu = gpu
        block.free = weakref.finalize(block, self.call, "cuMemFree_v2", address.value, gpu=gpu)
        block.free.atexit = False
        self.blocks[address.value] = block
        return block

    def empty(self, like, offset=0, gpu=0, alone=False):
        """Like PyTorch, it cuts tensors from blocks, which live while any of their tensors does."""
        count = offset + max(extent(like), 1)
        size = -(-count * like.dtype.itemsize // 512) * 512
        block = None if alone else self._newest.get(gpu, lambda: None)()
        if block is None or block.used + size > len(block):
            block = self._allocate(-(-size // BLOCK) * BLOCK, gpu)
            block.used = 0
            if not alone:
                self._newest[gpu] = weakref.ref(block)
        flat = torch.frombuffer(block, dtype=like.dtype, count=count, offset=block.used)
        block.used += size
        return flat.as_strided(like.shape, like.stride(), offset)

    def write(self, tensor, values):
        image = torch.zeros(extent(tensor), dtype=tensor.dtype)
        image.as_strided(tensor.shape, tensor.stride()).copy_(values)
        if image.numel():
            gpu = self.gpu_of(tensor)
            places = tensor.data_ptr(), image.data_ptr()
            self.call("ema_double_write", *places, image.nbytes, self.stream, gpu=gpu)
        torch.autograd.graph.increment_version(tensor)

    @contextlib.contextmanager
    def other_stream(self):
        stream = ctypes.c_void_p()
        self.call("cuStreamCreate", ctypes.byref(stream), 1)
        self.stream = stream.value
        yield
        self.stream = 0

    @contextlib.contextmanager
    def busy(self):
        """Work queued inside starts only afterwards, so a block that waits for it never ends."""
        with self.fault("busy"):
            self.call("ema_double_block", self.stream, b"busy")
            yield

    @contextlib.contextmanager
    def fault(self, name, daemon=None, content=""):
        """One of the faults in double.h, in this process or in a daemon."""
        file = (self.folder if daemon is None else daemon.folder) / name
        file.write_text(content)
        try:
            yield
        finally:
            file.unlink()

    @contextlib.contextmanager
    def capturing(self):
        self.call("ema_double_capture", self.stream, 1)
        yield
        self.call("ema_double_capture", self.stream, 0)

    @contextlib.contextmanager
    def cpu_kernels(self):
        """Every CPU tensor passes for one on a GPU, so that real training code can run."""
        with (
            self.fault("cpu-kernels"),
            mock.patch.dict(os.environ, EMA_SIDECAR_LIBCUDA=str(DOUBLE)),
            mock.patch.multiple(_cuda, gpu_of=lambda _: 0, current_stream=lambda _: 0),
        ):
            yield self

    def capture_for(self, shadow_device):
        """Under `cpu_kernels`, weights have no IPC handles for a shadow on the GPU."""
        return "lend" if shadow_device == "cpu" else "copy"

    def copies(self):
        """The sizes of the copies to the host that have begun under the fault "copies"."""
        return [int(line) for line in (self.folder / "copies").read_text().splitlines()]

    def allocated(self):
        """The GPU bytes that this process holds beyond its tensors."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        own = sum(len(block) for block in self.blocks.values() if block.gpu == 0)
        return total.value - free.value - own


class DoubleDaemon(Daemon):
    def __init__(self, *flags, gpus="01", **options):
        super().__init__(*flags, **options)
        self.environment = {
            "EMA_SIDECAR_LIBCUDA": str(DOUBLE),
            "EMA_DOUBLE_FOLDER": str(self.folder),
            "EMA_DOUBLE_GPUS": gpus,
        }

    def imports(self, pid=None):
        """How many of a process's GPU allocations it has mapped."""
        return self.mappings.count(f"memfd:ema-double-{pid or os.getpid()} ")

    def allocated(self):
        lines = (line for line in self.mappings.splitlines() if f"-{self.process.pid} " in line)
        ranges = (line.split()[0].split("-") for line in lines)
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    def close(self):
        broken = violations(self.folder)
        super().close()
        assert not broken


def violations(folder):
    """Takes the rules that the double has seen broken."""
    file = Path(folder, "violations")
    text = file.read_text() if file.exists() else ""
    file.unlink(missing_ok=True)
    return text


def stalled_in(daemon):
    wait_until((daemon.folder / "stalled").exists)


def start_double():
    """In this process. It reads its folder once."""
    folder = short_folder()
    os.environ.update(EMA_DOUBLE_FOLDER=str(folder), EMA_DOUBLE_GPUS="01")
    return Double(folder)


class Weights:
    """Tensors on a GPU, and the values that they have been given, for the oracle."""

    def __init__(self, gpu, values=None, **placing):
        self.gpu = gpu
        self.random = torch.Generator().manual_seed(0)
        self.values = values or {"big": torch.zeros(96, 100), "small": torch.zeros(7)}
        self.tensors = {name: gpu.empty(like, **placing) for name, like in self.values.items()}
        self.step()

    def set(self, name, values):
        self.values[name].copy_(values)
        if self.tensors[name] is not self.values[name]:
            self.gpu.write(self.tensors[name], self.values[name])

    def step(self):
        for name, old in self.values.items():
            kind = torch.complex64 if old.is_complex() else torch.float32
            values = torch.randn(old.shape, dtype=kind, generator=self.random)
            exact = not old.is_floating_point() and not old.is_complex()
            self.set(name, values.mul(50).round().clamp(0) if exact else values)

    def run(self, steps, tracker, oracle=None):
        for _ in range(steps):
            tracker.fence()
            self.step()
            tracker.push()
            if oracle is not None:
                oracle.update(tracker.step)
