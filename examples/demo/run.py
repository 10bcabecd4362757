"""Runs a daemon, a trainer and an evaluator as three processes, and reports what came out."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

HERE = Path(__file__).parent
Scores = list[dict[str, float]]


@contextlib.contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([str(word) for word in command]) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(steps: int) -> tuple[dict[str, Any], Scores]:
    every = max(1, steps // 20)
    with tempfile.TemporaryDirectory() as folder:
        trained, scored = Path(folder, "trained.json"), Path(folder, "scored.json")
        os.environ["EMA_SIDECAR_ADDRESS"] = f"unix:{folder}/emad.sock"
        os.environ["EMA_SIDECAR_STATE_DIR"] = f"{folder}/state"
        python = sys.executable
        with (
            running(Path(python).with_name("emad"), "--threads", 1, "--log-level", "warning"),
            running(
                python, HERE / "evaluate.py", "--every", every, "--results", scored
            ) as follower,
            running(
                python, HERE / "train.py", "--steps", steps, "--every", every, "--results", trained
            ) as trainer,
        ):
            if trainer.wait() != 0 or follower.wait() != 0:
                sys.exit("The demo failed; see the error above.")
        return json.loads(trained.read_text()), json.loads(scored.read_text())


def report(trained: dict[str, Any], averaged: Scores) -> None:
    print(f"\nOn held-out digits\n{'training weights':>27}{'average, by the evaluator':>33}")
    print(f"{'step':>8}{'loss':>9}{'accuracy':>10}" + f"{'step':>14}{'loss':>9}{'accuracy':>10}")
    for raw in trained["scores"]:
        near = min(averaged, key=lambda score: abs(score["step"] - raw["step"]))
        print(
            f"{raw['step']:>8}{raw['loss']:>9.4f}{raw['accuracy']:>10.2%}"
            f"{near['step']:>14}{near['loss']:>9.4f}{near['accuracy']:>10.2%}"
        )
    print(f"\nThe daemon applied {trained['applied']} steps of {trained['weights']:,} weights.")
    print("The trainer's median wait in a step")
    print(f"  {trained['sidecar_wait'] * 1e3:.3f} ms  push and fence ({trained['capture']})")
    print(f"  {trained['in_process_wait'] * 1e3:.3f} ms  an EMA in the trainer's own process")
    print(f"The largest difference from a float64 reference: {trained['largest_difference']:.2e}")


def plot(raw: Scores, averaged: Scores, path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for index, measure in enumerate(("loss", "accuracy"), start=1):
        axes = figure.add_subplot(1, 2, index, xlabel="step", ylabel=f"held-out {measure}")
        for label, scores in (("training weights", raw), ("average", averaged)):
            axes.plot([s["step"] for s in scores], [s[measure] for s in scores], ".-", label=label)
        axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    if not arguments.plot.parent.is_dir():
        parser.error(f"there is no folder {arguments.plot.parent} for the plot")
    trained, averaged = run(arguments.steps)
    report(trained, averaged)
    plot(trained["scores"], averaged, arguments.plot)
    print(f"The plot is in {arguments.plot.resolve()}")


if __name__ == "__main__":
    main()
