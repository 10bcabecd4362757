"""The archive of format 1, which every release must read. archive-1/ is never written again."""

import shutil
from pathlib import Path

import pytest
import torch

import ema_sidecar as es
import post_hoc

FIXTURE = Path(__file__).parent / "archive-1"
SCHEDULE = es.PostHoc(archive_every=2)
STEPS = 7

pytestmark = pytest.mark.filterwarnings("ignore:.*too sparse")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.small = torch.nn.Parameter(torch.zeros(3))
        self.large = torch.nn.Parameter(torch.zeros(2))
        self.frozen = torch.nn.Parameter(torch.arange(2.0), requires_grad=False)
        self.register_buffer("count", torch.tensor(0))

    @torch.no_grad()
    def go_to(self, step):
        self.small.fill_(step)
        self.large.fill_(1e6 * step)
        self.count.fill_(step)


def check(client, steps):
    state = client.snapshot("net", sigma_rel=0.15, step=steps[-1]).state_dict()
    expected = post_hoc.synthesis(list(torch.arange(1.0, 9)), steps, (0.05, 0.1), 0.15).item()
    assert state["small"].tolist() == pytest.approx([expected] * 3, rel=2e-3)
    assert state["large"].tolist() == pytest.approx([1e6 * expected] * 2, rel=1e-5)
    assert (state["frozen"].tolist(), state["count"]) == ([0, 1], steps[-1])


def test_the_archive_is_read_and_goes_on(new_daemon, track):
    daemon = new_daemon()
    shutil.copytree(FIXTURE, daemon.state)
    client = daemon.start().client
    check(client, [2, 4, 6])
    check(client, [2, 4, 6, STEPS])
    net = Net()
    net.go_to(8)
    with track(net, SCHEDULE, name="net", address=daemon.address, if_exists="resume") as tracker:
        tracker.push(8)
    check(client, [2, 4, 6, 8])
