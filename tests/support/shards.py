"""The shards of one model in one process, so that a test decides when each of them pushes."""

import dataclasses
import uuid

import torch

import ema_sidecar as es
from ema_sidecar._torch._weights import Weights

SHAPES = {"rows": (5, 2), "columns": (3, 4, 2), "flat": (2, 3), "one row": (1, 3)}
DIMS = {"rows": 0, "columns": 1, "one row": 0}


def weights_at(step, shapes=SHAPES):
    """Every element differs, and tells which step it is of."""
    return {
        name: torch.arange(torch.Size(shape).numel()).view(shape) % 64 / 64 + step
        for name, shape in shapes.items()
    } | {"count": torch.tensor(step)}


def cut(name, whole, rank, count):
    """A rank's part of a tensor, as torch.chunk would give it, and where that is."""
    if name == "count":
        return whole, None
    dim, tensor = DIMS.get(name, 0), whole if name in DIMS else whole.flatten()
    size = -(-tensor.shape[dim] // count)
    first = min(rank * size, tensor.shape[dim])
    start = [first if axis == dim else 0 for axis in range(tensor.dim())]
    part = tensor.narrow(dim, first, min(size, tensor.shape[dim] - first))
    return part, (whole.shape, start, name not in DIMS)


class Shard(es.Tracker):
    def __init__(self, rank, count, job_id, shapes, **options):
        self.place, self.job_id, self.shapes = (rank, count), job_id, shapes
        cuts = {key: cut(key, w, rank, count) for key, w in weights_at(0, shapes).items()}
        self.tensors = {key: part.clone() for key, (part, _) in cuts.items()}
        self.parts = {key: where for key, (_, where) in cuts.items()}
        super().__init__(self.tensors, **options)

    def _prepare(self, source, options):
        options.set_shard(*self.place, self.job_id)
        weights = Weights(source)
        plain = weights.entries
        weights.entries = lambda: [dataclasses.replace(e, part=self.parts[e.name]) for e in plain()]
        return weights

    def take(self, steps=1, *, wait=True):
        for _ in range(steps):
            for key, whole in weights_at(self.step + 1, self.shapes).items():
                self.tensors[key].copy_(cut(key, whole, *self.place)[0])
            self.push(self.step + 1)
        if wait:
            self.wait()


def start_shards(name, addresses, shapes=SHAPES, **options):
    """By default at decay 0, so that the average of a step is `weights_at` that step."""
    job_id, options = uuid.uuid4().hex, {"schedule": es.Constant(0), "name": name, **options}
    shards = []
    for rank, address in enumerate(addresses):
        shards.append(Shard(rank, len(addresses), job_id, shapes, address=address, **options))
        # Or the next would take it for its own earlier self.
        del es._open_trackers.by_name[shards[-1]._key]
    return shards


def check(snapshot, shapes=SHAPES):
    expected = weights_at(snapshot.step, shapes)
    torch.testing.assert_close(snapshot.state_dict(), expected, rtol=0, atol=0)
    return snapshot.step
