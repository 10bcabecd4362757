"""The shards of one model in one process, so that a test decides when each of them pushes."""

import contextlib
import dataclasses
import uuid

import torch

import ema_sidecar as es
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._torch._weights import Weights
from ema_sidecar._tracking._settings import Settings
from ema_sidecar._tracking._tracker_core import TrackerCore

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
    def __init__(self, rank, count, job_id, shapes, name, schedule, **options):
        self.place, self.shapes = (rank, count), shapes
        cuts = {key: cut(key, w, rank, count) for key, w in weights_at(0, shapes).items()}
        self.tensors = {key: part.clone() for key, (part, _) in cuts.items()}

        class OfShard(Settings):
            def to_native(self, inbox):
                native = super().to_native(inbox)
                native.set_shard(rank, count, job_id)
                return native

        weights = Weights(self.tensors)
        plain = weights.entries
        weights.entries = lambda: [dataclasses.replace(e, part=cuts[e.name][1]) for e in plain()]
        self._core = TrackerCore(weights, name, schedule, OfShard(**options), Ranks())
        self._core.give_up_name()  # Or the next would take it for its own earlier self.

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
    return [
        Shard(rank, len(addresses), job_id, shapes, address=address, **options)
        for rank, address in enumerate(addresses)
    ]


def check(snapshot, shapes=SHAPES):
    expected = weights_at(snapshot.step, shapes)
    torch.testing.assert_close(snapshot.state_dict(), expected, rtol=0, atol=0)
    return snapshot.step


@contextlib.contextmanager
def starting(name, **common):
    """Yields a function that starts a shard on each of some daemons. All are closed at the end."""
    made = []

    def start(daemons, **options):
        made.extend(start_shards(name, [one.address for one in daemons], **common, **options))
        return made[-len(daemons) :]

    yield start
    for shard in made:
        with contextlib.suppress(es.Error):
            shard.close()
