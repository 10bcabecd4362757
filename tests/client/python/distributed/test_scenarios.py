"""Sharded training in real torchrun jobs on gloo. Each job has many scenarios, for its imports."""

from pathlib import Path

import pytest

from forked_ranks import torchrun
from releases import before

pytestmark = pytest.mark.timeout(900)

# A framework, a sharding, and the kind of the framework's checkpoint.
CELLS = [
    *(f"tracker:{one}:sharded" for one in ("fsdp1", "tp", "zero1", "zero3")),
    *(f"lightning:{one}" for one in ("fsdp2:full", "hsdp:sharded", "fsdp1:full")),
    *(f"lightning:{one}:sharded" for one in ("fsdp1-flat", "zero2", "zero3")),
    *(f"trainer:{one}" for one in ("fsdp2:sharded", "fsdp1:sharded", "fsdp1-flat:full")),
    *(f"trainer:{one}:sharded" for one in ("zero1", "zero3")),
    *(f"accelerate:{one}" for one in ("fsdp2:full", "fsdp1-flat:sharded")),
    *(f"accelerate:{one}:sharded" for one in ("zero2", "zero3")),
]
ON_TWO_RANKS = [
    "guide:launched",
    "fsdp1:lent:orig",
    "fsdp1:lent:flat",
    "drop_in:summoned:orig",
    "drop_in:pipeline",
    "unnamed:agree:none",
    "unnamed:agree:hsdp*2",
    "drop_in:zero:2",
    "export:earlier_snapshot",
    "export:adapter:fsdp2",
    "export:adapter:fsdp1",
    "export:streams",
    "callbacks:best_and_later:fsdp1-flat",
    "callbacks:best_and_later:zero3",
    "callbacks:changed_model:fsdp2",
    "callbacks:lightning_saves:fsdp2:sharded",
    "callbacks:lightning_saves:fsdp1:full",
    "fsdp1:tracked:flat:HYBRID_SHARD*2",
    "drop_in:follows:hsdp*2",
    "export:from_the_ranks:hsdp*2",
    "export:from_the_daemons:tp*2",
    *(f"teachers:follows:{one}" for one in ("ddp:0", "fsdp2:0", "fsdp1:1", "zero3:1", "hsdp:1*2")),
    "teachers:refused",
    "teachers:resumed:fsdp2",
    "lost_job:is_lost*2",
    "lost_job:goes_on*2",
    *(f"failures:dies:{call}" for call in ("swap:1", "save:0", "export:1", "file:0")),
    "failures:dies_in_a_load",
    "failures:raises",
    "failures:parts_ways",
    "failures:stays_away_and_is_slow",
    "failures:fails_to_create",
]
ON_THREE_RANKS = [
    "guide:launched",
    "fsdp1:tracked:orig:FULL_SHARD",
    "fsdp1:tracked:orig:SHARD_GRAD_OP",
    "fsdp1:tracked:flat:FULL_SHARD",
    "fsdp1:tracked:flat:NO_SHARD",
    "fsdp1:into_fsdp2",
    "fsdp1:refused",
    *(f"drop_in:follows:{sharding}" for sharding in ("fsdp2", "orig", "flat")),
    "drop_in:saved",
    *(f"drop_in:exported:{sharding}" for sharding in ("fsdp2", "flat")),
    "export:from_the_daemons:fsdp2",
    "export:from_the_ranks:fsdp1",
    "export:other_models",
]


@pytest.fixture
def job(name, tmp_path):
    def run(ranks, daemons, *scenarios):
        addresses = ",".join(one.address for one in daemons)
        script = Path(__file__).with_name("scenarios_job.py")
        torchrun(ranks, script, name, tmp_path, addresses, *scenarios)

    return run


def test_scenarios_on_two_ranks_and_then_on_three_that_resume_their_runs(job, daemon, tcp_daemon):
    runs = "without_an_average", "until_it_is_killed"
    killed = [f"frameworks:{run}:{cell}" for cell in CELLS for run in runs]
    job(2, [daemon], *killed, *ON_TWO_RANKS)
    resumed = [f"frameworks:resumed:{cell}" for cell in CELLS]
    job(3, [daemon, tcp_daemon], *resumed, *ON_THREE_RANKS)


@before("torch", "2.5")
def test_fsdp1_on_an_old_torch(job, daemon):
    forms = "orig:SHARD_GRAD_OP", "flat:FULL_SHARD"
    job(2, [daemon], *(f"fsdp1:tracked:{form}" for form in forms), "fsdp1:into_fsdp2")
