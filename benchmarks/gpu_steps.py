"""Times whole training steps on a GPU, with each way to keep an average and with none."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import mean, variance

import torch
from torch import nn

import ema_sidecar as es
from daemon import Daemon, start_daemon
from gpu_card import Card
from gpu_oracle import Oracle
from measure import DECAY, WARM_UP_STEPS, timed
from memory import resident, trim
from workloads import Gpt2

# A slow update holds the trainer up only once both staging slots are taken.
LEAD_IN_STEPS = 3


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    words: int
    length: int  # Of a sequence, in tokens.
    sequences: tuple[int, ...] = (32, 8, 2)  # In each kind of step.


class Training:
    """A language model under fused AdamW. With fp32 weights, it computes under bf16 autocast."""

    def __init__(self, card: Card, size: Size, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.card = card
        with torch.device(card.device):
            self.model = Gpt2(size.width, size.layers, size.words).to(dtype)
            self.tokens = torch.randint(size.words, (max(size.sequences), size.length))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.weights = {name: p.detach() for name, p in self.model.named_parameters()}

    def step(self, sequences: int, update: Callable[[], object]) -> float:
        self.optimizer.zero_grad()
        for tokens in self.tokens[:sequences].split(8):
            with torch.autocast(self.card.device, torch.bfloat16):
                loss = nn.functional.cross_entropy(self.model(tokens), tokens.flatten().roll(1))
            loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        update()
        return loss.item()

    def seconds(self, steps: int, sequences: int, update: Callable[[], object]) -> list[float]:
        return [timed(lambda: self.step(sequences, update)) for _ in range(steps)]


@dataclass(frozen=True)
class Average:
    update: Callable[[], object]  # For after each optimizer step.
    tracker: es.Tracker | None = None
    daemon: Daemon | None = None

    def settle(self) -> None:
        if self.tracker is not None:
            self.tracker.wait()

    def stats(self) -> es.ModelStats | None:
        return None if self.daemon is None else self.daemon.client.stats("benchmark")

    def daemon_memory(self) -> int:
        return 0 if self.daemon is None else self.daemon.memory()


Arm = Callable[[Training], contextlib.AbstractContextManager[Average]]


def nothing() -> None:
    pass


@contextlib.contextmanager
def no_average(_: Training) -> Iterator[Average]:
    yield Average(nothing)


@contextlib.contextmanager
def in_process(training: Training) -> Iterator[Average]:
    """Its shadow has the weights' dtype, which is all that `_foreach_lerp_` takes."""
    weights = list(training.weights.values())
    shadow = [tensor.clone() for tensor in weights]
    yield Average(lambda: torch._foreach_lerp_(shadow, weights, 1 - DECAY))


@contextlib.contextmanager
def diffusers_offload(training: Training) -> Iterator[Average]:
    """As its training examples do under --offload_ema."""
    from diffusers.training_utils import EMAModel

    parameters = list(training.model.parameters())
    average = EMAModel(parameters, decay=DECAY, foreach=True)
    average.to("cpu")
    if training.card.is_real:
        average.pin_memory()

    def update() -> None:
        average.to(device=training.card.device, non_blocking=True)
        average.step(parameters)
        average.to(device="cpu", non_blocking=True)

    yield Average(update)


def teacher_in_process(teacher: nn.Module) -> Arm:
    """An fp32 shadow on the GPU, which is cast into the teacher in every step."""

    @contextlib.contextmanager
    def arm(training: Training) -> Iterator[Average]:
        weights = list(training.weights.values())
        shadow = [tensor.clone() for tensor in weights]
        narrow = [parameter.detach() for parameter in teacher.parameters()]

        def update() -> None:
            torch._foreach_lerp_(shadow, weights, 1 - DECAY)
            torch._foreach_copy_(narrow, shadow)

        yield Average(update)

    return arm


