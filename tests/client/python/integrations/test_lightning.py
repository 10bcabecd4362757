import pickle
import signal

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
)
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import ema_sidecar as es
from ema_sidecar.integrations.lightning import EMACallback
from harness import caught_warnings
from interrupts import at_every_line
from oracle import Oracle
from releases import has
from training import assert_same_bits, copy_of, is_lent, network

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*(LeafSpec|exists and is not empty)"),
]
SCHEDULE = es.Ramp(0.9)  # It depends on the step, so a wrong count shows.
DATA = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


class Behaviour:
    """Four batches an epoch. `seen` has the weights of each evaluation."""

    def __init__(self, *, overflow_at=(), fused=None):
        super().__init__()
        self.net, self.lr = network(), 0.01
        self.overflow_at, self.fused, self.seen = overflow_at, fused, []

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr, fused=self.fused)

    def loss(self, batch):
        return (self.net(batch).float() - 1).square().mean()

    def training_step(self, batch):
        return self.loss(batch) * (torch.inf if self.global_step in self.overflow_at else 1)

    def validation_step(self, batch):
        self.seen.append(copy_of(self))
        self.log("loss", self.loss(batch))

    def test_step(self, batch):
        self.seen.append(copy_of(self))

    def predict_step(self, batch):
        self.test_step(batch)
        return batch

    def train_dataloader(self):
        return DataLoader(DATA, batch_size=8)

    def val_dataloader(self):
        return DataLoader(DATA, batch_size=32)

    test_dataloader = predict_dataloader = val_dataloader


class Module(Behaviour, pl.LightningModule):
    pass


class OldModule(Behaviour, pytorch_lightning.LightningModule):
    pass


@pytest.fixture
def ema(name):
    return lambda **options: EMACallback(**{"name": name, "schedule": SCHEDULE, **options})


@pytest.fixture
def trainer(tmp_path):
    def make(*callbacks, package=pl, **options):
        defaults = {
            "max_epochs": 2,
            "accelerator": "cpu",
            "default_root_dir": tmp_path,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "enable_checkpointing": any(isinstance(one, ModelCheckpoint) for one in callbacks),
        }
        return package.Trainer(callbacks=list(callbacks), **defaults | options)

    return make


@pytest.fixture
def followed(follower):
    """Returns an oracle for a module, and the callback that keeps it up to date."""

    def make(module, schedule=SCHEDULE, package=pl):
        oracle = follower(module, schedule)
        return oracle, package.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_: oracle.follow()
        )

    return make


@pytest.mark.parametrize(("package", "kind"), [(pl, Module), (pytorch_lightning, OldModule)])
def test_either_package_pushes_once_for_each_accumulated_step(
    package, kind, ema, trainer, followed, client, name
):
    module, callback = kind(), ema()
    oracle, follow = followed(module, package=package)
    assert isinstance(callback, package.Callback)
    trainer(callback, follow, package=package, max_epochs=3, accumulate_grad_batches=3).fit(module)
    oracle.check(client.snapshot(name))
    stats = client.stats(name)
    assert (stats.applied, stats.repeated, stats.capture) == (6, 0, "lend")
    assert stats.state == "finished"
    assert not is_lent(module.net[0].weight)


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_amp_skipped_are_not_pushed(fused, ema, trainer, followed, client, name):
    module = Module(overflow_at={0, 5}, fused=fused)
    oracle, follow = followed(module)
    amp = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
    trainer(ema(), follow, plugins=amp).fit(module)
    assert oracle.step == 6
    oracle.check(client.snapshot(name))


def test_a_run_with_no_real_step_says_so(ema, trainer):
    amp = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.warns(es.AverageWarning, match="has not moved"):
        trainer(ema(), plugins=amp, max_steps=2).fit(Module(overflow_at={0, 1}))


def test_several_optimizers_make_one_push_a_batch(ema, trainer, followed, client, name):
    class Manual(Module):
        def configure_optimizers(self):
            first, second = self.net[:2].parameters(), self.net[2:].parameters()
            return torch.optim.AdamW(first), torch.optim.LBFGS(second, lr=0.1, max_iter=2)

        def training_step(self, batch, index):
            def closure():
                self.zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            first, second = self.optimizers()
            if index != 1:
                with first.toggle_model():
                    closure()
                    first.step()
            if index >= 2:
                second.step(closure=closure)

    module = Manual()
    module.automatic_optimization = False
    oracle, follow = followed(module)
    trainer(ema(), follow, max_epochs=3).fit(module)
    assert oracle.step == 9
    oracle.check(client.snapshot(name))
    assert client.stats(name).capture == "lend"


