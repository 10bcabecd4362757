"""Turns what ``push_delta`` is given into plain host memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from ema_sidecar import _native
from ema_sidecar._arguments import text
from ema_sidecar._errors import InvalidArgument
from ema_sidecar._torch._entries import spec_of, why_unreadable
from ema_sidecar._torch._shards import memory_of

# Dense, sparse, or some rows' indices and then those rows.
Delta: TypeAlias = Tensor | tuple[Tensor, Tensor]


def _rows_and_values(name: str, delta: Delta) -> tuple[Tensor | None, Tensor]:
    match delta:
        case Tensor() if delta.layout == torch.sparse_coo and delta.sparse_dim() == 1:
            return delta._indices()[0], delta._values()
        case Tensor():
            return None, memory_of(delta) if delta.layout == torch.strided else delta.to_dense()
        case (Tensor() as rows, Tensor() as values):
            if rows.dtype not in (torch.int32, torch.int64) or rows.dim() != 1:
                raise InvalidArgument(f'the rows of "{name}" must be a vector of int32 or int64')
            return rows, values
    raise TypeError(
        f'the delta of "{name}" must be a tensor, or a pair of tensors (row indices, rows), '
        f"not {delta!r:.60}"
    )


def to_native(deltas: Mapping[str, Delta], alive: list[Tensor]) -> list[_native.Delta]:
    """The result points into the tensors that it adds to `alive`."""
    if not isinstance(deltas, Mapping):
        raise TypeError(f"deltas must be a mapping of name to tensor, not {type(deltas).__name__}")
    result: list[_native.Delta] = []
    for name, delta in deltas.items():
        rows, values = _rows_and_values(text("a tensor's name", name), delta)
        if problem := why_unreadable(values):
            raise InvalidArgument(f'the delta of "{name}" cannot be read: {problem}')
        alive.append(values.detach().cpu().resolve_conj().resolve_neg().contiguous())
        indices = None if rows is None else rows.tolist()
        result.append((spec_of(name, values), alive[-1].data_ptr(), indices))
    return result
