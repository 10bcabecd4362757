"""The sidecar beside the peers and the memory's limit, on one model. Figures are raw seconds."""

import contextlib
import mmap
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

import ema_sidecar as es
import peers
from daemon import Daemon, start_daemon
from measure import WARM_UP_STEPS, Oracle, Training, fence_timer, floats, timed, track

Figures = dict[str, Any]

_EVALUATOR = """
import sys, torch, ema_sidecar as es
torch.set_num_threads(1)
client, total = es.Client(sys.argv[1]), 0.0
print(flush=True)
for snapshot in client.watch("benchmark"):
    with snapshot:
        total += sum(float(tensor.sum()) for tensor in snapshot.state_dict().values())
"""


def _in_huge_pages(count: int) -> torch.Tensor:
    memory = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may have none.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).fill_(1)


class Bandwidth:
    """The best of four streaming loops, over arrays far larger than any cache."""

    def __init__(self) -> None:
        self.count = 1 << 26
        a, b, c = (_in_huge_pages(self.count) for _ in range(3))
        self.loops: list[tuple[int, Callable[[], object]]] = [
            (4, a.sum),
            (8, lambda: c.copy_(a)),
            (12, lambda: torch.add(a, b, out=c)),
            (12, lambda: c.lerp_(a, 0.5)),
        ]

    def __call__(self) -> float:
        return max(size * self.count / timed(loop) for size, loop in self.loops)


def _buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: t.clone() for name, t in model.named_buffers() if t.is_floating_point()}


@contextlib.contextmanager
def _stepping(
    daemon: Daemon, training: Training, *, lend: bool
) -> Iterator[tuple[Callable[[], float], Any]]:
    """Yields what takes a real step and returns its wait, and the tracker. Then checks them."""
    optimizer, oracle = training.optimizer, Oracle(training.model)
    with (
        track(daemon, training.model) as tracker,
        fence_timer(optimizer, lambda: tracker.attach(optimizer) if lend else None) as fence,
    ):

        def step() -> float:
            pushed = timed(tracker.push)
            training.step()
            return pushed + fence()

        # The oracle sees the weights after the fence, just before the optimizer changes them. So it
        # neither gives the daemon more time, nor brings them into the cache for the push.
        def before_change(*_: object) -> None:
            oracle.update(pushed_buffers)
            pushed_buffers.update(_buffers(training.model))

        pushed_buffers = _buffers(training.model)  # The forward pass changes them.

        with optimizer.register_step_pre_hook(before_change):
            yield step, tracker
        oracle.check(daemon, tracker)
        expected = "lend" if lend and training.workload.can_be_lent else "copy"
        if (capture := daemon.client.stats(tracker.name).capture) != expected:
            raise AssertionError(f"the capture was {capture}")


def lending(training: Training, threads: int, count: int) -> list[float]:
    with start_daemon(threads) as daemon, _stepping(daemon, training, lend=True) as (step, _):
        return [step() for _ in range(WARM_UP_STEPS + count)][WARM_UP_STEPS:]


def beside_evaluators(training: Training, threads: int, count: int) -> list[float]:
    """The waits when lending, while eight processes read every version that they can get."""
    with start_daemon(threads) as daemon, contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", _EVALUATOR, daemon.client.address]
        readers = [
            stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)) for _ in range(8)
        ]
        for reader in readers:
            stack.callback(reader.kill)
        for reader in readers:
            assert reader.stdout is not None
            reader.stdout.readline()
        with _stepping(daemon, training, lend=True) as (step, _):
            waits = [step() for _ in range(WARM_UP_STEPS + count)]
        if any(reader.wait() for reader in readers):
            raise AssertionError("an evaluator failed")
    return waits[WARM_UP_STEPS:]


def _in_turns(rounds: int, **measures: Callable[[], float]) -> Figures:
    """So that a slow spell of the machine hits all alike. The first two rounds are left out."""
    found = [{name: measure() for name, measure in measures.items()} for _ in range(2 + rounds)]
    return {name: [one[name] for one in found[2:]] for name in measures}