def test_the_forward_and_backward_pass_run_while_the_loan_is_open(
    ema, trainer, followed, new_daemon, name
):
    daemon, module, passes = new_daemon().start(), Module(), []
    callback = ema(address=daemon.address)
    oracle, follow = followed(module)

    def before_push(trainer, *_):
        if trainer.global_step == 6:
            callback.tracker.wait()
            daemon.pause()

    def after_backward(trainer, *_):
        if trainer.global_step == 6:
            passes.append((callback.tracker.step, is_lent(module.net[0].weight)))
            daemon.resume()

    pause = LambdaCallback(on_train_batch_end=before_push, on_after_backward=after_backward)
    trainer(pause, callback, follow).fit(module)
    assert passes == [(6, True)]
    stats = daemon.client.stats(name)
    assert (stats.applied, stats.disturbed, stats.capture) == (8, 0, "lend")
    oracle.check(daemon.client.snapshot(name))


def test_training_is_the_same_bit_for_bit(ema, trainer):
    def run(*callbacks):
        module = Module()
        module.net.append(torch.nn.Dropout())
        trainer(*callbacks, val_check_interval=3).fit(module)
        return copy_of(module) | {"random": torch.get_rng_state()}

    assert_same_bits(run(ema()), run())


def test_a_compiled_module_is_served_under_its_plain_names(ema, trainer, follower, client, name):
    module = Module()
    oracle = follower(torch.nn.ModuleDict({"net": module.net}), SCHEDULE)
    module.net = torch.compile(module.net, backend="eager")
    trainer(ema(), LambdaCallback(on_train_batch_end=lambda *_: oracle.follow())).fit(module)
    oracle.check(client.snapshot(name))
    oracle.check_tensors({k.replace("._orig_mod", ""): v for k, v in module.seen[-1].items()})


def test_every_kind_of_evaluation_sees_the_chosen_track(ema, trainer, followed):
    module = Module()
    initial = copy_of(module)
    oracle, follow = followed(module)
    callback = ema(schedule={"other": es.Constant(0.5), "chosen": SCHEDULE}, evaluate="chosen")
    fitted = trainer(callback, follow)
    fitted.fit(module)
    weights = copy_of(module)
    for evaluate in (fitted.validate, fitted.test, fitted.predict):
        evaluate(module)
    sanity_check, _, *last = module.seen
    assert_same_bits(sanity_check, initial)
    assert len(last) == 4
    for seen in last:
        oracle.check_tensors(seen)

    with callback.use_average("other"):
        other = copy_of(module)
        fitted.test(module)
    assert_same_bits(module.seen[-1], other)
    assert_same_bits(callback.state_dict()["tracks"]["other"]["tensors"], other)
    assert_same_bits(module.state_dict(), weights)


def test_evaluation_can_keep_the_training_weights(ema, trainer):
    module = Module()
    trainer(ema(evaluate=False)).fit(module)
    assert_same_bits(module.seen[-1], module.state_dict())


@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoints_during_and_after_validation_hold_the_training_weights(
    weights_only, ema, trainer, followed, tmp_path
):
    def save(trainer, *_):
        trainer.save_checkpoint(tmp_path / "during.ckpt", weights_only=weights_only)

    module = Module()
    oracle, follow = followed(module)
    after = ModelCheckpoint(
        tmp_path, "after", save_on_train_epoch_end=False, save_weights_only=weights_only
    )
    trainer(after, LambdaCallback(on_validation_batch_end=save), ema(), follow).fit(module)
    for file in ("during.ckpt", "after.ckpt"):
        checkpoint = torch.load(tmp_path / file, weights_only=True)
        assert_same_bits(checkpoint["state_dict"], module.state_dict())
        state = checkpoint["callbacks"]["ema_sidecar"]
        oracle.check_tensors(state["tracks"]["default"]["tensors"])


