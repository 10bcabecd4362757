"""What each rank runs: scenarios_job.py NAME FOLDER ADDRESS[,ADDRESS] SCENARIO...

A scenario is MODULE:FUNCTION[:WORD]..., of the folder scenarios. With *2 at its end, each rank
forks twice, which makes a job of twice the size.
"""

import functools
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

from forked_ranks import in_forks

NAME, FOLDER, ADDRESSES = sys.argv[1], Path(sys.argv[2]), sys.argv[3].split(",")


def run(title, function, words):
    rank, folder = dist.get_rank(), FOLDER / title.replace(":", "-")
    folder.mkdir(exist_ok=True)
    os.environ["EMA_SIDECAR_ADDRESS"] = ADDRESSES[rank % len(ADDRESSES)]
    place = {"folder": folder, "addresses": ADDRESSES, "rank": rank}
    function(SimpleNamespace(job=NAME, name=f"{NAME}-{title}", **place), *words)


if __name__ == "__main__":
    for scenario in sys.argv[4:]:
        title, _, copies = scenario.partition("*")
        module, name, *words = title.split(":")
        function = getattr(importlib.import_module(f"scenarios.{module}"), name)
        in_forks(title, functools.partial(run, title, function, words), int(copies or 1))
