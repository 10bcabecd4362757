"""Shows a rank's boxes to ``torch.distributed.checkpoint``, where no DTensor can describe them."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed._shard.sharded_tensor.metadata import ShardedTensorMetadata, TensorProperties
from torch.distributed._shard.sharded_tensor.shard import Shard

from ema_sidecar._torch._boxes import Boxes


class ShardedBoxes(ShardedTensor):
    """Unlike its base, it knows nothing of the other ranks, and needs no process group.

    It is pickled as plain data, which ``weights_only`` loads.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    boxes: Boxes

    def __new__(cls, boxes: Boxes) -> ShardedBoxes:
        made: ShardedBoxes = torch.Tensor._make_wrapper_subclass(
            cls, boxes.shape, dtype=boxes.dtype, device=torch.device("cpu")
        )
        return made

    def __init__(self, boxes: Boxes) -> None:
        self.boxes = boxes
        # A load misreads the whole state if a tensor has no shard, so an empty one lies at its end.
        nothing = torch.empty((0,) * len(boxes.shape), dtype=boxes.dtype, device="cpu")
        self._local_shards = [
            Shard(box, ShardMetadata(list(corner), list(box.shape), "cpu"))
            for corner, box in (boxes.boxes or {boxes.shape: nothing}).items()
        ]
        self._metadata = ShardedTensorMetadata(
            [shard.metadata for shard in self._local_shards],
            torch.Size(boxes.shape),
            TensorProperties(boxes.dtype),
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, (), None, None, iter(self.boxes.record().items())

    def __deepcopy__(self, memo: Any) -> ShardedBoxes:
        boxes = {corner: box.clone() for corner, box in self.boxes.boxes.items()}
        return ShardedBoxes(Boxes(self.boxes.shape, self.boxes.dtype, boxes))

    def new_empty(self, *_: Any, **__: Any) -> ShardedBoxes:
        """An asynchronous save makes its copy with this, and then copies the attributes."""
        return ShardedBoxes(Boxes(self.boxes.shape, self.boxes.dtype, {}))

    def __del__(self) -> None:
        """The base has a registration to undo."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedBoxes(shape={list(self.shape)}, boxes={self.boxes.layout()})"