def test_the_best_weights_only_checkpoint_earns_its_score_again(ema, trainer, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="loss", save_weights_only=True)
    fitted = trainer(ema(), best)
    fitted.fit(Module())
    assert "save_checkpoint" not in vars(fitted.strategy)
    (scores,) = trainer(ema()).validate(Module(), ckpt_path=best.best_model_path, verbose=False)
    assert scores["loss"] == best.best_model_score


@pytest.mark.parametrize("evaluate", [True, False])
def test_updates_that_no_optimizer_makes_are_warned_of_by_the_first_validation(
    evaluate, ema, trainer
):
    class ByHand(Module):
        def training_step(self, batch):
            self.net[0].bias.data.add_(1)

    module = ByHand()
    module.automatic_optimization = False
    with caught_warnings() as caught:
        told = []
        look = LambdaCallback(on_validation_end=lambda *_: told.extend(map(str, caught)))
        trainer(ema(evaluate=evaluate), look, max_epochs=1, num_sanity_val_steps=0).fit(module)
    assert sum("has not moved from step 0, though the weights have" in one for one in told) == 1


def test_pruning_is_as_without_the_callback_and_its_end_is_evaluated(ema, trainer):
    def run(*callbacks):
        module = Module()
        module.net[1] = torch.nn.Identity()  # So that every tensor is renamed.
        pruning = ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)
        (fitted := trainer(pruning, *callbacks, max_epochs=3)).fit(module)
        return module, fitted

    with pytest.warns(es.AverageWarning, match="the model has changed in"):
        module, fitted = run(ema())
    assert_same_bits(module.state_dict(), run()[0].state_dict())
    with pytest.warns(es.AverageWarning, match="changed since its average was taken.*_orig"):
        fitted.validate(module, verbose=False)


@pytest.mark.parametrize("tensor", ["net.0.bias", "net.1.running_mean"])
def test_a_write_that_an_evaluations_swap_undoes_is_warned_of_once(tensor, ema, trainer):
    module = Module()
    write = LambdaCallback(on_validation_epoch_end=lambda *_: module.state_dict()[tensor].add_(1))
    with pytest.warns(es.AverageWarning, match=f'wrote to "{tensor}" while an eval') as caught:
        trainer(ema(), write, num_sanity_val_steps=0).fit(module)
    assert sum(one.category is es.AverageWarning for one in caught) == 1


@pytest.mark.parametrize("trainable", [True, False])
def test_weights_that_change_after_the_training_are_warned_of(trainable, ema, trainer):
    module, fitted = Module(), trainer(ema(frozen="ignore"), max_epochs=1)
    module.net[3].requires_grad_(trainable)
    fitted.fit(module)
    module.net[3].weight.data.add_(1)  # As loading other weights or merging an adapter does.
    with pytest.warns(es.AverageWarning, match='since the training ended, in "net.3.weight"'):
        fitted.validate(module, verbose=False)
    fitted.validate(module, verbose=False)


def prepare_qat(module):
    module.net.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    torch.ao.quantization.prepare_qat(module.net.train(), inplace=True)


@pytest.mark.filterwarnings("ignore:.*while an evaluation:ema_sidecar.AverageWarning")
@pytest.mark.filterwarnings("ignore:.*(quantization is deprecated|reduce_range)")
@pytest.mark.parametrize(
    "when", ["before", "on_train_epoch_start", "on_validation_start", "between"]
)
def test_quantization_aware_training_keeps_the_weights_averages(when, ema, trainer, client, name):
    module, callback, prepared = Module(), ema(), []
    weights = dict(module.named_parameters())
    oracle = Oracle(weights, SCHEDULE)

    def prepare(*_):
        if not prepared and (when in ("before", "between") or oracle.step == 4):
            prepared.append(prepare_qat(module))

    hooks = {"on_train_batch_end": lambda *_: oracle.update()}
    hooks |= {when: prepare} if when.startswith("on_") else {}
    if when == "between":
        trainer(callback, LambdaCallback(**hooks), max_epochs=1).fit(module)
    if not when.startswith("on_"):
        prepare()
    with pytest.warns(es.AverageWarning, match='the model has changed in "net.0.'):
        trainer(LambdaCallback(**hooks), callback, num_sanity_val_steps=0).fit(module)
    snapshot = client.snapshot(name)
    assert (snapshot.step, snapshot.state_dict().keys()) == (
        oracle.step,
        module.state_dict().keys(),
    )
    averages = {key: snapshot.state_dict()[key] for key in weights}
    torch.testing.assert_close(averages, oracle.values, rtol=2e-6, atol=2e-6, check_dtype=False)


