"""Loads the libraries that the arguments name, in that order, and then uses each with a daemon."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile


def load_extension():
    """Without its package, which would import torch first."""
    folders = importlib.util.find_spec("ema_sidecar").submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("ema_sidecar._native", folders)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def use_all():
    import grpc
    import torch
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    import ema_sidecar as es

    weights, name = {"w": torch.zeros(2)}, f"order-{os.getpid()}"
    with es.Tracker(weights, name=name, schedule=es.Constant(0.5), if_exists="replace") as tracker:
        weights["w"] += 3
        tracker.push()
        average = tracker.snapshot().state_dict()["w"][0].item()
    with grpc.insecure_channel(tracker.address) as channel:
        serving = b"\x08\x01"
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == serving
    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            writer.add_scalar("average", average)
        assert EventAccumulator(folder).Reload().Scalars("average")[0].value == 1.5


if __name__ == "__main__":
    for library in sys.argv[1:]:
        if library == "extension":
            load_extension()
        else:
            importlib.import_module(library.replace("tensorboard", "tensorboard.summary"))
    use_all()
    print("all work")
