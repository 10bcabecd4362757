"""Boxes of any shape are cut exactly, and a state in parts loads as its documented format says."""

import itertools
import math
import random

import pytest
import torch

import ema_sidecar as es
from ema_sidecar._torch._boxes import Boxes


@pytest.mark.parametrize("seed", range(4))
def test_any_range_or_box_is_cut_from_any_flat_ranges(seed):
    pick = random.Random(seed)
    for _ in range(50):
        shape = [pick.randint(1, 5) for _ in range(pick.randint(0, 4))]
        count = math.prod(shape)
        whole = torch.arange(count).view(shape)
        cuts = sorted([0, count, *(pick.randint(0, count) for _ in range(3))])
        ranges = [
            Boxes.of(whole.view(-1)[start:end].clone(), (shape, [start], True))
            for start, end in itertools.pairwise(cuts)
        ]
        start, end = sorted(pick.randint(0, count) for _ in range(2))
        corner = [pick.randrange(size) for size in shape]
        box = whole[tuple(slice(at, pick.randint(at + 1, 5)) for at in corner)]
        for source in Boxes.joined(ranges, ""), Boxes.of(whole):
            found = source.take([end - start], (shape, [start], True))
            assert torch.equal(found, whole.view(-1)[start:end])
            assert torch.equal(source.take(box.shape, (shape, corner, False)), box)
        some = Boxes.joined(
            [one for one in ranges if one.boxes][1:] or [Boxes.of(whole[None][:0])], ""
        )
        assert some.take(shape) is None


def test_a_state_of_the_format_parts_1_loads(track, tmp_path):
    weight = torch.arange(6.0).view(3, 2)
    for rank, (first, rows) in enumerate([(0, weight[:2]), (2, weight[2:])]):
        record = {"shape": (3, 2), "dtype": torch.float32, "boxes": [((first, 0), rows.clone())]}
        torch.save({"id": "7", "tracks": {"default": {"w": record}}}, tmp_path / f"rank-{rank}.pt")
    progress = {"step": 9, "samples": 0, "samples_at_start": 0}
    index = {"format": "parts 1", "step": 9, "samples": 0, "rules": {"w": "average"}}
    index["tracks"] = {"default": {"schedule": "", **progress, "tensors": {}}}
    index["parts"] = {"folder": str(tmp_path), "id": "7", "files": ["rank-0.pt", "rank-1.pt"]}

    tracker = track({"w": torch.zeros(3, 2)})
    tracker.load_state_dict(index)
    snapshot = tracker.snapshot()
    assert (snapshot.step, snapshot.state_dict()["w"].tolist()) == (9, weight.tolist())
    with pytest.raises(es.NotFound, match=r"in parts, and .*elsewhere/rank-0\.pt is missing"):
        tracker.load_state_dict(index | {"parts": index["parts"] | {"folder": "elsewhere"}})
