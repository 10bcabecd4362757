"""Turns the raw figures of the comparison into the tables and the chart of the benchmarks page."""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from matplotlib.figure import Figure

from tables import MIB, judged, milliseconds, table, times
from workloads import WORKLOADS, Workload

Figures = dict[str, Any]
Cells = Iterator[Sequence[str]]

BEGIN = "<!-- scripts/benchmark writes from here -->"
END = "<!-- to here -->"
CHART = "images/waits.png"
_WORKING_MIB = {"shm": 32, "stream": 48}  # As docs/guides/sizing.md states.


def _cases(figures: Figures) -> Iterator[tuple[str, Workload, Figures]]:
    for key, by_dtype in figures["models"].items():
        for dtype, case in by_dtype.items():
            yield f"{WORKLOADS[key].name}, {dtype}", WORKLOADS[key], case


def _fastest(case: Figures) -> float:
    return float(median(case["peers"][case["fastest_peer"][0]]))


def _share(ratio: float) -> str:
    return (
        f"1/{1 / ratio:.{0 if ratio < 0.1 else 1}f}"
        if ratio < 0.5
        else f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
    )


def _tail(seconds: list[float]) -> float:
    """The 99th percentile. Of fewer than 100, that is the largest."""
    return sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]


def _interval(ours: list[float], theirs: list[float]) -> tuple[float, float]:
    """Of the ratio of the means, at 95%, by a bootstrap of the pairs."""
    generator, pairs = random.Random(0), list(zip(ours, theirs, strict=True))
    draws = (zip(*generator.choices(pairs, k=len(pairs)), strict=True) for _ in range(2000))
    ratios = sorted(sum(first) / sum(second) for first, second in draws)
    return ratios[50], ratios[-51]


def _whole_steps(figures: Figures) -> Cells:
    for key, runs in figures["whole_steps"].items():
        peer = figures["models"][key]["fp32"]["fastest_peer"][0]
        for arm, cores, other in (
            ("spare_core", "one left to the daemon", "no average"),
            ("no_spare_core", "none to spare", peer),
        ):
            if runs[arm] is None:
                continue
            ours, theirs = runs[arm]["sidecar"], runs[arm]["baseline"]
            ratio, (low, high) = mean(ours) / mean(theirs), _interval(ours, theirs)
            difference = f"{ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%})"
            yield (
                f"{WORKLOADS[key].name}, {runs['batch']} {WORKLOADS[key].batch.__name__}",
                cores,
                f"{milliseconds(mean(ours))} ms",
                f"{other}, {milliseconds(mean(theirs))} ms",
                judged(difference, "a whole step, at most +2%", ratio <= 1.02),
            )


def _peers(figures: Figures) -> str:
    cases = list(_cases(figures))
    names = list(dict.fromkeys(name for *_, case in cases for name in case["peers"]))

    def cell(case: Figures, name: str) -> str:
        if not (seconds := case["peers"].get(name)):
            return "cannot"
        middle = median(seconds)
        text = f"{milliseconds(middle)} ±{(max(seconds) - min(seconds)) / 2 / middle:.0%}"
        return f"**{text}**" if name == case["fastest_peer"][0] else text

    rows = ([label, *(cell(case, name) for name in names)] for label, _, case in cases)
    return table(["ms, ± half the range", *names], rows)


def _lending(figures: Figures) -> Cells:
    for label, workload, case in _cases(figures):
        waits, usual, most = case["lending"], workload.median_target, workload.tail_target
        middle, tail = median(waits) / _fastest(case), _tail(waits) / _fastest(case)
        worst = f"{_share(tail)} ({len(waits)} steps)"
        yield (
            label,
            times(waits),
            judged(_share(middle), f"lending, at most {_share(usual)}", middle <= usual),
            judged(worst, f"its tail, at most {_share(most)}", tail <= most) if most else worst,
        )


def _copying(figures: Figures) -> Cells:
    for label, _, case in _cases(figures):
        wait = median(case["copying"])
        plain, peer = (wait / median(case[key]) for key in ("plain_copy", "peer_beside_copying"))
        yield (
            label,
            times(case["copying"]),
            times(case["plain_copy"]),
            judged(f"{plain:.2f}", "copying, at most 1.1 of a copy", plain <= 1.1),
            times(case["peer_beside_copying"]),
            judged(f"{peer:.2f}", "copying, below the peer", peer < 1),
        )


def _updates(figures: Figures) -> Cells:
    for label, _, case in _cases(figures):
        update, limit = median(case["update"]), median(case["bandwidth"])
        share = case["weights"] * case["bytes_a_weight"] / update / limit
        peer = update / median(case["peer_beside_update"])
        diffusers = min(median(v) for name, v in case["peers"].items() if "diffusers" in name)
        yield (
            label,
            times(case["update"]),
            judged(f"{share:.0%} of {limit / 1e9:.0f} GB/s", "at least 90%", share >= 0.9),
            judged(f"{diffusers / update:.1f}", "twice diffusers' speed", diffusers >= 2 * update),
            times(case["peer_beside_update"]),
            judged(f"{peer:.2f}", "the update, at most 1.15 of the peer", peer <= 1.15),
        )


