"""Measures the sidecar on a GPU beside its peers, and prints each row as soon as it has it."""

import argparse
import contextlib
import copy
import importlib
import os
from dataclasses import replace
from functools import partial
from statistics import mean, median

import torch

import gpu_card
import gpu_steps
import gpu_updates
from daemon import start_daemon
from gpu_card import Card
from gpu_steps import Size, Steps
from tables import MIB, milliseconds, row, table, times, verdict

HOST, DIFFUSERS = "sidecar, host shadow", "diffusers, offloading"
GPU, LERP, NONE = "sidecar, GPU shadow", "`_foreach_lerp_`", "none"
DTYPES = torch.bfloat16, torch.float32
# What the targets need comes first, in case the time runs out.
ORDER = [
    (dtype, arm)
    for arms in ((HOST, DIFFUSERS), (GPU, LERP), (NONE,))
    for dtype in DTYPES
    for arm in arms
]
BILLION = Size(width=2048, layers=18, words=50304, length=1024)
TINY = Size(width=128, layers=2, words=256, length=4)


def print_row(*cells: str) -> None:
    print(row(cells), flush=True)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def judged(card: Card, target: str, met: bool) -> str:
    return verdict(target, met) if card.is_real else f"{target}: not judged"


def targets_of_host(card: Card, ours: Steps, size: Size) -> str:
    if ours.sequences != max(size.sequences):
        return ""
    slower = judged(card, "within 1%", ours.overhead <= 0.01 * mean(ours.alone))
    # The driver counts memory in blocks of 2 MiB.
    return f"{slower}; {judged(card, 'no GPU memory', ours.gpu_bytes <= 2 * MIB)}"


def target_against(card: Card, ours: Steps, theirs: Steps) -> str:
    ratio = f"the host shadow's overhead is {ours.overhead / theirs.overhead:.3f} of this"
    if (ours.update_seconds or 0) > mean(ours.alone):
        return f"{ratio}; its update does not fit in the step"
    return f"{ratio}, {judged(card, 'at most 0.1', ours.overhead <= 0.1 * theirs.overhead)}"


def report_steps(card: Card, size: Size, steps: int, threads: int) -> None:
    arms = {
        HOST: gpu_steps.sidecar("cpu", threads),
        DIFFUSERS: gpu_steps.diffusers_offload,
        GPU: gpu_steps.sidecar("cuda", threads),
        LERP: gpu_steps.in_process,
        NONE: gpu_steps.no_average,
    }
    head = ["weights", "average", "tokens", "step alone, ms", "overhead, ms", "slower by"]
    head += ["update, ms", "stall, ms", "GPU memory, MiB", "host memory, MiB", "targets"]
    print(f"\n{table(head, [])}", flush=True)
    results: dict[tuple[torch.dtype, str, int], Steps] = {}
    for dtype, arm in ORDER:
        if arm == DIFFUSERS:
            try:
                importlib.import_module("diffusers.training_utils")  # Before memory is counted.
            except ImportError as error:
                print_row(name_of(dtype), arm, f"not installed: {error}")
                continue
        training = gpu_steps.Training(card, size, dtype)
        for found in gpu_steps.whole_steps(training, arms[arm], size, steps):
            results[dtype, arm, found.sequences] = found
            alone, targets = mean(found.alone), ""
            if arm == HOST:
                targets = targets_of_host(card, found, size)
            elif arm == DIFFUSERS:
                targets = target_against(card, results[dtype, HOST, found.sequences], found)
            own = found.update_seconds, found.stall_seconds
            print_row(
                name_of(dtype),
                arm,
                f"{found.sequences * size.length:,}",
                f"{alone * 1e3:.1f}",
                f"{found.overhead * 1e3:.1f} ± {found.margin * 1e3:.1f}",
                f"{found.overhead / alone:.1%} ± {found.margin / alone:.1%}",
                *("" if seconds is None else milliseconds(seconds) for seconds in own),
                f"{found.gpu_bytes / MIB:.0f}",
                f"{found.host_bytes / MIB:.0f}",
                targets,
            )
        del training


