"""Measures the sidecar beside every peer and the memory's limit, and writes the benchmarks page."""

import argparse
import ctypes
import importlib.metadata
import json
import logging
import os
import platform
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

import comparison
import ema_sidecar as es
import page
import peers
import scaling
from measure import Training
from tables import parse, processor
from workloads import WORKLOADS

DOCS = Path(__file__).parent.parent / "docs"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PACKAGES = "torch", "diffusers", "ema-pytorch", "timm", "torch-ema"
# The batch of a whole step, and how many steps each arm takes.
WHOLE_STEPS = {"resnet50": (8, 20), "gpt2": (128, 16)}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Or the peers that make temporaries, and every step, would mostly time page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, -1)


def whole_steps(key: str, fastest_peer: tuple[str, int], threads: int) -> dict[str, Any]:
    batch_size, rounds = WHOLE_STEPS[key]
    training = Training(WORKLOADS[key])
    run = partial(comparison.whole_steps, training, batch_size=batch_size, rounds=rounds)
    peer = peers.PEERS[fastest_peer[0]][fastest_peer[1]]
    spare = run(None, threads - 1, 1) if threads > 1 else None
    return {"batch": batch_size, "spare_core": spare, "no_spare_core": run(peer, threads, threads)}


def measure_all(keys: list[str], dtypes: list[str], threads: int, steps: int) -> dict[str, Any]:
    began = time.monotonic()

    def announce(what: str) -> None:
        ctypes.CDLL(None).malloc_trim(0)
        print(f"{time.monotonic() - began:4.0f} s  {what}", file=sys.stderr)

    models: dict[str, dict[str, Any]] = {key: {} for key in keys}
    whole = {}
    for key in keys:
        for dtype in dtypes:
            announce(f"{WORKLOADS[key].name}, {dtype}")
            training = Training(WORKLOADS[key], DTYPES[dtype])
            models[key][dtype] = comparison.compare(training, threads, steps)
            if (key, dtype) == ("resnet50", "fp32"):
                announce("eight evaluators")
                waits = comparison.beside_evaluators(training, threads, 20)
                models[key][dtype]["beside_evaluators"] = waits
            del training
        if key in WHOLE_STEPS and "fp32" in dtypes:
            announce(f"{WORKLOADS[key].name}, whole steps")
            whole[key] = whole_steps(key, models[key]["fp32"]["fastest_peer"], threads)
    announce("scaling, memory and the idle daemon")
    return {
        "models": models,
        "whole_steps": whole,
        "tenfold": scaling.tenfold(threads),
        "memory": [
            scaling.memory(threads, 160_000, "shm", 0),
            scaling.memory(threads, 1_600_000, "shm", 0),
            scaling.memory(threads, 160_000, "shm", 2),
            scaling.memory(threads, 1_600_000, "stream", 0),
        ],
        "denormals": scaling.denormals(threads),
        "idle": scaling.idle(threads),
        "machine": {
            "processor": processor(),
            "cores": len(os.sched_getaffinity(0)),
            "threads": threads,
            "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "versions": {
                "Linux": ".".join(platform.release().split(".")[:2]),
                "Python": platform.python_version(),
                "ema-sidecar": es.__version__,
                **{name: importlib.metadata.version(name) for name in PACKAGES},
            },
        },
        "steps": steps,
        "seconds": time.monotonic() - began,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WORKLOADS, action="append", help="default: all")
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="default: both")
    parser.add_argument("--json", type=Path, metavar="FILE", help="writes the raw figures")
    parser.add_argument("--from-json", type=Path, metavar="FILE", help="instead of measuring")
    parser.add_argument("--print-only", action="store_true", help="so do --model and --dtype")
    arguments = parse(parser, steps=5)
    if arguments.json and not os.access(arguments.json.parent, os.W_OK):
        parser.error(f"--json: {arguments.json} cannot be written")
    logging.getLogger("ema_sidecar").setLevel(logging.ERROR)
    keep_freed_memory()
    if arguments.from_json:
        figures = json.loads(arguments.from_json.read_text())
    else:
        keys, dtypes = arguments.model or [*WORKLOADS], arguments.dtype or [*DTYPES]
        figures = measure_all(keys, dtypes, arguments.threads, arguments.steps)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1))
    print(page.text_of(figures))
    if not (arguments.print_only or arguments.model or arguments.dtype):
        page.write(figures, DOCS)


if __name__ == "__main__":
    main()
