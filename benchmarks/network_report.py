"""Measures the size of deltas, and the speed of streams beside gRPC's own."""

import argparse
import contextlib
import functools
import inspect
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import ema_sidecar as es
import measure
from daemon import Daemon, start_daemon
from tables import Row, conditions, judged, parse, row, table, times
from workloads import WORKLOADS

NAME = "benchmark"
BIN = Path(__file__).parent.parent / "build" / "release" / "bin"
SCHEDULE = es.Constant(measure.DECAY)
FINE_TUNING_STEPS = 30


@contextlib.contextmanager
def bare_stream(direction: str, size: int) -> Iterator[Callable[[], float]]:
    """Yields what streams once, and returns the seconds."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [BIN / "bare_stream", "serve", str(size)], stdout=pipe, text=True
    ) as server:
        try:
            assert server.stdout is not None
            command = [
                str(BIN / "bare_stream"),
                direction,
                str(size),
                server.stdout.readline().strip(),
            ]
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as client:

                def once() -> float:
                    assert client.stdout is not None
                    print(file=client.stdin, flush=True)
                    return float(client.stdout.readline())

                yield once
        finally:
            server.terminate()


def stream_rows(daemon: Daemon, steps: int) -> Iterator[Row]:
    model = WORKLOADS["gpt2"].build()
    size = sum(tensor.nbytes for tensor in measure.floats(model).values())
    oracle = measure.Oracle(model)
    with es.Tracker(model, name=NAME, schedule=SCHEDULE, address=daemon.client.address) as tracker:

        def push() -> float:
            oracle.update()
            tracker.push()
            return measure.timed(tracker.wait)

        def pull() -> float:
            kept = []
            return measure.timed(lambda: kept.append(daemon.client.snapshot(NAME)))

        for direction, ours in (("push", push), ("pull", pull), ("keep", pull)):
            with bare_stream(direction, size) as theirs:
                own, bare = zip(*[(ours(), theirs()) for _ in range(2 + steps)][2:], strict=True)
            ratio = median(bare) / median(own)
            where = " into new memory" if direction == "keep" else ""
            yield (
                f"`stream`, {ours.__name__}",
                f"{times(list(own))}, {size / median(own) / 1e9:.2f} GB/s",
                f"a bare stream{where}, {times(list(bare))}",
                judged(f"{ratio:.0%}", "at least 80%", ratio >= 0.8),
            )
        oracle.check(daemon, tracker)


def deltas(
    daemon: Daemon, model: torch.nn.Module, steps: int, step: Callable[[], object]
) -> tuple[list[float], list[float], list[float]]:
    """For each push: its share of the full bytes, that of weights that changed, and its time."""
    weights = list(measure.floats(model).values())
    size, count = sum(w.nbytes for w in weights), sum(w.numel() for w in weights)
    shares, changes, seconds = [], [], []
    address = daemon.client.address
    with (
        es.Tracker(
            model, name="delta", schedule=SCHEDULE, address=address, transport="delta"
        ) as ours,
        es.Tracker(model, name="full", schedule=SCHEDULE, address=address) as full,
    ):
        for _ in range(steps):
            before = [w.detach().clone() for w in weights]
            step()
            changes.append(
                sum(int(w.ne(b).sum()) for w, b in zip(weights, before, strict=True)) / count
            )
            ours.push()
            seconds.append(measure.timed(ours.wait))
            shares.append(daemon.client.stats("delta").last_push_bytes / size)
            full.push()
            full.wait()
        torch.testing.assert_close(
            ours.snapshot().state_dict(), full.snapshot().state_dict(), rtol=0, atol=0
        )
    daemon.client.delete("delta")
    daemon.client.delete("full")
    return shares, changes, seconds


def synthetic_rows(daemon: Daemon) -> Iterator[Row]:
    model = WORKLOADS["gpt2"].build().bfloat16()
    for chance, most in ((0.01, 0.03), (1, 1.01)):

        def step(chance: float = chance) -> None:
            for tensor in model.parameters():
                tensor.data.view(torch.int16).bitwise_xor_(torch.rand(tensor.shape) < chance)

        shares, _, seconds = deltas(daemon, model, 3, step)
        yield (
            f"`delta`, {chance:.0%} changed",
            times(seconds),
            "the full bytes",
            judged(f"{max(shares):.2%}", f"at most {most:.0%}", max(shares) <= most),
        )


def fine_tune(
    model: Any, optimizer: torch.optim.Optimizer, batches: Iterator[torch.Tensor]
) -> None:
    batch = next(batches).view(2, -1)
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    optimizer.step()


def fine_tuning_rows(daemon: Daemon) -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    source = "distilbert/distilgpt2"
    text = inspect.getsource(argparse)
    tokens = transformers.AutoTokenizer.from_pretrained(source)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    for rate in (1e-6, 1e-5):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.bfloat16
        ).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        step = functools.partial(fine_tune, model, optimizer, iter(tokens.split(128)))
        shares, changes, seconds = deltas(daemon, model, FINE_TUNING_STEPS, step)
        yield (
            f"`delta`, distilgpt2 at a rate of {rate:g}: {median(changes):.2%} changed",
            times(seconds),
            "the full bytes",
            f"{median(shares):.2%} ({min(shares):.2%} to {max(shares):.2%})",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["streams", "deltas", "fine-tuning"], action="append")
    arguments = parse(parser)
    parts: dict[str, Callable[[Daemon], Iterator[Row]]] = {
        "streams": lambda daemon: stream_rows(daemon, arguments.steps),
        "deltas": synthetic_rows,
        "fine-tuning": fine_tuning_rows,
    }
    print(f"{conditions(arguments)}\n")
    print(table(["over loopback", "sidecar", "baseline", "ratio"]))
    for part in arguments.only or parts:
        with start_daemon(arguments.threads, tcp=True) as daemon:
            for cells in parts[part](daemon):
                print(row(cells), flush=True)


if __name__ == "__main__":
    main()
