"""Trains under each framework in two processes, and saves what each of them saw.

The frameworks are imported once, and the ranks are forked before anything else has happened.
"""

import contextlib
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ema_sidecar as es
from ema_sidecar.integrations.accelerate import AcceleratedTracker
from ema_sidecar.integrations.export import save_pretrained
from training import assert_same_bits, copy_of, network

FRAMEWORKS = {"accelerate", "diffusers", "lightning", "peft", "pytorch_lightning", "transformers"}
assert not FRAMEWORKS & sys.modules.keys(), "ema_sidecar has imported a framework"

import accelerate  # noqa: E402
import lightning.pytorch as pl  # noqa: E402
import transformers  # noqa: E402
from lightning.pytorch.plugins.environments import TorchElasticEnvironment  # noqa: E402

import taught_runs  # noqa: E402
from ema_sidecar.integrations import lightning as for_lightning  # noqa: E402
from ema_sidecar.integrations import transformers as for_transformers  # noqa: E402

DATA = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
SCHEDULE = es.Ramp(0.9)


class Model(pl.LightningModule):
    """Its batch norm's buffers differ between the ranks."""

    def __init__(self):
        super().__init__()
        self.net = network()
        self.trained, self.evaluated = [copy_of(self)], []

    def forward(self, inputs, labels=None):
        if not self.training:
            self.evaluated.append(copy_of(self))
        return {"loss": (self.net(inputs) - 1).square().mean()}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self(batch)

    def on_train_batch_end(self, *_):
        self.trained.append(copy_of(self))


# Each of these takes 8 steps, with a checkpoint after 4, and evaluates last of all.


def under_lightning(model, name, folder, resume):
    ema = for_lightning.EMACallback(name=name, schedule=SCHEDULE)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=TorchElasticEnvironment(),
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        callbacks=[ema, pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)],
    )
    data = DataLoader(DATA, batch_size=4)
    trainer.fit(model, data, data, ckpt_path=folder / "step=4.ckpt" if resume else None)
    trainer.validate(model, data)
    return ema


def under_transformers(model, name, folder, resume):
    class Record(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            model.on_train_batch_end()

    ema = for_transformers.EMACallback(name=name, schedule=SCHEDULE)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        max_steps=8,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=4,
        disable_tqdm=True,
    )
    data = [{"inputs": row, "labels": 0} for row in DATA]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=[ema, Record()]
    )
    trainer.train(folder / "checkpoint-4" if resume else None)
    trainer.evaluate()
    return ema


def under_accelerate(model, name, folder, resume):
    accelerator = accelerate.Accelerator(cpu=True)
    prepared, optimizer, data = accelerator.prepare(
        model, model.configure_optimizers(), DataLoader(DATA, batch_size=4)
    )
    ema = AcceleratedTracker(
        accelerator, prepared, name=name, schedule=SCHEDULE, optimizer=optimizer
    )
    accelerator.register_for_checkpointing(ema)
    if resume:
        accelerator.load_state(folder / "0")
    with ema:
        for epoch in range(resume, 2):
            for batch in data:
                accelerator.backward(prepared(batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                ema.push()
                model.on_train_batch_end()
            accelerator.save_state(folder / str(epoch))
        with ema.use_average():
            model.eval()(DATA)
    return ema


def failed_swaps(name, rank):
    """What this rank is told when one rank's swap fails. The weights must come back."""
    model, errors = network(), []
    options = {"schedule": SCHEDULE, "optimizer": torch.optim.SGD(model.parameters())}
    with AcceleratedTracker(accelerate.Accelerator(cpu=True), model, name=name, **options) as ema:
        torch.nn.init.ones_(model[0].weight)
        for failing, place in [
            (0, "ema_sidecar.Tracker.snapshot"),
            (1, "ema_sidecar._torch._swap.KeptWeights.keep"),
            (0, "ema_sidecar._torch._loading.overwrite"),
            (1, "ema_sidecar._torch._loading.overwrite"),
        ]:
            calls = itertools.count()

            def fail_once(*arguments, calls=calls, original=es._torch._loading.overwrite):
                if next(calls) == 0:
                    raise MemoryError("no room")
                original(*arguments)

            try:
                with mock.patch(place, fail_once) if rank == failing else contextlib.nullcontext():
                    ema.use_average().__enter__()
            except MemoryError as error:
                errors.append(str(error))
            assert (model[0].weight == 1).all()
        with ema.use_average():
            assert torch.equal(model[0].weight, network()[0].weight)
    return errors


def taught(run, name, folder):
    """Both ranks have the teacher that the first one's average gives, also after a resume."""
    whole, resumed = (taught_runs.Student(inside=False, every=3) for _ in range(2))
    run(whole, name, folder, resume=False)
    dist.barrier()
    run(resumed, name, folder, resume=True)
    whole.check()
    assert_same_bits(resumed.net.named_parameters(), whole.net.named_parameters())
    assert_same_bits(resumed.teacher.named_parameters(), whole.teacher.named_parameters())


def rank_main(rank, name, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {}
    for run in (under_lightning, under_transformers, under_accelerate):
        framework = run.__name__.removeprefix("under_")
        for resume in (False, True):
            model = Model()
            ema = run(model, f"{name}-{framework}", folder / framework, resume)
            result = results[framework, resume] = {
                "trained": model.trained,
                "evaluated": model.evaluated[-1],
                "final": copy_of(model),
                "has_state": bool(ema.state_dict()),
            }
            try:
                with ema.use_average("absent"):
                    pass
            except es.NotFound as error:
                result["error"] = str(error)
            Model.save_pretrained = lambda _, place: Path(place, f"rank-{rank}").touch()
            save_pretrained(ema, model, folder / framework / "export")
            dist.barrier()
    for run in taught_runs.RUNS:
        taught(run, None, folder / run.__name__)
    results["failed"] = failed_swaps(name.replace("model", "failing"), rank)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def main(name, folder):
    # transformers 4 loads the optimizer's state to "cpu:0", which torch.load does not know.
    torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
    torch.multiprocessing.start_processes(rank_main, (name, Path(folder)), 2, start_method="fork")
