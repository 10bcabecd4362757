"""Training is bit for bit that of a run with no average, and evaluation sees the average."""

import contextlib
import itertools

import lightning.pytorch as pl
import pytest
import schedulefree
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

import ema_sidecar as es
from ema_sidecar.integrations import lightning as for_lightning
from ema_sidecar.integrations import transformers as for_transformers
from ema_sidecar.integrations.accelerate import AcceleratedTracker
from interrupts import at_every_line
from oracle import Oracle
from releases import has
from training import assert_same_bits, copy_of, network, reset_accelerate

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*(LeafSpec|pin_memory)"),
]
SCHEDULE = es.Constant(0.8)
STEPS, EVALUATE_EVERY = 12, 4
DATA = torch.randn(8 * STEPS, 64, generator=torch.Generator().manual_seed(0))


class SharpnessAware(torch.optim.Optimizer):
    """It climbs along the gradient, and has an inner optimizer step with the gradient there."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)

    @torch.no_grad()
    def first_step(self):
        for one in self.param_groups[0]["params"]:
            self.state[one]["origin"] = one.clone()
            one.add_(one.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for one in self.param_groups[0]["params"]:
            one.data = self.state[one].pop("origin")
        self.inner.step()


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "fused-adamw": lambda p: torch.optim.AdamW(p, lr=0.01, fused=True),
    "adafactor": lambda p: torch.optim.Adafactor(p),
    "schedule-free-adamw": lambda p: schedulefree.AdamWScheduleFree(p, lr=0.01),
    "schedule-free-sgd": lambda p: schedulefree.SGDScheduleFree(p, lr=0.1),
    "schedule-free-wrapper": lambda p: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(p, 0.1)),
    "sharpness-aware": SharpnessAware,
}
if not has("torch", "2.5"):
    del OPTIMIZERS["adafactor"]


class Model(pl.LightningModule):
    """It keeps its own oracle, and what each evaluation has seen beside what that had."""

    def __init__(self, optimizer):
        super().__init__()
        self.net = network().append(torch.nn.Dropout(0.1))
        self.made = OPTIMIZERS[optimizer](list(self.parameters()))
        self.automatic_optimization = not isinstance(self.made, SharpnessAware)
        self.oracle, self.evaluations = Oracle(self, SCHEDULE), []

    def forward(self, inputs, labels=None):
        if not self.training:
            self.evaluations.append((copy_of(self), dict(self.oracle.values)))
        return {"loss": (self.net(inputs) - 1).square().mean()}

    def configure_optimizers(self):
        return self.made

    def training_step(self, batch):
        if self.automatic_optimization:
            return self(batch)
        take_step(self, self.optimizers(), batch, self.manual_backward)
        return None

    def validation_step(self, batch):
        self(batch)

    def on_train_batch_start(self, *_):
        set_mode(self.optimizers(), "train")

    def on_validation_start(self):
        set_mode(self.optimizers(), "eval")

    def on_train_batch_end(self, *_):
        self.oracle.update()


def set_mode(optimizer, mode):
    getattr(optimizer, mode, lambda: None)()


def take_step(model, optimizer, batch, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(model(batch)["loss"])
    inner = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(inner, SharpnessAware):
        optimizer.step()
        return
    inner.first_step()
    backward(model(batch)["loss"])
    inner.second_step()


def loop(model, optimizer, average, evaluation):
    for step, batch in enumerate(DATA.split(8), 1):
        set_mode(optimizer, "train")
        take_step(model.train(), optimizer, batch)
        model.oracle.update()
        if average is not None:
            average.push()
        if evaluation != "never" and step % EVALUATE_EVERY == 0:
            swaps = average is not None and evaluation == "average"
            with average.use_average() if swaps else contextlib.nullcontext():
                set_mode(optimizer, "eval")
                model.eval()(DATA)


def plain(model, name, evaluation, folder):
    options = {"name": name, "schedule": SCHEDULE, "optimizer": model.made}
    with es.Tracker(model, **options) if name else contextlib.nullcontext() as tracker:
        loop(model, model.made, tracker, evaluation)


def accelerated(model, name, evaluation, folder):
    accelerator = Accelerator(cpu=True)
    _, optimizer = accelerator.prepare(model, model.made)
    options = {"name": name, "schedule": SCHEDULE, "optimizer": optimizer}
    average = AcceleratedTracker(accelerator, model, **options) if name else None
    with average or contextlib.nullcontext():
        loop(model, optimizer, average, evaluation)


def lightning(model, name, evaluation, folder):
    options = {"name": name, "schedule": SCHEDULE, "evaluate": evaluation == "average"}
    trainer = pl.Trainer(
        callbacks=[for_lightning.EMACallback(**options)] if name else [],
        accelerator="cpu",
        max_epochs=1,
        val_check_interval=EVALUATE_EVERY,
        limit_val_batches=int(evaluation != "never"),
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(DATA, batch_size=8), DataLoader(DATA, batch_size=len(DATA)))


def hugging_face(model, name, evaluation, folder):
    class Follow(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            model.oracle.update()

    options = {"name": name, "schedule": SCHEDULE, "evaluate": evaluation == "average"}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        eval_strategy="no" if evaluation == "never" else "steps",
        eval_steps=EVALUATE_EVERY,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    data = [{"inputs": row, "labels": 0} for row in DATA]
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:8],
        optimizers=(model.made, None),
        callbacks=[Follow(), *([for_transformers.EMACallback(**options)] if name else [])],
    )
    trainer.train()
    if evaluation != "never":
        set_mode(trainer.optimizer, "train")
        trainer.evaluate()


# What the frameworks themselves cannot drive.
REFUSED = {
    (lightning, "schedule-free-wrapper"),
    (hugging_face, "schedule-free-wrapper"),
    (hugging_face, "sharpness-aware"),
}
CELLS = [
    cell
    for cell in itertools.product((plain, accelerated, lightning, hugging_face), OPTIMIZERS)
    if cell not in REFUSED
]


@pytest.mark.parametrize("evaluation", ["average", "own weights", "never"])
@pytest.mark.parametrize(("framework", "optimizer"), CELLS)
def test_a_run_is_the_same_with_and_without(
    framework, optimizer, evaluation, client, name, tmp_path
):
    def run(name):
        model = Model(optimizer)
        framework(model, name, evaluation, tmp_path)
        reset_accelerate()
        return model, copy_of(model) | {"random": torch.get_rng_state()}

    (alone, expected), (tracked, found) = run(None), run(name)
    assert_same_bits(found, expected)
    assert tracked.oracle.step == STEPS
    tracked.oracle.check(client.snapshot(name))
    assert len(tracked.evaluations) >= (0 if evaluation == "never" else 3)
    for (seen, average), (own, _) in zip(tracked.evaluations, alone.evaluations, strict=True):
        if evaluation == "average":
            torch.testing.assert_close(seen, average, rtol=2e-6, atol=2e-6, check_dtype=False)
        else:
            assert_same_bits(seen, own)
    assert (client.stats(name).capture == "lend") == (optimizer != "sharpness-aware")


def test_an_interrupt_at_any_line_of_an_integrations_swap_leaves_the_training_weights(name):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"name": name, "schedule": SCHEDULE, "optimizer": optimizer}
    with AcceleratedTracker(Accelerator(cpu=True), model, **options) as average:
        for steps, interrupt in enumerate(at_every_line(), 1):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            average.push()
            trained = copy_of(model)
            with interrupt, average.use_average():
                pass
            assert_same_bits(model.state_dict(), trained)
            assert average.tracker.step == steps