def _snapshots(figures: Figures) -> Cells:
    for label, _, case in _cases(figures):
        if "snapshot" not in case:
            continue
        taken, state = (median(case[k]) / median(case["clone"]) for k in ("snapshot", "state_dict"))
        load = median(case["load_into"]) / median(case["load_state_dict"])
        both = load + median(case["snapshot"]) / median(case["load_state_dict"])
        yield (
            label,
            times(case["snapshot"]),
            judged(_share(taken), "a snapshot, at most 1/20", taken <= 1 / 20),
            _share(state),
            times(case["load_into"]),
            judged(f"{load:.2f}", "load_into, at most 1.2", load <= 1.2),
            judged(f"{both:.2f}", "with the snapshot, at most 3", both <= 3),
        )


def _others(figures: Figures) -> Cells:
    for label, _, case in _cases(figures):
        if waits := case.get("beside_evaluators"):
            alone = f"alone, {times(case['lending'])}"
            yield f"the wait beside eight evaluators: {label}", times(waits), alone, ""
    for what, (small, large) in figures["tenfold"].items():
        ratio = median(large) / median(small)
        growth = judged(f"{ratio:.1f} times", "at most 11", ratio <= 11)
        yield f"ten times the {what}", times(large), times(small), growth
    for case in figures["memory"]:
        more, most = (case["used"] - case["stated"]) / MIB, _WORKING_MIB[case["transport"]]
        yield (
            f"memory: {case['weights'] / 1e6:.0f}M weights, `{case['transport']}`, "
            f"{case['readers']} readers",
            f"{case['used'] / MIB:.0f} MiB",
            f"as stated, {case['stated'] / MIB:.0f} MiB",
            judged(f"{more:.0f} MiB more", f"at most {most}", more <= most),
        )
    ordinary, denormal = figures["denormals"]
    ratio = median(denormal) / median(ordinary)
    cost = judged(f"{ratio:.2f} times", "at most 1.1", ratio <= 1.1)
    yield "an update of denormal values", times(denormal), f"ordinary, {times(ordinary)}", cost
    idle = figures["idle"]
    yield "start-up", times(idle["start"]), "", ""
    yield "idle: memory", f"{idle['memory'] / MIB:.0f} MiB", "", ""
    woken = ", ".join(f"`{thread}` {count}" for thread, count in idle["wake_ups"].items())
    wake_ups = judged(woken or "none", "no polling", not woken)
    yield f"idle: wake-ups in {idle['seconds']} s, by thread", wake_ups, "", ""


def text_of(figures: Figures) -> str:
    machine = figures["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    sections = {
        "Whole training steps": table(
            ["fp32", "cores", "sidecar", "baseline", "difference, with its 95% interval"],
            _whole_steps(figures),
        ),
        "The peers' updates": _peers(figures),
        "The trainer's wait, lending": table(
            ["", "wait", "median, of the fastest peer", "99th percentile, of it"], _lending(figures)
        ),
        "The trainer's wait, copying": table(
            ["", "wait", "a plain copy", "ratio", "the fastest peer", "ratio"], _copying(figures)
        ),
        "The daemon's update": table(
            ["", "update", "of the limit", "times as fast as diffusers", "fastest peer", "ratio"],
            _updates(figures),
        ),
        "A local snapshot": table(
            [
                "",
                "`snapshot()`",
                "of a clone",
                "with `state_dict()`",
                "`load_into`",
                "of a copy",
                "with the snapshot",
            ],
            _snapshots(figures),
        ),
        "Readers, scale and rest": table(
            ["", "sidecar", "baseline", "against it"], _others(figures)
        ),
    }
    return "\n\n".join(
        [
            f"{machine['processor']}, {machine['threads']} of {machine['cores']} cores, "
            f"{machine['memory'] / 2**30:.0f} GiB. {versions}.\n"
            f"Times are medians with their range, of {figures['steps']} runs unless the "
            f"method says otherwise. This run took {figures['seconds'] / 60:.0f} minutes.",
            f"![The trainer's wait with each average]({CHART})",
            *(f"### {title}\n\n{body}" for title, body in sections.items()),
        ]
    )


def _draw(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(10, 6.5), dpi=100, layout="constrained")
    for axes, (key, by_dtype) in zip(
        figure.subplots(2, 2).flat, figures["models"].items(), strict=True
    ):
        bars = {
            dtype: case["peers"] | {f"sidecar, {way}": case[way] for way in ("copying", "lending")}
            for dtype, case in by_dtype.items()
        }
        names = list(bars["fp32"])
        for shift, (dtype, found) in zip((-0.2, 0.2), bars.items(), strict=True):
            places = [names.index(name) + shift for name in found]
            axes.barh(places, [1e3 * median(v) for v in found.values()], 0.4, label=dtype, log=True)
        axes.set_yticks(range(len(names)), names)
        axes.set(title=WORKLOADS[key].name, xlabel="the trainer's wait in a step, ms")
        axes.invert_yaxis()
        axes.grid(axis="x", alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(path)


def write(figures: Figures, docs: Path) -> None:
    path = docs / "benchmarks.md"
    text = path.read_text()
    before, after = text[: text.index(BEGIN)], text[text.index(END) :]
    _draw(figures, docs / CHART)
    path.write_text(f"{before}{BEGIN}\n\n{text_of(figures)}\n\n{after}")
