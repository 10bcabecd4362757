"""Some of a tensor's elements, as boxes. Every kind of shard can be put so, and cut from that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ema_sidecar import _native

Corner: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Boxes:
    """The boxes do not overlap, and none is empty."""

    shape: tuple[int, ...]  # Of the whole tensor.
    dtype: torch.dtype
    boxes: Mapping[Corner, Tensor]
    lack: str = ""  # Why some are not here, if that is known.

    @classmethod
    def of(cls, values: Tensor, part: _native.Part | None = None) -> Boxes:
        """Views of `values`, which are that part of a tensor, or else all of it."""
        whole, start, is_flat = part or (values.shape, (0,) * values.dim(), False)
        shape = tuple(whole)
        boxes = _cut(shape, start[0], values) if is_flat else [(tuple(start), values)]
        return cls(shape, values.dtype, dict(boxes) if values.numel() > 0 else {})

    @classmethod
    def joined(cls, some: Sequence[Boxes], lack: str) -> Boxes:
        """Of ranks that have the same box, the first counts."""
        boxes = {corner: box for one in some[::-1] for corner, box in one.boxes.items()}
        return cls(some[0].shape, some[0].dtype, boxes, lack)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Boxes:
        boxes = {tuple(corner): box for corner, box in record["boxes"]}
        return cls(tuple(record["shape"]), record["dtype"], boxes, record.get("lack", ""))

    def record(self) -> dict[str, Any]:
        """As a file has it."""
        record = {"shape": self.shape, "dtype": self.dtype, "boxes": list(self.boxes.items())}
        return record | ({"lack": self.lack} if self.lack else {})

    def layout(self) -> list[list[list[int]]]:
        """Each box's corner and shape."""
        return [[list(corner), list(box.shape)] for corner, box in self.boxes.items()]

    def outline(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @property
    def is_whole(self) -> bool:
        return sum(box.numel() for box in self.boxes.values()) == math.prod(self.shape)

    def whole(self) -> Tensor:
        whole = self.take(self.shape)
        assert whole is not None
        return whole

    def take(self, shape: Sequence[int], part: _native.Part | None = None) -> Tensor | None:
        """A part of this shape, or None if some of it is not here. It may be a view."""
        wanted = Boxes.of(torch.empty(tuple(shape), device="meta"), part).boxes
        found = [
            (corner, at, inner)
            for corner, target in wanted.items()
            for at, box in self.boxes.items()
            if (inner := _inside(box, at, corner, target.shape)).numel() > 0
        ]
        pieces = [inner for *_, inner in found]
        if sum(piece.numel() for piece in pieces) != math.prod(shape):
            return None
        if len(pieces) == 1 and pieces[0].shape == tuple(shape):
            return pieces[0]
        if pieces and len(pieces) == len(wanted) and _follow_each_other(pieces):
            return pieces[0].as_strided((math.prod(shape),), (1,)).view(tuple(shape))
        values = torch.empty(tuple(shape), dtype=self.dtype, device="cpu")
        targets = Boxes.of(values, part).boxes
        for corner, at, inner in found:
            _inside(targets[corner], corner, at, self.boxes[at].shape).copy_(inner)
        return values


def _follow_each_other(pieces: Sequence[Tensor]) -> bool:
    """Whether they lie in one storage, in their order and with no gap."""
    storages = {piece.untyped_storage().data_ptr() for piece in pieces}
    ends_meet = (a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(pieces))
    return len(storages) == 1 and all(piece.is_contiguous() for piece in pieces) and all(ends_meet)


def _inside(box: Tensor, at: Corner, corner: Iterable[int], shape: Iterable[int]) -> Tensor:
    """What `box`, which lies at `at`, has of another box."""
    spans = zip(at, corner, shape, strict=True)
    return box[tuple(slice(max(c - a, 0), max(c + size - a, 0)) for a, c, size in spans)]


def _cut(shape: tuple[int, ...], start: int, values: Tensor) -> Iterator[tuple[Corner, Tensor]]:
    """A flat range is the end of one row, whole rows, and the beginning of another."""
    if not shape:
        yield (), values.view(())
        return
    row = math.prod(shape[1:])
    while len(values):
        index, within = divmod(start, row)
        if within == 0 and (count := len(values) // row * row):
            yield (index,) + (0,) * len(shape[1:]), values[:count].view(-1, *shape[1:])
        else:
            count = min(row - within, len(values))
            for corner, box in _cut(shape[1:], within, values[:count]):
                yield (index, *corner), box[None]
        start, values = start + count, values[count:]
