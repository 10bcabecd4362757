"""DTensor and FSDP2, wherever this release of torch keeps them."""

import contextlib
import importlib
from unittest import mock

import torch

from releases import has

dtensor = importlib.import_module(
    f"torch.distributed.{'tensor' if has('torch', '2.5') else '_tensor'}"
)


def fully_shard(model, mesh):
    if has("torch", "2.6"):
        return importlib.import_module("torch.distributed.fsdp").fully_shard(model, mesh=mesh)
    from torch.distributed._composable import fsdp

    if mesh.device_type == "cpu":
        _stand_in_for_a_gpu(fsdp)
    return fsdp.fully_shard(model, mesh=mesh)


def _stand_in_for_a_gpu(fsdp):
    """These releases use CUDA streams on any device, and an average that gloo cannot reduce to."""
    for name in ("Stream", "Event", "current_stream"):
        setattr(torch.cuda, name, lambda *_, **__: mock.Mock())
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    fsdp._fsdp_collectives._get_gradient_divide_factors = lambda *_: (1, 1)
