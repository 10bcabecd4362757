"""Measures what a teacher costs the trainer, beside a plain copy and an EMA in the trainer."""

import argparse
import copy
import logging
from collections.abc import Iterator
from statistics import mean, median

import torch
from torch import Tensor

import measure
from daemon import start_daemon
from drop_in_pairs import PAIRS
from measure import DECAY, WARM_UP_STEPS, Training, timed
from tables import Row, conditions, judged, milliseconds, parse, table, times
from workloads import WORKLOADS

# By `every`, the most that the mean wait may be, as a share of the EMA in the trainer.
MEAN_TARGETS = {1: 1 / 2, 10: 1 / 15}


class Copies:
    """The faster of two plain copies of some tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._pair = [[tensor.detach().clone() for tensor in tensors] for _ in range(2)]
        self._flat = [torch.cat([tensor.flatten() for tensor in self._pair[0]]) for _ in range(2)]

    def seconds(self) -> float:
        each = timed(lambda: torch._foreach_copy_(self._pair[0], self._pair[1]))
        return min(each, timed(lambda: self._flat[0].copy_(self._flat[1])))


def in_trainer(training: Training, steps: int) -> tuple[list[float], list[float]]:
    """In real steps: an fp32 update with its cast to bf16, and a plain copy of that teacher."""
    weights = [parameter.detach() for parameter in training.model.parameters()]
    shadow, teacher = [one.clone() for one in weights], [one.bfloat16() for one in weights]

    def update() -> None:
        torch._foreach_lerp_(shadow, weights, 1 - DECAY)
        for narrow, wide in zip(teacher, shadow, strict=True):
            narrow.copy_(wide)

    updates, copies, plain = [], [], Copies(teacher)
    for _ in range(1 + steps):
        training.step()
        updates.append(timed(update))
        copies.append(plain.seconds())
    return updates[1:], copies[1:]


def taught(training: Training, every: int, lag: int, steps: int) -> dict[int, float]:
    """By step, the time of its push and of the fence before it. The teacher is then checked."""
    model, optimizer = training.model, training.optimizer
    teacher, oracle = copy.deepcopy(model).requires_grad_(False).bfloat16(), measure.Oracle(model)
    waits, averages = {}, [oracle.average.clone()]

    def before_change(*_: object) -> None:
        """After the fence, so that the oracle gives the daemon no more time."""
        if tracker.step > 0:
            oracle.update()
            averages.append(oracle.average.clone())

    with (
        start_daemon(1) as daemon,
        measure.track(daemon, model) as tracker,
        measure.fence_timer(optimizer, lambda: tracker.attach(optimizer)) as fence,
        optimizer.register_step_pre_hook(before_change),
    ):
        tracker.teach(teacher, every=every, lag=lag)
        for step in range(1, WARM_UP_STEPS + steps + 1):
            training.step()
            waits[step] = fence() + timed(tracker.push)
        before_change()
        oracle.check(daemon, tracker)
    found = measure.sample(measure.floats(teacher).values())
    torch.testing.assert_close(
        found, averages[(step - lag) // every * every], rtol=2**-8, atol=1e-7
    )
    return {step: wait for step, wait in waits.items() if step > WARM_UP_STEPS}


def tracker_rows(training: Training, steps: int) -> Iterator[Row]:
    """The baselines come before and after, which cancels a drift."""
    first = in_trainer(training, steps // 2 + 1)
    runs = {(1, 1): steps, (10, 1): 10 * max(steps // 3, 1), (1, 0): steps}
    waits = {settings: taught(training, *settings, count) for settings, count in runs.items()}
    updates, copies = (a + b for a, b in zip(first, in_trainer(training, steps // 2), strict=True))
    for every, target in MEAN_TARGETS.items():
        refreshes = [wait for step, wait in waits[every, 1].items() if (step - 1) % every == 0]
        ratio = median(refreshes) / median(copies)
        yield (
            f"`every={every}`: the wait at a refresh",
            times(refreshes),
            f"a plain copy, {times(copies)}",
            judged(f"{ratio:.2f}", "at most 1.2", ratio <= 1.2),
        )
        wait = mean(waits[every, 1].values())
        share = wait / mean(updates)
        yield (
            f"`every={every}`: the mean wait",
            f"{milliseconds(wait)} ms",
            f"an EMA in the trainer, {milliseconds(mean(updates))} ms",
            judged(f"1/{1 / share:.1f}", f"at most 1/{1 / target:.0f}", share <= target),
        )
    wait = mean(waits[1, 0].values())
    yield (
        "`lag=0`: the mean wait",
        f"{milliseconds(wait)} ms",
        "the same",
        f"{wait / mean(updates):.2f}",
    )


def drop_in_row(training: Training, name: str, threads: int, steps: int) -> Row:
    """Its averaged module runs in every step, and it has no optimizer attached."""
    (ours, theirs), model = PAIRS[name], training.model
    plain, inputs = Copies(list(model.parameters())), training.workload.batch(1)[0]
    own, baseline, copies = [], [], []
    with start_daemon(threads) as daemon:
        drop_in, original = ours.build(model, address=daemon.client.address), theirs.build(model)
        for _ in range(2 * WARM_UP_STEPS + steps):
            training.step()
            baseline.append(timed(lambda: theirs.update(original, model)))
            copies.append(plain.seconds())
            # To use a tensor would fetch the average, if the update had not brought it.
            own.append(
                timed(lambda: ours.update(drop_in, model))
                + timed(lambda: next(iter(ours.averages(drop_in))).data_ptr())
            )
            with torch.no_grad():
                drop_in(inputs)
        # The first is tied, and timm blends it once for each of its names.
        torch.testing.assert_close(
            *([*side.averages(one)][1:] for side, one in ((ours, drop_in), (theirs, original)))
        )
        drop_in = None  # It ends its run, for which it needs the daemon.
    own, baseline, copies = (some[-steps:] for some in (own, baseline, copies))
    ratio = (median(own) - median(copies)) / median(baseline)
    return (
        f"the drop-in for {name}",
        times(own),
        f"its original, {times(baseline)}, and a copy, {milliseconds(median(copies))} ms",
        judged(f"{ratio:.2f} and a copy", "at most 1.5", ratio <= 1.5),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tracker", "drop-ins"])
    arguments = parse(parser)
    logging.getLogger("ema_sidecar").setLevel(logging.ERROR)
    training, steps, threads = Training(WORKLOADS["gpt2"]), arguments.steps, arguments.threads
    rows: list[Row] = []
    if arguments.only != "drop-ins":
        torch.set_num_threads(max(threads - 1, 1))
        rows += tracker_rows(training, steps)
    if arguments.only != "tracker":
        torch.set_num_threads(threads)
        names = "ema_pytorch", "timm", "swa_utils"
        rows += (drop_in_row(training, name, threads, steps) for name in names)
    print(f"{conditions(arguments)}\n")
    print(table(["GPT-2 124M", "sidecar", "baseline", "ratio"], rows))


if __name__ == "__main__":
    main()
