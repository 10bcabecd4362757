"""Real torchrun jobs on gloo. Each rank checks against a float64 average of gathered weights."""

from pathlib import Path

import pytest

import forked_ranks
from releases import before, needs


@pytest.fixture
def torchrun(name, tmp_path):
    def run(ranks, daemons, *scenarios):
        addresses = ",".join(one.address for one in daemons)
        script = Path(__file__).with_name("job.py")
        forked_ranks.torchrun(ranks, script, name, tmp_path, addresses, *scenarios)

    return run


def test_two_ranks_on_one_daemon_and_then_three_on_two_from_their_checkpoint(
    torchrun, daemon, tcp_daemon
):
    scenarios = "ddp", "ddp_import", "fsdp2", "tp", "refusals", "second_thoughts", "failures"
    torchrun(2, [daemon], *scenarios)
    torchrun(3, [daemon, tcp_daemon], "resume_from_two", "fsdp2")


@before("torch", "2.5")
def test_an_old_torch_shards_in_one_dimension_and_refuses_two(torchrun, daemon):
    torchrun(2, [daemon], "ddp", "fsdp2", "tp", "two_dimensions_on_an_old_torch")


@needs("torch", "2.5")
def test_three_ranks_on_two_daemons_and_four_on_one(torchrun, daemon, new_daemon):
    torchrun(3, [daemon, new_daemon().start()], "ddp", "tp")
    torchrun(4, [daemon], "hsdp", "fsdp2_over_tp")


def test_deepspeed_zero_3_and_lending_at_every_stage(torchrun, daemon, tcp_daemon):
    torchrun(2, [daemon, tcp_daemon], "zero3", "zero_lends")


def test_a_rank_that_raises_before_its_first_tracker_is_not_waited_for(script, tmp_path):
    """Not under torchrun, which would end the other rank."""
    code = f"""
        import torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        weight = distribute_tensor(torch.ones(4), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
        dist.barrier()
        assert rank == 0
        es._distributed._pulse._TIMEOUTS_FOR_A_FIRST_PULSE = 10**6
        try:
            es.Tracker({{"w": weight}}, name=NAME, schedule=es.Uniform(), timeout=0.5)
        except es.Unavailable as error:
            print(error)
    """
    first, second = (script(code, RANK=str(rank), GLOO_SOCKET_IFNAME="lo") for rank in (0, 1))
    assert "rank 1 has not" in first.stdout.readline()
    assert second.wait() == 1
