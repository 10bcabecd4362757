"""Measures rank 0's memory and time in an export of a sharded model, beside PyTorch's own way.

torchrun --standalone --nproc-per-node 2 benchmarks/sharded_export.py
"""

import argparse
import contextlib
import socket
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import ema_sidecar as es
from ema_sidecar.integrations.export import save_pretrained
from memory import peak_of

SHARD_SIZE = "200MB"


def measure(title: str, export: Callable[[str], None], parent: str) -> None:
    dist.barrier()
    start = time.perf_counter()
    growth = peak_of(lambda: export(f"{parent}/export")) / 2**20
    seconds = time.perf_counter() - start
    if dist.get_rank() == 0:
        print(f"| {title} | {growth:.0f} MiB | {seconds:.1f} s |", flush=True)


def main(layers: int) -> None:
    dist.init_process_group("gloo")
    model = GPT2LMHeadModel(GPT2Config(n_embd=1024, n_head=16, n_layer=layers))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)

    def gathering(folder: str) -> None:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_model_state_dict(model, options=options)
        state.pop("lm_head.weight", None)  # It is tied.
        model.save_pretrained(folder, state_dict=state, max_shard_size=SHARD_SIZE)

    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        for route in "daemons", "other ranks":
            # With a host name of its own, a rank's daemon is out of rank 0's reach.
            apart = mock.patch.object(socket, "gethostname", return_value=str(dist.get_rank()))
            with apart if route == "other ranks" else contextlib.nullcontext():
                tracker = es.Tracker(
                    model, name="export-benchmark", schedule=es.Uniform(), if_exists="replace"
                )

            def ours(folder: str, tracker: es.Tracker = tracker) -> None:
                save_pretrained(tracker, model, folder, max_shard_size=SHARD_SIZE)

            with tracker:
                tracker.wait()
                measure(f"`save_pretrained`, from the {route}", ours, folders[0])
        measure("a full `state_dict`, then transformers' `save_pretrained`", gathering, folders[0])
        dist.barrier()
    if dist.get_rank() == 0:
        es.Client().delete("export-benchmark", checkpoints=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="24 is GPT-2 355M")
    torch.set_num_threads(1)
    main(**vars(parser.parse_args()))
