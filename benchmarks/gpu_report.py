"""Measures the sidecar on a GPU beside its baselines, and prints each ratio with its target."""

import argparse
import importlib.util
import os
from statistics import mean, median, stdev

import torch

import gpu_measure
from daemon import start_daemon
from gpu_measure import Arm, Steps, Training
from tables import MIB, times, verdict


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def report_updates(training: Training, steps: int, threads: int) -> None:
    lerps, copies = gpu_measure.baselines(training, steps)
    bandwidth = 8 * training.count / median(copies)
    print(f"\nA copy moves {bandwidth / 1e9:.0f} GB/s. `_foreach_lerp_` takes {times(lerps)}.\n")
    print_row("weights, shadow", "update", "of the copy's bandwidth", "against `_foreach_lerp_`")
    print("|---|---|---|---|")
    kinds = [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
    results = []
    with start_daemon(threads) as daemon:
        before = gpu_measure.outside_the_allocator(), daemon.memory()
        for dtype, shadow in kinds:
            weights = {name: t.to(dtype, copy=True) for name, t in training.weights.items()}
            results.append(gpu_measure.updates(daemon, weights, shadow, steps))
            seconds = median(results[-1].seconds)
            # The scan reads the weights, and the update reads them again and rewrites the shadow.
            share = 2 * (dtype.itemsize + shadow.itemsize) * training.count / seconds / bandwidth
            ratio = seconds / median(lerps)
            target = f", {verdict('at most 1.5', ratio <= 1.5)}" if shadow == torch.float32 else ""
            print_row(
                f"{dtype}, {shadow}".replace("torch.", ""),
                times(results[-1].seconds),
                f"{share:.0%}, {verdict('at least 90%', share >= 0.9)}",
                f"{ratio:.2f}{target}",
            )
        on_gpu = gpu_measure.outside_the_allocator() - before[0]
        on_host = daemon.memory() - before[1]
    print(
        f"\nA float32 snapshot took {results[0].snapshot_seconds:.2f} s, and the longest push "
        f"beside it {results[0].longest_beside_reader:.2f} s. With its models deleted, the daemon "
        f"keeps {on_gpu / MIB:.0f} MiB of the GPU, and {on_host / MIB:.0f} MiB more of the host."
    )


def report_steps(training: Training, steps: int, threads: int) -> None:
    print()
    print_row(
        "average", "whole step", "slower by", "more in PyTorch", "more on the rest of the GPU"
    )
    print("|---|---|---|---|---|")
    base = gpu_measure.whole_steps(training, gpu_measure.no_average, steps)

    def show(name: str, result: Steps, *, has_target: bool = False) -> None:
        slower = mean(result.seconds) / mean(base.seconds) - 1
        error = stdev(result.seconds) / len(result.seconds) ** 0.5
        print_row(
            name,
            f"{mean(result.seconds) * 1e3:.1f} ± {error * 1e3:.1f} ms",
            f"{slower:.1%}" + (f", {verdict('at most 2%', slower <= 0.02)}" if has_target else ""),
            f"{(result.peak_in_torch - base.peak_in_torch) / MIB:.0f} MiB",
            f"{(result.peak_outside - base.peak_outside) / MIB:.0f} MiB",
        )

    def run(name: str, arm: Arm, *, has_target: bool = False) -> None:
        show(name, gpu_measure.whole_steps(training, arm, steps), has_target=has_target)

    show("none", base)
    for device, place in (("cpu", "host"), ("cuda", "same GPU")):
        for lend in (True, False):
            with start_daemon(threads) as daemon:
                name = f"sidecar, {place}, {'lending' if lend else 'copying'}"
                arm = gpu_measure.sidecar(daemon, device, lend=lend)
                run(name, arm, has_target=device == "cpu" and lend)
                if device == "cpu" and lend:
                    host_update = daemon.client.stats("benchmark").last_update_seconds
    run("`_foreach_lerp_` in the trainer", gpu_measure.in_process)
    if importlib.util.find_spec("diffusers"):
        run("diffusers, CPU offload", gpu_measure.diffusers_offload)
    else:
        print_row("diffusers, CPU offload", "not installed", "", "", "")
    run("none, again", gpu_measure.no_average)
    print(f"\nThe host's update took {host_update * 1e3:.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=18, help="18 make a billion weights")
    parser.add_argument("--batches", type=int, default=3, help="of 8,192 tokens, in each step")
    parser.add_argument("--steps", type=int, default=20, help="timed steps for each figure")
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.batches, arguments.threads, arguments.steps - 1) < 1:
        parser.error("--steps must be 2 or more, and the other numbers 1 or more")
    if not torch.cuda.is_available():
        print("The GPU benchmarks are skipped: PyTorch finds no GPU.")
        return

    training = Training(arguments.layers, arguments.batches)
    print(
        f"{torch.cuda.get_device_name()}, {arguments.threads} daemon threads, torch "
        f"{torch.__version__}. {training.count:,} weights in {len(training.weights)} tensors, "
        f"{training.tokens.numel():,} tokens a step, {arguments.steps} timed steps."
    )
    report_updates(training, arguments.steps, arguments.threads)
    torch.cuda.empty_cache()
    report_steps(training, arguments.steps, arguments.threads)


if __name__ == "__main__":
    main()
