"""A teacher on every rank, whether the ranks are replicas, shards or both."""

import sys
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from scenarios.callbacks import job_of
from torch.nn.parallel import DistributedDataParallel

import ema_sidecar as es
from no_gpu import frameworks_on_the_host
from sharded_runs import (
    RATE,
    ROWS,
    SCHEDULE,
    close,
    deepspeed_config,
    gathered,
    language_model,
    shard,
    trainable,
    trainer_for,
)
from teachers import History, assert_holds, teacher_of
from training import assert_same_bits


def prepared(here, sharding, student, teacher):
    """Returns the two as they run, and the optimizer."""
    job = job_of(here, sharding)
    if job.stage:
        config, deepspeed = deepspeed_config(job), sys.modules["deepspeed"]
        optimizer = torch.optim.AdamW(trainable(student), RATE)
        student = deepspeed.initialize(None, student, optimizer, config=config)[0]
        return student, deepspeed.initialize(model=teacher, config=config)[0], student
    if sharding == "ddp":
        student = DistributedDataParallel(student)
    else:
        student, teacher = shard(job, student), shard(job, teacher)
    return student, teacher, torch.optim.AdamW(trainable(student), RATE)


def follows(here, sharding, lag):
    plain, lag = language_model().eval(), int(lag)
    student, teacher, optimizer = prepared(here, sharding, language_model(), teacher_of(plain))
    history = History(weights := gathered(student), SCHEDULE)
    with es.Tracker(student, name=here.name, schedule=SCHEDULE, optimizer=optimizer) as tracker:
        tracker.teach(teacher, every=2, lag=lag)
        for step in range(1, 7):
            inputs = ROWS[2 * step + 20 * here.rank :][:2]
            with torch.no_grad():  # It leaves gathered weights behind.
                found = teacher(inputs).logits
            plain.load_state_dict(history.taught(step - 1, 2, lag))
            close(found, plain(inputs).logits.detach(), 0.02 if sharding == "fsdp1" else 1e-4)
            loss = student(inputs, labels=inputs).loss
            student.backward(loss) if student is optimizer else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.01 * (here.rank == step % 2))  # Either rank is the late one in turn.
            tracker.push()
            weights.update(gathered(student))
            history.update()
        assert_holds(gathered(teacher), history.taught(6, 2, lag))
        dist.barrier()


def refused(here):
    job = job_of(here, "fsdp2")
    student = shard(job, language_model())
    with es.Tracker(student, name=here.name, schedule=SCHEDULE, timeout=0.5) as tracker:
        with pytest.raises(es.Mismatch, match="shard the teacher as the model is sharded"):
            tracker.teach(language_model())
        teacher = shard(job, language_model())
        if here.rank == 0:
            with pytest.raises(es.Unavailable, match="rank 1 did not join this call"):
                tracker.teach(teacher)
        dist.barrier()
    with es.Tracker(language_model(), schedule=SCHEDULE) as tracker:
        with pytest.raises(es.Mismatch, match=r"given teach\(\) a different every"):
            tracker.teach(language_model(), every=1 + here.rank)
        with pytest.raises(es.Mismatch, match="is sharded in the teacher, but not in the model"):
            tracker.teach(teacher)
        with pytest.raises(es.Mismatch, match="has shape"):
            tracker.teach(language_model(vocab_size=101 + here.rank))
        tracker.teach(teacher := language_model())
        shard(job, teacher)
        with pytest.raises(es.Mismatch, match="shard"):
            tracker.push()
        dist.barrier()
    if here.rank == 0:  # A learner among ranks that keep no average.
        with es.Tracker(student := language_model(), schedule=SCHEDULE, timeout=0.3) as tracker:
            tracker.teach(teacher := teacher_of(student))
            tracker.push()
        assert_same_bits(teacher.state_dict(), student.state_dict())


@frameworks_on_the_host()
def resumed(here, sharding):
    """The trainer does not save this teacher, so the callback does."""

    def train(checkpoint):
        job = job_of(here, sharding)
        job.options["name"], job.resume = None, checkpoint
        trainer = trainer_for(job)
        trainer.args.eval_strategy = "no"
        teacher = shard(job, teacher_of(language_model(), torch.bfloat16))
        job.ema.teach(teacher, every=3)
        seen = []

        class Look(transformers.TrainerCallback):
            def on_step_begin(self, *_, **__):
                seen.append(gathered(teacher))

        trainer.add_callback(Look())
        trainer.train(checkpoint and str(checkpoint))
        return seen, job

    whole, job = train(None)
    assert not torch.equal(whole[4]["lm_head.weight"], whole[0]["lm_head.weight"])
    dist.barrier()
    assert_same_bits(train(here.folder / "checkpoint-4")[0][0], whole[4])
    state = job.ema._packed(job.ema.state_dict, None)  # As a checkpoint in one file has it.
    if here.rank == 0:
        saved = state["teachers"]["0"]["tensors"]
        assert_same_bits(saved, {name: whole[-1][name] for name in saved})
        assert "lm_head.weight" in saved
