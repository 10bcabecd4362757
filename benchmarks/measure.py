"""What the measurements share: real training, its oracle, and timers."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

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

    def __init__(self, workload: Workload, dtype: torch.dtype = torch.float32) -> None:
        torch.manual_seed(0)
        self.workload = workload
        self.dtype = dtype
        self.batch_size = workload.batch_size
        self.model = workload.build().to(dtype)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, foreach=True)
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        if parameters != workload.parameters:
            raise AssertionError(f"{workload.name} has {parameters} parameters")
        self.weights = sum(tensor.numel() for tensor in floats(self.model).values())

    def _forward(self, inputs: Tensor) -> Any:
        if self.dtype == torch.float32 or torch.cpu.get_capabilities().get("avx512_bf16"):
            return self.model(inputs.to(self.dtype) if inputs.is_floating_point() else inputs)
        # Emulated bf16 products would make the step ten times as long.
        widened = {name: tensor.float() for name, tensor in floats(self.model).items()}
        return torch.func.functional_call(self.model, widened, inputs)

    def step(self) -> None:
        inputs, labels = self.workload.batch(self.batch_size)
        self.optimizer.zero_grad(set_to_none=False)
        nn.functional.cross_entropy(self._forward(inputs).float(), labels).backward()
        self.optimizer.step()


def sample(tensors: Iterable[Tensor]) -> Tensor:
    """About a thousand values of each, evenly spread, in float64."""
    flat = (tensor.detach().reshape(-1) for tensor in tensors)
    return torch.cat([values[:: len(values) // 1000 | 1] for values in flat]).double()


class Oracle:
    """The same average in float64, of a sample of every tensor."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = floats(model)
        self.average = sample(self.weights.values())
        self.largest = self.average.abs()
        self.steps = 0

    def update(self, earlier: Mapping[str, Tensor] | None = None) -> None:
        """`earlier` has the pushed values of the tensors that have changed since."""
        self.steps += 1
        self.average.lerp_(sample({**self.weights, **(earlier or {})}.values()), 1 - DECAY)
        self.largest = self.largest.maximum(self.average.abs())

    def check(self, daemon: Daemon, tracker: es.Tracker) -> None:
        served = tracker.snapshot().state_dict()
        stats = daemon.client.stats(tracker.name)
        if (stats.applied, stats.skipped) != (self.steps, 0):
            raise AssertionError(f"{stats.applied} of {self.steps} steps were applied")
        # Each step can round a float32 shadow by half its last place.
        tolerance = (self.steps + 12) * 2**-24 * self.largest + 1e-9
        error = sample(served[name] for name in self.weights) - self.average
        if not (error.abs() <= tolerance).all():
            raise AssertionError("the average is wrong")


def track(
    daemon: Daemon,
    source: nn.Module | dict[str, Tensor],
    transport: Literal["shm", "stream"] = "shm",
    name: str = "benchmark",
) -> es.Tracker:
    schedule, address = es.Constant(DECAY), daemon.client.address
    return es.Tracker(source, name=name, schedule=schedule, address=address, transport=transport)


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
