import gc

import pytest
import torch

from ema_sidecar import _open_trackers
from oracle import Oracle
from training import reset_accelerate


@pytest.fixture(autouse=True)
def _isolated(new_daemon):
    """Undoes what the frameworks keep in globals, and closes trackers before their daemons stop."""
    threads, earlier = torch.get_num_threads(), set(_open_trackers.by_name)
    torch.set_num_threads(1)
    gc.freeze()  # Each train() collects garbage, which is slow with this much imported.
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
    reset_accelerate()
    for key in _open_trackers.by_name.keys() - earlier:
        _open_trackers.by_name[key].close(failed=True)


class Follower(Oracle):
    """An oracle that knows a real step by its effect: the parameters have changed."""

    def __init__(self, model, schedule=None):
        super().__init__(model, schedule)
        self.last = self.parameters()

    def parameters(self):
        return torch.cat([one.detach().flatten() for one in self.source.parameters()])

    def follow(self):
        if not torch.equal(self.last, self.parameters()):
            self.last = self.parameters()
            self.update()

    def check_tensors(self, tensors):
        torch.testing.assert_close(
            dict(tensors), self.values, rtol=2e-6, atol=2e-6, check_dtype=False
        )


@pytest.fixture
def follower():
    return Follower
