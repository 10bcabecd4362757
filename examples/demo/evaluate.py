"""The demo's evaluator. It follows the trainer's run and scores the average on held-out digits."""

import argparse
import json
from pathlib import Path

import torch

import digits
import ema_sidecar as es


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=50, help="steps between two scores")
    parser.add_argument("--results", type=Path, help="a JSON file to write, instead of printing")
    parser.add_argument(
        "--ignore-finished", action="store_true", help="wait for a new run if the last is over"
    )
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    _, held_out = digits.load()
    model = digits.network()
    scores = []
    for snapshot in es.Client().watch(
        digits.MODEL_NAME, every=arguments.every, ignore_finished=arguments.ignore_finished
    ):
        with snapshot:
            snapshot.load_into(model)
        scores.append(digits.score(model, held_out, snapshot.step))
        if not arguments.results:
            print(scores[-1], flush=True)
    if arguments.results:
        arguments.results.write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
