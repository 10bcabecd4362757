"""Measures the host memory of an average in each thing that it does, beside diffusers'."""

import argparse
import contextlib
import copy
import ctypes
import functools
import gc
import logging
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import ema_sidecar as es
from daemon import start_daemon
from measure import DECAY, Oracle
from memory import held_by, most_held_by, trim
from tables import judged, parse, table

M_MMAP_THRESHOLD = -3
_TENSOR = 1 << 22
_PEAK_ALLOWANCE = 4
_COLUMNS = (
    "training",
    "registration and the first steps",
    "a checkpoint",
    "`use_average()`",
    "`state_dict()`",
    "loading a state",
    "a reader",
    "a bf16 reader",
    "`close()`",
)


@dataclass(frozen=True)
class Case:
    label: str
    dtype: torch.dtype
    target: float  # Bytes a weight while training.
    lends: bool = False
    budget: float | None = None  # The same for --max-memory.


_CASES = (
    Case("copied, bf16", torch.bfloat16, 6.3),
    Case("copied, fp32", torch.float32, 8.3),
    Case("copied, bf16, tight", torch.bfloat16, 6.3, budget=4.3),
    Case("lent, fp32", torch.float32, 8.5, lends=True),
    Case("lent, fp32, tight", torch.float32, 4.3, lends=True, budget=4.3),
)


