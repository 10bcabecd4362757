import gc

import pytest
import torch

from ema_sidecar import _open_trackers


@pytest.fixture(autouse=True)
def _one_thread():
    """The networks are so small that threads would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _close_what_is_left(new_daemon):
    """A drop-in that a cycle or a traceback keeps must not outlive its test's daemon."""
    before = set(_open_trackers.by_name)
    yield
    if _open_trackers.by_name.keys() - before:
        gc.collect()
    for key in _open_trackers.by_name.keys() - before:
        _open_trackers.by_name[key].close()
