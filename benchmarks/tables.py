"""What the reports share: their flags, and how they write a figure."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

import torch

MIB = 1 << 20
Row = tuple[str, str, str, str]


def milliseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):g}"


def times(seconds: Sequence[float]) -> str:
    low, middle, high = map(milliseconds, (min(seconds), median(seconds), max(seconds)))
    return f"{middle} ms ({low} to {high})"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


class Judged(str):
    """A figure with a target. The table shows the figure, and the standard error the verdict."""

    verdict: str


def judged(figure: str, target: str, met: bool) -> Judged:
    cell = Judged(figure)
    cell.verdict = verdict(target, met)
    return cell


def row(cells: Sequence[str]) -> str:
    for cell in cells:
        if isinstance(cell, Judged):
            print(f"{cells[0]}: {cell}; {cell.verdict}", file=sys.stderr)
    return f"| {' | '.join(cells)} |"


def table(head: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    return "\n".join([row(head), "|---" * len(head) + "|", *map(row, rows)])


def parse(parser: argparse.ArgumentParser, steps: int = 15) -> argparse.Namespace:
    """Adds the flags that the reports of the CPU share, and applies the number of threads."""
    parser.add_argument("--steps", type=int, default=steps, help="timed steps for each figure")
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.threads < 1:
        parser.error("--steps and --threads must be 1 or more")
    torch.set_num_threads(arguments.threads)
    return arguments


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else "Unknown CPU"


def conditions(arguments: argparse.Namespace) -> str:
    return (
        f"{processor()}, {arguments.threads} threads, torch {torch.__version__}. "
        f"Medians of {arguments.steps} steps, with the range."
    )
