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


def test_deepspeed_zero_3(torchrun, daemon, tcp_daemon):
    torchrun(2, [daemon, tcp_daemon], "zero3")


def test_deepspeed_lends_at_every_stage_given_its_engine_or_its_optimizer(torchrun, daemon):
    torchrun(2, [daemon], "zero_lends")