def test_a_checkpoint_from_an_earlier_callback_has_the_step_in_it(ema, trainer, tmp_path):
    save = LambdaCallback(on_train_batch_end=lambda t, *_: t.save_checkpoint(tmp_path / "a.ckpt"))
    trainer(save, ema(), max_steps=2).fit(Module())
    assert torch.load(tmp_path / "a.ckpt")["callbacks"]["ema_sidecar"]["step"] == 2


@pytest.mark.parametrize(
    ("error", "raised"), [(ValueError, ValueError), (KeyboardInterrupt, SystemExit)]
)
def test_a_failed_validation_leaves_the_training_weights_and_the_average(
    error, raised, ema, trainer, followed, client, name, tmp_path
):
    def fail(*_):
        raise error

    module, callback, weights = Module(), ema(), {}
    oracle, follow = followed(module)
    failing = LambdaCallback(
        on_train_batch_end=lambda *_: weights.update(copy_of(module)), on_validation_batch_end=fail
    )
    if has("lightning", "2.6"):
        rescue = ModelCheckpoint(tmp_path, "rescue", save_on_exception=True)
    else:
        rescue = LambdaCallback(
            on_exception=lambda t, *_: t.save_checkpoint(tmp_path / "rescue.ckpt")
        )
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(raised):
        trainer(rescue, callback, follow, failing, num_sanity_val_steps=0).fit(module)
    signal.signal(signal.SIGINT, handler)  # After one Ctrl-C, Lightning ignores the next.

    assert_same_bits(module.state_dict(), weights)
    checkpoint = torch.load(tmp_path / "rescue.ckpt")
    assert_same_bits(checkpoint["state_dict"], weights)
    assert checkpoint["callbacks"]["ema_sidecar"]["step"] == 4
    assert client.stats(name).state == "crashed"
    with callback.use_average():
        oracle.check_tensors(module.state_dict())


def test_an_interrupt_at_any_line_of_a_validations_hooks_leaves_the_training_weights(ema, trainer):
    module, callback = Module(), ema()
    module.net = torch.nn.Linear(64, 1)
    fitted = trainer(callback, max_epochs=1)
    fitted.fit(module)
    trained = copy_of(module)
    for interrupt in at_every_line():
        with interrupt:
            callback.on_validation_start(fitted, module)
            assert not torch.equal(module.net.weight, trained["net.weight"])
            callback.on_validation_end(fitted, module)
        callback.on_exception(fitted, module, KeyboardInterrupt())
        assert_same_bits(module.state_dict(), trained)


@pytest.mark.parametrize("suffix", ["", "-renamed"])
def test_a_resumed_run_equals_the_unbroken_one(suffix, ema, trainer, client, name, tmp_path):
    unbroken, resumed = Module(), Module()
    trainer(ema(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), max_epochs=3).fit(unbroken)
    expected = client.snapshot(name)
    again = trainer(ema(name=name + suffix), ModelCheckpoint(tmp_path), max_epochs=3)
    strictly = {"weights_only": True} if has("lightning", "2.6") else {}
    again.fit(resumed, ckpt_path=tmp_path / "epoch=0.ckpt", **strictly)
    found = client.snapshot(name + suffix)
    assert (found.step, found.run_id != expected.run_id) == (12, True)
    assert_same_bits(found.state_dict(), expected.state_dict())
    assert_same_bits(resumed.state_dict(), unbroken.state_dict())


def test_a_checkpoint_without_an_average_starts_one_with_a_warning(
    ema, trainer, followed, client, name, tmp_path
):
    module, plain = Module(), trainer(max_epochs=1)
    plain.fit(module)
    plain.save_checkpoint(tmp_path / "plain.ckpt")
    oracle, follow = followed(module)
    with pytest.warns(es.AverageWarning, match="checkpoint has no average, so one starts"):
        trainer(ema(), follow).fit(module, ckpt_path=tmp_path / "plain.ckpt")
    assert oracle.step == 4
    oracle.check(client.snapshot(name))