def sidecar(device: str, threads: int, teacher: nn.Module | None = None, every: int = 1) -> Arm:
    @contextlib.contextmanager
    def arm(training: Training) -> Iterator[Average]:
        oracle = Oracle(training.weights)

        def update() -> None:
            oracle.update()
            tracker.push()

        with (
            start_daemon(threads) as daemon,
            es.Tracker(
                training.model,
                name="benchmark",
                schedule=es.Constant(DECAY),
                optimizer=training.optimizer,
                address=daemon.client.address,
                shadow_device=device,
            ) as tracker,
        ):
            if teacher is not None:
                tracker.teach(teacher, every=every)
            yield Average(update, tracker, daemon)
            while teacher is not None and tracker.step % every:
                update()
            oracle.check(tracker)
            if teacher is not None:
                served = tracker.snapshot().state_dict()
                update()
                for name, found in teacher.state_dict().items():
                    if not torch.equal(found.cpu(), served[name].to(found.dtype)):
                        raise AssertionError(f"the teacher's {name} is not the average")
            stats = daemon.client.stats(tracker.name)
            # The double has no IPC handles for PyTorch's memory.
            capture = "lend" if device == "cpu" or training.card.is_real else "copy"
            wanted = "shm" if device == "cpu" else "cuda-ipc", capture
            if (stats.transport, stats.capture) != wanted:
                raise AssertionError(f"it went by {stats.transport}, {stats.capture}")

    return arm


@dataclass(frozen=True)
class Steps:
    """Of one kind of step. The memory is what the average adds to the peak."""

    sequences: int
    alone: list[float]
    averaged: list[float]
    gpu_bytes: int
    host_bytes: int
    # Of the sidecar, for one step: the daemon's time, and the stall that the tracker reports.
    update_seconds: float | None
    stall_seconds: float | None

    @property
    def overhead(self) -> float:
        return mean(self.averaged) - mean(self.alone)

    @property
    def margin(self) -> float:
        """Two standard errors of the overhead, which make an interval of about 95%."""
        return 2 * float(sum(variance(s) / len(s) for s in (self.alone, self.averaged)) ** 0.5)


@contextlib.contextmanager
def sampling(read: Callable[[], int], samples: list[int]) -> Iterator[None]:
    def run() -> None:
        while not done.wait(0.05):
            samples.append(read())

    done, thread = threading.Event(), threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def whole_steps(training: Training, arm: Arm, size: Size, steps: int) -> Iterator[Steps]:
    """Steps with no average come before and after those with one, which cancels a drift."""
    card, gpu_alone = training.card, {}
    gc.collect()
    Oracle(training.weights).update()  # Its kernels take GPU memory when they are first used.
    for sequences in size.sequences:
        training.seconds(1, sequences, nothing)
        card.take_peak()
        training.seconds(1, sequences, nothing)
        gpu_alone[sequences] = card.take_peak()
    card.release()
    trim()
    host = [resident()]

    with contextlib.ExitStack() as stack:
        # Only here, since the sampling thread would disturb the timed steps.
        with sampling(resident, host):
            average = stack.enter_context(arm(training))
        host.append(max(host) + average.daemon_memory())
        training.seconds(WARM_UP_STEPS, min(size.sequences), average.update)
        for sequences in size.sequences:
            average.settle()
            alone = training.seconds(1 + steps // 3, sequences, nothing)[1:]
            card.take_peak()
            training.seconds(LEAD_IN_STEPS, sequences, average.update)
            first = average.stats()
            averaged = training.seconds(steps, sequences, average.update)
            gpu_bytes = card.take_peak() - gpu_alone[sequences]
            host.append(resident() + average.daemon_memory())
            average.settle()
            last = average.stats()
            alone += training.seconds(steps // 3, sequences, nothing)
            update = stall = None
            if first and last:
                applied = last.applied - first.applied
                update = (last.total_update_seconds - first.total_update_seconds) / applied
                stall = (last.trainer_stall_seconds - first.trainer_stall_seconds) / applied
            yield Steps(sequences, alone, averaged, gpu_bytes, max(host) - host[0], update, stall)