def copying(training: Training, peer: peers.Setting, threads: int, steps: int) -> Figures:
    """The wait when copying, the faster of two plain copies, and the peer's update."""
    weights = [tensor.detach() for tensor in floats(training.model).values()]
    flat_from, flat_to = (torch.ones(training.weights, dtype=training.dtype) for _ in range(2))
    parts = flat_to.split([tensor.numel() for tensor in weights])
    copies = [part.view_as(tensor) for part, tensor in zip(parts, weights, strict=True)]
    update = peer(training.model).update

    def plain_copy() -> float:
        by_tensor = timed(lambda: torch._foreach_copy_(copies, weights))
        return min(by_tensor, timed(lambda: flat_to.copy_(flat_from)))

    with start_daemon(threads) as daemon, _stepping(daemon, training, lend=False) as (step, _):
        return _in_turns(
            steps, plain_copy=plain_copy, peer_beside_copying=lambda: timed(update), copying=step
        )


def serving(training: Training, peer: peers.Setting, threads: int, steps: int) -> Figures:
    """The daemon's update and a reader's calls, each with its baselines."""
    with start_daemon(threads) as daemon, track(daemon, training.model) as tracker:

        def update() -> float:
            tracker.push()
            tracker.wait()
            return daemon.client.stats(tracker.name).last_update_seconds

        figures = _in_turns(
            2 * steps,
            bandwidth=Bandwidth(),
            update=update,
            peer_beside_update=partial(timed, peer(training.model).update),
        )
        if training.dtype == torch.float32:
            figures |= _reading(training.model, partial(daemon.client.snapshot, tracker.name))
    return figures


def _reading(model: torch.nn.Module, take: Callable[[], es.Snapshot]) -> Figures:
    clones = {key: tensor.clone() for key, tensor in model.state_dict().items()}

    def load_into() -> float:
        with take() as snapshot:
            return timed(lambda: snapshot.load_into(model))

    return _in_turns(
        3,
        snapshot=lambda: timed(take),
        state_dict=lambda: timed(lambda: take().state_dict()),
        clone=lambda: timed(lambda: [tensor.clone() for tensor in model.state_dict().values()]),
        load_into=load_into,
        load_state_dict=lambda: timed(lambda: _copy_into(model, clones)),
    )


@torch.no_grad()
def _copy_into(model: torch.nn.Module, state: dict[str, torch.Tensor]) -> None:
    for name, tensor in floats(model).items():
        tensor.copy_(state[name])


def compare(training: Training, threads: int, steps: int) -> Figures:
    found = list(peers.updates(training.model, steps))
    fastest, setting, _ = min(found, key=lambda peer: median(peer[2]))
    peer = peers.PEERS[fastest][setting]
    return {
        "weights": training.weights,
        "bytes_a_weight": 8 + training.dtype.itemsize,
        "peers": {name: seconds for name, _, seconds in found},
        "fastest_peer": [fastest, setting],
        "lending": lending(training, threads, training.workload.waits),
        **copying(training, peer, threads, steps),
        **serving(training, peer, threads, steps),
    }


def whole_steps(
    training: Training,
    peer: peers.Setting | None,
    threads: int,
    daemon_threads: int,
    *,
    batch_size: int,
    rounds: int,
) -> Figures:
    """Takes turns between a step with the sidecar, and one with `peer` or else with no average.

    A step begins with the push, and so has the daemon's whole update in it.
    """
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    oracle, ours, theirs = Oracle(training.model), [], []
    with start_daemon(daemon_threads) as daemon, track(daemon, training.model) as tracker:
        tracker.attach(training.optimizer)

        def with_sidecar() -> float:
            oracle.update()
            return timed(tracker.push) + timed(training.step)

        training.batch_size = training.workload.batch_size
        for _ in range(WARM_UP_STEPS):
            with_sidecar()
        training.batch_size = batch_size
        with_sidecar()
        # Only now, since a second user of the weights' memory would keep them from being lent.
        update = peer(training.model).update if peer else lambda: None
        update()
        for turn in range(2 * rounds):
            if turn % 4 in (0, 3):
                ours.append(with_sidecar())
            else:
                theirs.append(timed(update) + timed(training.step))
        oracle.check(daemon, tracker)
        if daemon.client.stats(tracker.name).capture != "lend":
            raise AssertionError("the weights were not lent")
    torch.set_num_threads(threads_before)
    return {"sidecar": ours, "baseline": theirs}
