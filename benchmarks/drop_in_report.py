"""Measures the trainer's wait with each drop-in, beside its original."""

import argparse
import logging
from statistics import median

import torch

import measure
from daemon import Daemon, start_daemon
from drop_in_pairs import PAIRS, Side
from tables import conditions, judged, parse, row, table, times
from workloads import WORKLOADS


def waits(
    daemon: Daemon, training: measure.Training, pair: list[Side], steps: int, *, lend: bool
) -> tuple[list[float], list[float]]:
    """Returns the drop-in's waits, fence included, and the original's in the same steps."""
    model, optimizer = training.model, training.optimizer
    ours, theirs = pair
    drop_in, original = ours.build(model, address=daemon.client.address), theirs.build(model)
    own, baseline = [], []
    with measure.fence_timer(optimizer, lambda: lend and drop_in.attach(optimizer)) as fence:
        for _ in range(measure.WARM_UP_STEPS + steps):
            training.step()
            # The original goes first, so that it gives the daemon no extra time.
            baseline.append(measure.timed(lambda: theirs.update(original, model)))
            own.append(measure.timed(lambda: ours.update(drop_in, model)) + fence())
    pairs = list(zip(ours.averages(drop_in), theirs.averages(original), strict=True))
    # The first is tied, and timm blends it once for each of its names.
    for found, expected in pairs[1:] if pair is PAIRS["timm"] else pairs:
        if not torch.allclose(found, expected, rtol=1e-5, atol=1e-7):
            raise AssertionError("the drop-in's average is not the original's")
    stats = daemon.client.stats(drop_in.sidecar_name)
    if (stats.capture, stats.applied) != ("lend" if lend else "copy", len(own)):
        raise AssertionError(f"{stats.applied} steps were applied, the last by {stats.capture}")
    return own[measure.WARM_UP_STEPS :], baseline[measure.WARM_UP_STEPS :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = {name.rstrip("*"): name for name in PAIRS}
    parser.add_argument("--only", choices=names, action="append", help="default: all")
    arguments = parse(parser)
    logging.getLogger("ema_sidecar").setLevel(logging.ERROR)
    training = measure.Training(WORKLOADS["gpt2"])
    print(f"{conditions(arguments)}\n")
    print(table(["GPT-2 124M", "capture", "drop-in", "original", "ratio"]))
    for name in (names[key] for key in arguments.only or names):
        for lend in (False, True):
            with start_daemon(arguments.threads) as daemon:
                own, baseline = waits(daemon, training, PAIRS[name], arguments.steps, lend=lend)
            ratio = median(own) / median(baseline)
            if lend:
                result = judged(f"1/{1 / ratio:.0f}", "lending, at most 1/50", ratio <= 1 / 50)
            else:
                result = judged(f"{ratio:.2f}", "copying, at most 1", ratio <= 1)
            capture = "lend" if lend else "copy"
            print(row([name, capture, times(own), times(baseline), result]), flush=True)


if __name__ == "__main__":
    main()