def report_teachers(card: Card, size: Size, steps: int, threads: int) -> None:
    """The teacher is kept up to date and does not run, so its own memory and time do not count."""
    size = replace(size, sequences=size.sequences[1:2])
    training = gpu_steps.Training(card, size, torch.float32)
    teacher = copy.deepcopy(training.model).requires_grad_(False).bfloat16()
    arms = {
        "taught, `every=1`": gpu_steps.sidecar("cpu", threads, teacher),
        "taught, `every=4`": gpu_steps.sidecar("cpu", threads, teacher, every=4),
        "from a shadow in the trainer": gpu_steps.teacher_in_process(teacher),
    }
    # A plain copy of the teacher is the least that a refresh can cost the GPU.
    tensors = [parameter.detach() for parameter in teacher.parameters()]
    pinned = [torch.zeros_like(one, device="cpu", pin_memory=card.is_real) for one in tensors]
    upload = partial(torch._foreach_copy_, tensors, pinned, non_blocking=True)
    copies = [card.seconds(upload) for _ in range(3)]
    print(f"\nA copy of the teacher from pinned memory: {times(copies)}")
    del pinned, upload
    head = ["teacher", "step alone, ms", "overhead, ms", "stall, ms", "GPU memory, MiB"]
    print(f"\n{table(head, [])}", flush=True)
    for name, arm in arms.items():
        for found in gpu_steps.whole_steps(training, arm, size, steps):
            print_row(
                f"bfloat16, {name}",
                f"{mean(found.alone) * 1e3:.1f}",
                f"{found.overhead * 1e3:.1f} ± {found.margin * 1e3:.1f}",
                "" if found.stall_seconds is None else milliseconds(found.stall_seconds),
                f"{found.gpu_bytes / MIB:.0f}",
            )


def report_updates(card: Card, size: Size, steps: int, threads: int) -> None:
    kinds = [
        (gpu_updates.transformer, torch.float32, torch.float32),
        (gpu_updates.transformer, torch.bfloat16, torch.float32),
        (gpu_updates.convolutions, torch.float32, torch.float32),
        (gpu_updates.transformer, torch.float32, torch.float64),
    ]
    head = ["weights", "shadow", "update", "copy", "of the copy's bandwidth", f"against {LERP}"]
    print(f"\n{table(head, [])}", flush=True)
    with start_daemon(threads) as daemon:
        for make, dtype, shadow in kinds:
            weights = make(card, size, dtype)
            count = sum(tensor.numel() for tensor in weights.values())
            bandwidth = 8 * count / median(gpu_updates.copies(card, count, steps))
            lerp = median(gpu_updates.lerps(card, weights, steps))
            seconds = gpu_updates.updates(card, daemon, weights, shadow, steps)
            # The scan reads the weights, and the update reads them again and rewrites the shadow.
            share = 2 * (dtype.itemsize + shadow.itemsize) * count / median(seconds) / bandwidth
            layout = ", `channels_last`" if make is gpu_updates.convolutions else ""
            print_row(
                f"{count:,} in {name_of(dtype)}{layout}",
                name_of(shadow),
                times(seconds),
                f"{bandwidth / 1e9:.0f} GB/s",
                f"{share:.0%}, {judged(card, 'at least 90%', share >= 0.9)}",
                f"{median(seconds) / lerp:.2f}",
            )


def main() -> None:
    reports = {"steps": report_steps, "updates": report_updates, "teachers": report_teachers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=reports, help="whole steps, the GPU shadow's update, or teachers"
    )
    parser.add_argument("--layers", type=int, help="by default 18, which make a billion weights")
    parser.add_argument("--steps", type=int, default=12, help="timed steps for each figure")
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the double")
    arguments = parser.parse_args()
    size = TINY if arguments.rehearse else BILLION
    size = size if arguments.layers is None else replace(size, layers=arguments.layers)
    if min(size.layers, arguments.threads, arguments.steps - 2) < 1:
        parser.error("--steps must be 3 or more, and the other numbers 1 or more")
    if not arguments.rehearse and not torch.cuda.is_available():
        print("PyTorch finds no GPU. --rehearse runs the same code on the driver's double.")
        return

    with gpu_card.double() if arguments.rehearse else contextlib.nullcontext(Card()) as card:
        print(
            f"{card.name}. {size.layers} layers of width {size.width}, {arguments.threads} daemon "
            f"threads, torch {torch.__version__}, {arguments.steps} timed steps."
        )
        for name, report in reports.items():
            if arguments.only in (None, name):
                report(card, size, arguments.steps, arguments.threads)


if __name__ == "__main__":
    main()