class Weights(nn.ParameterList):
    """A model that changes at each step, and needs no memory for that."""

    def __init__(self, count: int, dtype: torch.dtype) -> None:
        super().__init__(torch.empty(_TENSOR, dtype=dtype) for _ in range(-(-count // _TENSOR)))
        self.count = len(self) * _TENSOR
        values = torch.randn(_TENSOR)
        for number, parameter in enumerate(self):
            parameter.detach().copy_(values.roll(number))

    def change(self) -> None:
        for parameter in self:
            parameter.detach().mul_(-0.75)


class Meter:
    """Gives bytes for each weight, over what the processes held at first."""

    def __init__(self, weights: Weights, *others: int) -> None:
        trim()
        self._count, self._pids = weights.count, (os.getpid(), *others)
        self._base = held_by(*self._pids)

    def now(self) -> float:
        return (held_by(*self._pids) - self._base) / self._count

    def peak(self, work: Callable[[], object]) -> float:
        gc.collect()
        return (most_held_by(work, *self._pids) - self._base) / self._count


class Run:
    """A tracker with a daemon of its own."""

    def __init__(
        self, stack: contextlib.ExitStack, weights: Weights, case: Case, threads: int
    ) -> None:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        budget = None if case.budget is None else int(case.budget * weights.count)
        self.daemon = stack.enter_context(start_daemon(threads, state, max_memory=budget))
        self.client, self.weights, self.case = self.daemon.client, weights, case
        self.oracle = Oracle(weights)
        self.meter = Meter(weights, self.daemon.pid)

    def start(self) -> None:
        self.tracker = es.Tracker(
            self.weights,
            name="benchmark",
            schedule=es.Constant(DECAY),
            address=self.client.address,
            optimizer="manual" if self.case.lends else None,
        )
        self.train(5)

    def train(self, steps: int = 2) -> None:
        for _ in range(steps):
            self.tracker.fence()
            self.weights.change()
            self.oracle.update()
            self.tracker.push()
        self.tracker.wait()

    def settle(self) -> None:
        """A buffer that is no longer needed goes after a few seconds."""
        stats = self.client.stats("benchmark")
        needed = stats.tracks["default"].bytes * (
            2 if self.case.lends and not stats.in_place else 1
        )
        while self.client.stats("benchmark").bytes_held > needed:
            time.sleep(0.05)
        time.sleep(0.3)

    def checkpoint(self) -> None:
        with ThreadPoolExecutor(1) as pool:
            written = pool.submit(self.client.checkpoint, "benchmark")
            while not written.done():
                self.train(1)
            written.result()

    def use_average(self) -> None:
        with self.tracker.use_average():
            pass

    def read(self, dtype: torch.dtype | None) -> None:
        with self.client.snapshot("benchmark", dtype=dtype):
            self.train()

    def load(self) -> float:
        """Apart from the state that is loaded, which is the caller's as the model is."""
        state = self.tracker.state_dict()
        tensors = state["tracks"]["default"]["tensors"]
        tensors.update({name: tensor.clone() for name, tensor in tensors.items()})
        self.settle()
        peak = self.meter.peak(lambda: self.tracker.load_state_dict(state))
        return peak - sum(tensor.nbytes for tensor in tensors.values()) / self.weights.count


def _sidecar(case: Case, count: int, threads: int) -> list[str]:
    def peak(work: Callable[[], object]) -> float:
        run.settle()
        return run.meter.peak(work)

    def cell(found: float, most: float) -> str:
        return judged(f"{found:.1f}", f"at most {most:.1f}", found <= most)

    with contextlib.ExitStack() as stack:
        run = Run(stack, Weights(count, case.dtype), case, threads)
        peaks = [run.meter.peak(run.start)]
        run.settle()
        steady = run.meter.now()
        peaks += map(peak, (run.checkpoint, run.use_average, run.tracker.state_dict))
        run.oracle.check(run.daemon, run.tracker)
        cells = [cell(one, case.target + _PEAK_ALLOWANCE) for one in (*peaks, run.load())]
        run.train()
        for dtype, more in ((None, 4), (torch.bfloat16, 2)):
            try:
                cells.append(cell(peak(functools.partial(run.read, dtype)), case.target + more))
            except es.LimitReached:
                cells.append("refused")
        cells.append(cell(peak(run.tracker.close), case.target + _PEAK_ALLOWANCE))
    return [case.label, cell(steady, case.target), *cells]


def _diffusers(label: str, dtype: torch.dtype, count: int) -> list[str]:
    from diffusers.training_utils import EMAModel

    weights, made = Weights(count, dtype), []
    parameters, meter = list(weights), Meter(weights)

    def start() -> None:
        made.append(EMAModel(parameters, decay=DECAY))
        made[0].to("cpu", torch.float32)
        for _ in range(5):
            made[0].step(parameters)

    def use_average() -> None:
        made[0].store(parameters)
        made[0].copy_to(parameters)
        made[0].restore(parameters)

    first = meter.peak(start)
    trim()
    found = [meter.now(), first, None, meter.peak(use_average)]
    trim()
    found.append(meter.peak(made[0].state_dict))
    state = copy.deepcopy(made[0].state_dict())
    found += [meter.peak(lambda: made[0].load_state_dict(state)) - 4, None, None, None]
    return [label, *("" if one is None else f"{one:.1f}" for one in found)]


def _large(threads: int) -> str:
    """Two billion weights, in room for one buffer and its slot."""
    weights, gigabytes = Weights(2 * 10**9, torch.bfloat16), 13
    with contextlib.ExitStack() as stack:
        # The slot is the trainer's, and takes the other 2 bytes.
        run = Run(stack, weights, Case("", torch.bfloat16, 0, budget=4.5), threads)

        def job() -> None:
            run.start()
            run.checkpoint()
            run.train()
            run.use_average()
            run.oracle.check(run.daemon, run.tracker)
            run.tracker.close()

        peak = run.meter.peak(job) * weights.count / 1e9
        stats = run.client.stats("benchmark")
    if stats.durable_step != stats.step:
        raise AssertionError("the last step is not durable")
    head = (
        "weights",
        "steps",
        "peak memory",
        "update",
        "the last checkpoint",
        "waits for checkpoints",
    )
    row = (
        f"{weights.count / 1e9:.2f} billion, bf16",
        str(stats.step),
        judged(f"{peak:.2f} GB", f"at most {gigabytes}", peak <= gigabytes),
        f"{stats.last_update_seconds:.2f} s",
        f"{stats.last_checkpoint_seconds:.1f} s",
        f"{stats.checkpoint_wait_seconds:.1f} s in all",
    )
    return table(head, [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=int, default=2 * 10**8)
    parser.add_argument("--large", action="store_true", help="needs 17 GB of free memory")
    arguments = parse(parser)
    logging.getLogger("ema_sidecar").setLevel(logging.ERROR)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)  # A tensor that is freed goes at once.
    if arguments.large:
        print(_large(arguments.threads))
        return
    rows = [_sidecar(case, arguments.weights, arguments.threads) for case in _CASES]
    for name, dtype in ("bf16", torch.bfloat16), ("fp32", torch.float32):
        rows.append(_diffusers(f"diffusers, offloaded, {name}", dtype, arguments.weights))
    print(table(("bytes a weight", *_COLUMNS), rows))


if __name__ == "__main__":
    main()
