"""Swaps an average into a model, on one rank or on several."""

from collections.abc import Callable

import torch

from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._torch import _loading, _shards
from ema_sidecar._torch._entries import Entry
from ema_sidecar._torch._swap import KeptWeights
from ema_sidecar._tracking._tracker_core import TrackerCore


def swap_in(
    kept: KeptWeights,
    read: Callable[[], dict[str, torch.Tensor]],
    end_loans: Callable[[], None],
    ranks: Ranks,
    is_sharded: bool = False,
    tracker: TrackerCore | None = None,
) -> None:
    """Begins a `Swap`. If that fails on any rank, it raises on all.

    Args:
        read: Returns the average by name, checked against the model. The main process calls it,
            or for a sharded model each process, for its own parts.
        tracker: Has the slot that the training weights are kept in.
    """
    values: dict[str, torch.Tensor] = {}
    entries: list[Entry] = []
    buffer = torch.empty(0)

    def read_names() -> list[str]:
        _loading.check_writable(kept.source)
        values.update(read())
        return list(values)

    def keep() -> None:
        nonlocal buffer
        entries.extend(entry for entry in _shards.local_entries(kept.source) if entry.name in names)
        end_loans()
        buffer = ranks.buffer_for(entry.tensor for entry in entries if not is_sharded)
        kept.keep(entries, None if tracker is None else tracker.borrow_slot())

    def write_shared() -> None:
        # A rank that has failed still takes part in the broadcasts, or the others would wait.
        failures = []
        for entry in {id(entry.tensor): entry for entry in entries}.values():
            value = ranks.share_tensor(values.pop(entry.name, None), entry.tensor, buffer)
            try:
                _loading.write(kept.source, [(entry, value)])
            except BaseException as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def write_own() -> None:
        _loading.write(kept.source, [(entry, values[entry.name]) for entry in entries])

    if is_sharded:
        ranks.agree(lambda: bool(read_names()))
    names = set(values if is_sharded else ranks.share(read_names))
    ranks.agree(keep)
    ranks.agree(write_own if is_sharded or ranks.count == 1 else write_shared)