def test_a_checkpoint_is_evaluated_with_its_average_and_no_daemon(ema, trainer, followed, tmp_path):
    module = Module()
    oracle, follow = followed(module)
    fitted = trainer(ema(), follow)
    fitted.fit(module)
    fitted.save_checkpoint(tmp_path / "last.ckpt")

    fresh = Module()
    absent = ema(address=f"unix:{tmp_path}/nobody", timeout=0.1)
    trainer(absent).test(fresh, ckpt_path=tmp_path / "last.ckpt")
    oracle.check_tensors(fresh.seen[0])
    assert_same_bits(fresh.state_dict(), module.state_dict())


def test_other_weights_are_never_evaluated_as_the_last_runs_average(ema, trainer, tmp_path):
    module = Module()
    fitted = trainer(ema(), max_epochs=1)
    fitted.fit(module)
    fitted.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    with pytest.warns(es.AverageWarning, match="evaluated with its own weights"):
        fitted.validate(module, ckpt_path=tmp_path / "weights.ckpt")
    assert_same_bits(module.seen[-1], module.state_dict())


def test_a_second_fit_goes_on_and_another_module_starts_again(ema, trainer, followed, client, name):
    callback = ema()
    for module in (Module(), Module()):
        oracle, follow = followed(module)
        for _ in range(2):
            trainer(callback, follow, max_epochs=1).fit(module)
        assert oracle.step == 8
        oracle.check(client.snapshot(name))


def test_a_rerun_under_the_same_name_follows_if_exists(ema, trainer, client, name):
    trainer(ema()).fit(Module())
    with pytest.raises(es.AlreadyExists, match="replace"):
        trainer(ema()).fit(Module())
    with pytest.raises(es.StepError, match="at step 8, and the trainer only at step 0"):
        trainer(ema(if_exists="resume")).fit(Module())
    assert client.stats(name).step == 8
    trainer(ema(if_exists="replace"), max_epochs=1).fit(Module())
    assert client.stats(name).step == 4


def test_a_tuners_trial_steps_stay_out_of_the_average(ema, trainer, followed, client, name):
    module = Module()
    oracle, follow = followed(module)
    trainer(LearningRateFinder(num_training_steps=3, update_attr=False), ema(), follow).fit(module)
    # An older Lightning counts the trial batches towards the first epoch.
    assert oracle.step == (8 if has("lightning", "2.6") else 5)
    oracle.check(client.snapshot(name))


@pytest.mark.parametrize("on_error", ["raise", "continue"])
def test_on_error_decides_what_a_dead_daemon_costs(on_error, ema, trainer, new_daemon, tmp_path):
    daemon, module = new_daemon().start(), Module()
    kill = LambdaCallback(on_train_epoch_end=lambda *_: daemon.kill())
    callback = ema(address=daemon.address, on_error=on_error, timeout=2)
    fit = trainer(callback, kill, ModelCheckpoint(tmp_path, "last")).fit
    if on_error == "raise":
        with pytest.raises(es.Unavailable):
            fit(module)
        return
    with pytest.warns(es.AverageWarning) as caught:
        fit(module)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "is not saved" in messages
    assert "its own weights" in messages
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 8


def test_it_can_be_pickled_as_spawning_strategies_do(ema, trainer):
    callback = pickle.loads(pickle.dumps(ema()))
    trainer(callback, max_epochs=1).fit(Module())
    assert pickle.loads(pickle.dumps(callback.state_dict()))["step"] == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shadow": "cpu"}, TypeError, "shadow"),
        ({"optimizer": None}, TypeError, "takes no optimizer"),
        ({"schedule": 0.999}, TypeError, "must be a schedule"),
        ({"schedule": es.HalfLife(samples=100)}, es.InvalidArgument, "counts steps"),
        ({"evaluate": "slow"}, es.InvalidArgument, "tracks 'default', not 'slow'"),
    ],
)
def test_a_mistake_in_the_arguments_shows_at_once(options, error, message, ema):
    with pytest.raises(error, match=message):
        ema(**options)
