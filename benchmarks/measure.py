"""The measurements. Each returns seconds or bytes, and checks what the daemon computed."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor, nn

import ema_sidecar as es
from daemon import Daemon
from workloads import Workload

DECAY = 0.99
# Lending begins with the fourth push, and its memory is first touched then.
WARM_UP_STEPS = 6


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def floats(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that are averaged, with a tied one listed once."""
    everything = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    return {name: tensor for name, tensor in everything.items() if tensor.is_floating_point()}


class Training:
    """A model that takes real steps: forward, backward and the optimizer."""

    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(0)
        self.workload = workload
        self.model = workload.build()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        if parameters != workload.parameters:
            raise AssertionError(f"{workload.name} has {parameters} parameters")
        self.weights = sum(tensor.numel() for tensor in floats(self.model).values())

    def step(self) -> None:
        inputs, labels = self.workload.batch()
        self.optimizer.zero_grad(set_to_none=False)
        nn.functional.cross_entropy(self.model(inputs), labels).backward()
        self.optimizer.step()


class Oracle:
    """The same average in float64."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = floats(model)
        self.averages = {name: tensor.detach().double() for name, tensor in self.weights.items()}
        self.steps = 0

    @torch.no_grad()
    def update(self) -> None:
        self.steps += 1
        for name, average in self.averages.items():
            # In parts, since the mixed types make a temporary copy.
            parts = average.view(-1).split(1 << 18), self.weights[name].view(-1).split(1 << 18)
            for part, weights in zip(*parts, strict=True):
                part.lerp_(weights.double(), 1 - DECAY)

    def check(self, daemon: Daemon, tracker: es.Tracker) -> None:
        served = tracker.snapshot().state_dict()
        stats = daemon.client.stats(tracker.name)
        if (stats.applied, stats.skipped) != (self.steps, 0):
            raise AssertionError(f"{stats.applied} of {self.steps} steps were applied")
        # Each step can round a float32 shadow by half its last place.
        tolerance = (self.steps + 12) * 2**-24
        for name, average in self.averages.items():
            if not torch.allclose(served[name], average.float(), rtol=tolerance, atol=1e-8):
                raise AssertionError(f"the average of {name} is wrong")


def baselines(training: Training, steps: int) -> tuple[list[float], list[float]]:
    """Times, after each real step, an update in process and then the faster plain copy."""
    weights = [tensor.detach() for tensor in floats(training.model).values()]
    shadow = [tensor.clone() for tensor in weights]
    flat_from, flat_to = torch.ones(training.weights), torch.ones(training.weights)
    updates, copies = [], []
    for _ in range(2 + steps):
        training.step()
        updates.append(timed(lambda: torch._foreach_lerp_(shadow, weights, 1 - DECAY)))
        by_tensor = timed(lambda: torch._foreach_copy_(shadow, weights))
        copies.append(min(by_tensor, timed(lambda: flat_to.copy_(flat_from))))
    return updates[2:], copies[2:]


def _track(
    daemon: Daemon, training: Training, transport: Literal["shm", "stream"] = "shm"
) -> es.Tracker:
    return es.Tracker(
        training.model,
        name="benchmark",
        schedule=es.Constant(DECAY),
        address=daemon.client.address,
        transport=transport,
    )


@contextlib.contextmanager
def fence_timer(
    optimizer: torch.optim.Optimizer, attach: Callable[[], object]
) -> Iterator[Callable[[], float]]:
    """Yields what gives the seconds of the last step's fence, which `attach` installs."""
    marks: list[float] = []
    with optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter())):
        attach()
        with optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter())):
            yield lambda: marks[-1] - marks[-2]


def trainer_waits(daemon: Daemon, training: Training, steps: int, *, lend: bool) -> list[float]:
    """Times push() plus the fence from outside, in each real step."""
    optimizer = training.optimizer
    oracle = Oracle(training.model)
    waits = []
    with (
        _track(daemon, training) as tracker,
        fence_timer(optimizer, lambda: tracker.attach(optimizer) if lend else None) as fence,
    ):
        for _ in range(WARM_UP_STEPS + steps):
            training.step()
            # Before the push, so that it gives the daemon no extra time.
            oracle.update()
            waits.append(timed(tracker.push) + fence())
        oracle.check(daemon, tracker)
        capture = daemon.client.stats(tracker.name).capture
        if capture != ("lend" if lend else "copy"):
            raise AssertionError(f"the capture was {capture}")
    return waits[WARM_UP_STEPS:]


def updates_and_bandwidths(
    daemon: Daemon, training: Training, steps: int
) -> tuple[list[float], list[float]]:
    """Takes turns between the daemon's update and the best of four streaming loops.

    Returns the update's seconds, and the loops' bytes a second.
    """
    count = 1 << 27
    a, b, c = torch.ones(count), torch.ones(count), torch.ones(count)
    loops: list[tuple[int, Callable[[], object]]] = [
        (4, a.sum),
        (8, lambda: c.copy_(a)),
        (12, lambda: torch.add(a, b, out=c)),
        (12, lambda: c.lerp_(a, 0.5)),
    ]
    updates, bandwidths = [], []
    with _track(daemon, training) as tracker:
        for _ in range(2 + steps):
            bandwidths.append(max(size * count / timed(loop) for size, loop in loops))
            tracker.push()
            tracker.wait()
            updates.append(daemon.client.stats(tracker.name).last_update_seconds)
    return updates[2:], bandwidths[2:]


def memory(
    daemon: Daemon, training: Training, transport: Literal["shm", "stream"], readers: int
) -> tuple[int, int]:
    """Returns the daemon's memory above its idle base, and the size of a track."""
    base = daemon.memory()
    held = []
    with _track(daemon, training, transport=transport) as tracker:
        for step in range(readers + 3):
            tracker.push()
            if step < readers:
                held.append(tracker.snapshot())
        tracker.wait()
        return daemon.memory() - base, daemon.client.stats(tracker.name).tracks["default"].bytes


def snapshots(daemon: Daemon, training: Training, steps: int) -> tuple[list[float], list[float]]:
    """Times taking a snapshot's state dict, and cloning the model's."""
    taken, cloned = [], []
    with _track(daemon, training) as tracker:
        for _ in range(2 + steps):
            tracker.push()
            tracker.wait()
            taken.append(timed(lambda: daemon.client.snapshot(tracker.name).state_dict()))
            cloned.append(timed(lambda: [t.clone() for t in training.model.state_dict().values()]))
    return taken[2:], cloned[2:]
