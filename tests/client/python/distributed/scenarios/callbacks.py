"""What a callback does beyond a plain run, with a sharded model."""

import shutil
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch import strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from scenarios.export import loaded

import ema_sidecar as es
from ema_sidecar.integrations import lightning as for_lightning
from ema_sidecar.integrations.export import save_pretrained
from no_gpu import frameworks_on_the_host
from sharded_runs import (
    DATA,
    SCHEDULE,
    Job,
    LlamaDecoderLayer,
    batches,
    close,
    gathered,
    language_model,
    lightning_module,
    trainer_for,
)
from training import assert_same_bits


def job_of(here, sharding, steps=6):
    return Job(sharding, False, here.folder, {"name": here.name, "schedule": SCHEDULE}, steps)


@frameworks_on_the_host()
def best_and_later(here, sharding):
    """The best checkpoint's average comes back, and is then read with no training."""
    job, scores = job_of(here, sharding), iter([3, 1, 2])
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_steps": 2}
    trainer = trainer_for(job, greater_is_better=False, **best)
    trainer.compute_metrics = lambda _: {"score": next(scores, 0)}
    trainer.train()
    job.oracle.values = torch.load(here.folder / "oracle")
    assert job.ema.state_dict()["step"] == 4
    trainer.evaluate()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    if here.rank == 0:  # The daemons still have it.
        save_pretrained(job.ema, job.model, here.folder / "export")
        close(loaded(here.folder / "export"), job.average)

    # The trainer shards this model only as its evaluation begins.
    later, index = job_of(here, sharding), here.folder / "checkpoint-4" / "ema_sidecar.pt"
    weights, trainer = language_model().state_dict(), trainer_for(later)
    later.oracle = job.oracle
    later.ema.load_state_dict(torch.load(index))
    trainer.evaluate()
    assert later.evaluations > 0
    assert_same_bits(gathered(trainer.model), weights)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    dist.barrier()
    if here.rank == 0:
        _read_in_one_process(here, index, job.average)


def _read_in_one_process(here, index, average):
    save_pretrained(torch.load(index), language_model(), here.folder / "offline")
    close(loaded(here.folder / "offline"), average)
    with es.Tracker(language_model(), name=f"{here.name}-whole", schedule=SCHEDULE) as tracker:
        tracker.load_state_dict(torch.load(index))
        close(tracker.snapshot().state_dict(), average)

        def refused(kind, words):
            with pytest.raises(kind, match=words):
                tracker.load_state_dict(torch.load(index))
            assert tracker.step == 4

        part = index.with_name("ema_sidecar") / "rank-1.pt"
        shutil.copy(here.folder / "checkpoint-2" / "ema_sidecar" / "rank-1.pt", part)
        refused(es.InvalidArgument, "rank-1.pt is a part of another checkpoint")
        part.write_bytes(part.read_bytes()[:500])
        refused(es.InvalidArgument, "rank-1.pt: this part .* cannot be read")
        part.unlink()
        refused(es.NotFound, "rank-1.pt is missing")


@frameworks_on_the_host()
def changed_model(here, sharding):
    job = job_of(here, sharding, 4)

    class Grow(transformers.TrainerCallback):
        def on_step_begin(self, _, state, *__, **___):
            if state.global_step == 2:
                for model in job.model, job._plain:
                    model.register_buffer("late", torch.ones(2))
                job.oracle.values["late"] = torch.ones(2).double()

    trainer = trainer_for(job)
    trainer.add_callback(Grow())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert any('changed in "late"' in str(one.message) for one in caught) == (here.rank == 0)
    close(es.Client(here.addresses).snapshot(here.name, min_step=4).state_dict(), job.average)


@frameworks_on_the_host()
def lightning_saves(here, sharding, kind):
    """During an evaluation, with weights alone, and after the fit. Each is then evaluated."""
    job = job_of(here, sharding)
    module = lightning_module(job)
    module.on_validation_epoch_end = lambda: trainer.save_checkpoint(here.folder / "during")

    def new_trainer(ema):
        if sharding == "fsdp2":
            sizes = dist.get_world_size(), 1
            strategy = strategies.ModelParallelStrategy(*sizes, kind == "sharded")
        else:
            policy = {LlamaDecoderLayer}
            strategy = strategies.FSDPStrategy(auto_wrap_policy=policy, state_dict_type=kind)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
        steps = {"max_steps": 2, "val_check_interval": 2, "num_sanity_val_steps": 0}
        place = {"accelerator": "cpu", "devices": dist.get_world_size(), "strategy": strategy}
        return pl.Trainer(
            plugins=TorchElasticEnvironment(), callbacks=[ema], **place, **quiet, **steps
        )

    ema = for_lightning.EMACallback(**job.options)
    trainer = new_trainer(ema)
    trainer.fit(module, batches(), batches(DATA[:6]))
    trainer.save_checkpoint(here.folder / "after")
    trainer.save_checkpoint(here.folder / "weights", weights_only=True)
    for path in "during", "after", "weights":
        other = job_of(here, sharding)
        other.oracle = job.oracle
        trainer = new_trainer(ema := for_lightning.EMACallback(**job.options))
        trainer.validate(lightning_module(other), batches(DATA[:6]), here.folder / path)
        assert other.evaluations > 0
        assert_same_bits(gathered(trainer.strategy.model), job.weights)
    other.ema = ema
    other.check_export(other.model)
