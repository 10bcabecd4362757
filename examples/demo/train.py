"""The demo's trainer. Beside the tracker it keeps two averages of its own, to compare with."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import trange

import digits
import ema_sidecar as es

DECAY = 0.99
BATCH = 16


def floats(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}


def train(steps: int, score_every: int, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    data, held_out = digits.load(device)
    model = digits.network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    weights = floats(model)
    in_process = [tensor.detach().clone() for tensor in weights.values()]
    reference = [tensor.detach().double() for tensor in weights.values()]

    # These two hooks stand on either side of the tracker's fence, and time it.
    marks: list[float] = []
    optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
    tracker = es.Tracker(
        model,
        name=digits.MODEL_NAME,
        schedule=es.Ramp(DECAY),
        optimizer=optimizer,
        if_exists="replace_ended",
    )
    optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))

    scores, sidecar_waits, in_process_waits = [], [], []
    with tracker:
        for step in trange(1, steps + 1, desc="training", unit="step"):
            batch = torch.randint(len(data.labels), (BATCH,))
            loss = torch.nn.functional.cross_entropy(model(data.images[batch]), data.labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            rate = 1 - min(DECAY, (1 + step) / (10 + step))
            with torch.no_grad():
                start = time.perf_counter()
                torch._foreach_lerp_(in_process, list(weights.values()), rate)
                in_process_waits.append(time.perf_counter() - start)
                for average, tensor in zip(reference, weights.values(), strict=True):
                    average.lerp_(tensor.double(), rate)

            start = time.perf_counter()
            tracker.push()
            sidecar_waits.append(time.perf_counter() - start + marks[-1] - marks[-2])
            if step % score_every == 0 or step == steps:
                scores.append(digits.score(model, held_out, step))
        averages = tracker.snapshot().state_dict()

    stats = es.Client().stats(digits.MODEL_NAME)
    differences = (
        averages[name] - exact.cpu() for name, exact in zip(weights, reference, strict=True)
    )
    return {
        "scores": scores,
        "weights": sum(tensor.numel() for tensor in weights.values()),
        "applied": stats.applied,
        "capture": f"{stats.transport}, {stats.capture}",
        "sidecar_wait": statistics.median(sidecar_waits),
        "in_process_wait": statistics.median(in_process_waits),
        "largest_difference": max(difference.abs().max().item() for difference in differences),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=50, help="steps between two scores")
    parser.add_argument("--device", default="cpu", help="where to train, such as cuda")
    parser.add_argument("--results", type=Path, help="a JSON file to write")
    arguments = parser.parse_args()
    results = train(arguments.steps, arguments.every, arguments.device)
    if arguments.results:
        arguments.results.write_text(json.dumps(results))
    else:
        print(
            f"The daemon applied {results['applied']} steps ({results['capture']}). The largest "
            f"difference from a float64 reference: {results['largest_difference']:.2e}"
        )


if __name__ == "__main__":
    main()
