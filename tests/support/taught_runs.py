"""Distils under each framework: 8 steps, with a checkpoint after 4."""

import accelerate
import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

import ema_sidecar as es
from ema_sidecar.integrations import lightning as for_lightning
from ema_sidecar.integrations import transformers as for_transformers
from ema_sidecar.integrations.accelerate import AcceleratedTracker
from teachers import History, assert_holds, teacher_of
from training import copy_of, network

DATA = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
SCHEDULE = es.Ramp(0.9)


class Student(pl.LightningModule):
    """`seen` has the teacher of each step, which has its own batch norm statistics."""

    def __init__(self, *, inside, every=1):
        super().__init__()
        self.net, self.every, self.seen = network(), every, []
        teacher = teacher_of(self.net, torch.bfloat16)
        self.add_module("teacher", teacher) if inside else vars(self).update(teacher=teacher)
        self.history = History(dict(self.net.named_parameters()), SCHEDULE)

    def teach(self, ema):
        ema.teach(self.teacher, every=self.every, buffers=False)

    def forward(self, inputs, labels=None):
        if self.seen:
            self.history.update()
        self.seen.append(copy_of(self.teacher))
        target = self.teacher(inputs.bfloat16()).float() + 1
        return {"loss": (self.net(inputs) - target).square().mean()}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.parameters(), lr=0.01)

    def check(self):
        assert len(self.seen) == 8
        for step, seen in enumerate(self.seen):
            assert_holds(seen, self.history.taught(step, self.every))


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def under_lightning(model, name, folder, resume, ema=None):
    ema = ema or for_lightning.EMACallback(name=name, schedule=SCHEDULE)
    model.teach(ema)
    several = {"strategy": "ddp", "plugins": TorchElasticEnvironment(), "devices": ranks()}
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ema, pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)],
        **several if ranks() > 1 else {},
    )
    data = DataLoader(DATA, batch_size=8 // ranks())
    trainer.fit(model, data, ckpt_path=folder / "step=4.ckpt" if resume else None)
    return ema


def under_transformers(model, name, folder, resume):
    ema = for_transformers.EMACallback(name=name, schedule=SCHEDULE)
    model.teach(ema)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo" if ranks() > 1 else None,
        per_device_train_batch_size=8 // ranks(),
        learning_rate=0.01,
        max_steps=8,
        save_steps=4,
        disable_tqdm=True,
    )
    data = [{"inputs": row, "labels": 0} for row in DATA]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[ema])
    trainer.train(str(folder / "checkpoint-4") if resume else None)


def under_accelerate(model, name, folder, resume):
    accelerator = accelerate.Accelerator(cpu=True)
    prepared, optimizer, data = accelerator.prepare(
        model, model.configure_optimizers(), DataLoader(DATA, batch_size=8 // ranks())
    )
    ema = AcceleratedTracker(
        accelerator, prepared, name=name, schedule=SCHEDULE, optimizer=optimizer
    )
    accelerator.register_for_checkpointing(ema)
    teaches_first = model.every == 1  # Either order resumes it.
    if teaches_first:
        model.teach(ema)
    if resume:
        accelerator.load_state(folder / "0")
    if not teaches_first:
        model.teach(ema)
    with ema:
        for epoch in range(resume, 2):
            for batch in data:
                accelerator.backward(prepared(batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                ema.push()
            accelerator.save_state(folder / str(epoch))


RUNS = [under_lightning, under_transformers, under_accelerate]
