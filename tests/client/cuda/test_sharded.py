"""Each kind of sharding under each framework, in a job of one rank, with the weights on a GPU."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from drop_ins import KINDS
from training import one_rank, reset_accelerate

ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test"}
SHARDINGS = ["fsdp2", "fsdp1", "fsdp1-flat", "zero1", "zero2", "zero3"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def job(card, name, tmp_path, sharding):
    from no_gpu import frameworks_on_the_host
    from sharded_runs import SCHEDULE, Job

    accelerator = {"DS_ACCELERATOR": "cpu"} if card.device == "cpu" else {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ALONE | MEETING | accelerator))
        if sharding.startswith("zero"):
            deepspeed = pytest.importorskip("deepspeed")
            stack.callback(_forget_the_job, deepspeed)
            # ZeRO-3 replaces it for good.
            stack.enter_context(
                mock.patch("torch.nn.functional.linear", torch.nn.functional.linear)
            )
        stack.enter_context(one_rank(card.device))
        stack.callback(reset_accelerate)
        if card.device == "cpu":
            stack.enter_context(frameworks_on_the_host())
        yield Job(sharding, False, tmp_path, {"name": name, "schedule": SCHEDULE}, 6, card.device)


def _forget_the_job(deepspeed):
    """It keeps the process groups in globals, and transformers keeps its settings."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("framework", ["tracker", "lightning", "trainer", "accelerate"])
def test_a_run_lends_evaluates_saves_and_exports(card, job, name, framework):
    import sharded_runs

    model = getattr(sharded_runs, f"under_{framework}")(job)
    assert job.evaluations > 0
    job.check_export(model)
    if framework == "tracker":
        job.ema.close()
    stats = card.daemon.client.stats(name)
    assert (stats.step, stats.skipped, stats.capture) == (6, 0, "lend")
    sharded_runs.close(card.daemon.client.snapshot(name).state_dict(), job.oracle.values)


@pytest.mark.parametrize("sharding", SHARDINGS[:3])
def test_a_drop_in(card, job, name):
    from sharded_runs import ROWS, close, gathered, shard, trainable

    kind, model = KINDS["torch_ema"], shard(job, job.model.to(card.device))
    optimizer = torch.optim.AdamW(trainable(model), 0.02)
    options = {"decay": 0.8, "use_num_updates": False, "optimizer": optimizer}
    ema = kind.make(model, name=name, named_by=model, **options)
    job.begin(model)
    for step, inputs in enumerate(ROWS[:12].to(card.device).split(2)):
        model(inputs, labels=inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        kind.update(ema, model, step)
        job.follow(model)
    with ema.average_parameters():
        close(gathered(model), job.oracle.values)
    close(gathered(model), job.weights, 0)
    close(card.daemon.client.snapshot(name).state_dict(), job.oracle.values)
