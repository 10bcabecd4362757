"""Fine-tunes all of distilgpt2 on a text, while a second process scores the average.

python examples/finetune.py score &
python examples/finetune.py train
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ema_sidecar as es

BASE = "distilbert/distilgpt2"
NAME = "distilgpt2"
LENGTH, BATCH = 64, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(file: Path | None) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """Returns the model, the sequences to train on, and others that are held out."""
    try:
        text = file.read_text(encoding="utf-8-sig") if file else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {file} as UTF-8 text: {error}") from error
    tokens = torch.tensor(AutoTokenizer.from_pretrained(BASE)(text, verbose=False).input_ids)
    if len(tokens) < 3 * BATCH * LENGTH:
        raise SystemExit(f"{file} has {len(tokens)} tokens, and {3 * BATCH * LENGTH} are needed")
    rows = tokens.unfold(0, LENGTH, LENGTH).to(DEVICE)
    model = AutoModelForCausalLM.from_pretrained(BASE).to(DEVICE)
    return model, rows[: -2 * BATCH], rows[-2 * BATCH :]


@torch.no_grad()
def loss_of(model: Any, rows: torch.Tensor) -> float:
    return float(model.eval()(rows, labels=rows).loss)


def train(file: Path | None, steps: int) -> None:
    torch.manual_seed(0)
    model, rows, held_out = load(file)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-4, fused=True)
    with es.Tracker(
        model, name=NAME, schedule=es.Ramp(0.99), optimizer=optimizer, if_exists="replace_ended"
    ) as ema:
        for step in range(1, steps + 1):
            batch = rows[torch.randint(len(rows), (BATCH,))]
            loss = model(batch, labels=batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            ema.push()
            if step % 10 == 0:
                print(f"step {step}: training loss {loss.item():.3f}", flush=True)
    stats = es.Client().stats(NAME)
    print(f"the last weights' held-out loss: {loss_of(model, held_out):.3f}")
    print(f"capture: {stats.capture}; training stalled for {stats.trainer_stall_seconds:.2f} s")


def score(file: Path | None) -> None:
    model, _, held_out = load(file)
    print(f"before training: held-out loss {loss_of(model, held_out):.3f}", flush=True)
    for snapshot in es.Client().watch(NAME, every=10, ignore_finished=True):
        with snapshot:
            snapshot.load_into(model)
        loss = loss_of(model, held_out)
        print(f"step {snapshot.step}: the average's held-out loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["train", "score"])
    parser.add_argument("--text", type=Path, help="by default, Python's own language reference")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    if arguments.role == "train":
        train(arguments.text, arguments.steps)
    else:
        score(arguments.text)
