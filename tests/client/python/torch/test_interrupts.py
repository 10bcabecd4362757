"""An interrupt at any line of a method that writes weights leaves them whole."""

import contextlib

import pytest
import schedulefree
import torch
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS
from interrupts import again_and_again, at_every_line
from oracle import Oracle
from training import Training, assert_same_bits, copy_of, is_lent


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2, bias=False))


def is_same(model, weights):
    return all(torch.equal(model.state_dict()[name], one) for name, one in weights.items())


def assert_trains_on(training, tracker, oracle):
    assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()
    training.run(1, tracker, oracle)


@pytest.fixture
def run(track):
    training = Training(small())
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer)
    training.run(5, tracker, oracle)
    assert is_lent(training.model[0].weight)
    return training, tracker, oracle


def test_use_average_puts_every_weight_back(run):
    training, tracker, oracle = run
    for interrupt in at_every_line():
        trained = copy_of(training.model)
        with interrupt, tracker.use_average():
            pass
        assert_same_bits(training.model.state_dict(), trained)
        assert_trains_on(training, tracker, oracle)
    oracle.check(tracker.snapshot(), tolerance=1e-5)


def test_a_key_that_is_held_down_only_delays_the_way_back(run):
    training, tracker, oracle = run
    trained = copy_of(training.model)
    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as later, tracker.use_average():
        later.enter_context(again_and_again("copy_", times=20))
    assert_same_bits(training.model.state_dict(), trained)
    assert_trains_on(training, tracker, oracle)


def test_use_average_is_a_decorator_too(run):
    training, tracker, _ = run
    read, trained = tracker.use_average()(copy_of), copy_of(training.model)
    for _ in range(2):
        assert_same_bits(read(training.model), tracker.snapshot().state_dict())
    assert_same_bits(training.model.state_dict(), trained)


def test_load_into_writes_all_or_nothing(run):
    snapshot, outcomes = run[1].snapshot(), set()
    for interrupt in at_every_line():
        model = small()
        with interrupt:
            snapshot.load_into(model)
        outcomes.add((is_same(model, small().state_dict()), is_same(model, snapshot.state_dict())))
    assert outcomes == {(True, False), (False, True)}


def test_a_sweep_gives_the_model_its_weights_back(archiving, track):
    weights = {"a": torch.zeros(2), "b": torch.zeros(2)}
    tracker = track(weights, es.PostHoc(archive_every=1))
    for _ in range(12):
        weights["a"] += 1
        weights["b"] -= 1
        tracker.push()
    tracker.wait()
    own = {name: one.clone() for name, one in weights.items()}
    for interrupt in at_every_line():
        with interrupt:
            es.sweep(
                weights, lambda _: 0.0, tracker.name, [0.05], client=archiving.client, quiet=True
            )
        assert_same_bits(weights, own)


def test_a_change_of_mode_inside_a_swap_is_made_whole_or_not_at_all(track):
    training = Training(small())
    training.optimizer = optimizer = schedulefree.SGDScheduleFree(training.model.parameters(), 0.1)
    tracker = track(training.model, optimizer=optimizer)
    optimizer.train()
    training.run(5, tracker)
    trained = copy_of(training.model)
    optimizer.eval()
    by_mode = {True: trained, False: copy_of(training.model)}
    average = tracker.snapshot().state_dict()
    for interrupt in at_every_line():
        training.model.load_state_dict(trained)
        optimizer.param_groups[0]["train_mode"] = True
        with tracker.use_average():
            with interrupt:
                optimizer.eval()
            assert_same_bits(training.model.state_dict(), average)
        expected = by_mode[optimizer.param_groups[0]["train_mode"]]
        assert_same_bits(training.model.state_dict(), expected)


@pytest.mark.parametrize("moving", ["push", "close"])
def test_views_of_one_storage_stay_together_as_they_are_lent_and_moved_back(moving, track, name):
    for number, interrupt in enumerate(at_every_line()):
        flat = torch.arange(10_000.0)
        weights = {"whole": nn.Parameter(flat), "part": nn.Parameter(flat[:5_000])}
        del flat
        tracker = track(weights, optimizer="manual", name=f"{name}-{number}")
        for _ in range(3 if moving == "push" else 4):
            tracker.push()
            tracker.fence()
        with interrupt:
            getattr(tracker, moving)()
        assert torch.is_grad_enabled()
        assert weights["whole"].data_ptr() == weights["part"].data_ptr()
        assert torch.equal(weights["whole"], torch.arange(10_000.0))
        assert interrupt.came or is_lent(weights["part"]) == (moving == "push")
        tracker.close()
        assert not is_lent(weights["part"])
        es.Client().delete(tracker.name)
        assert not es._open_trackers.in_call, "drop-ins would no longer close when they are dropped"


def averaged(kind, model):
    """A drop-in, after an update that leaves its average apart from the weights."""
    ema = KINDS[kind].make(model)
    for step in range(1, 15):
        for one in model.parameters():
            one.data.add_(1)
        KINDS[kind].update(ema, model, step)
    return ema


@pytest.mark.parametrize(
    ("kind", "context"),
    [
        ("torch_ema", lambda ema, model: ema.average_parameters()),
        ("textual_inversion", lambda ema, model: ema.apply_temporary(model.parameters())),
        ("fme", lambda ema, model: ema.applied_params(model)),
    ],
)
def test_a_drop_ins_context_puts_every_weight_back(kind, context):
    ema = averaged(kind, model := small())
    trained = copy_of(model)
    for interrupt in at_every_line():
        with interrupt, context(ema, model):
            assert not is_same(model, trained)
        assert_same_bits(model.state_dict(), trained)
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("method", ["copy_to", "restore"])
def test_a_drop_in_writes_all_or_nothing(method):
    ema = averaged("diffusers", model := small())
    trained = copy_of(model)
    ema.copy_to(model.parameters())
    average, outcomes = copy_of(model), set()
    for interrupt in at_every_line():
        model.load_state_dict(trained)
        ema.store(model.parameters())
        model.load_state_dict(trained if method == "copy_to" else average)
        with interrupt:
            getattr(ema, method)(model.parameters())
        outcomes.add((is_same(model, trained), is_same(model, average)))
    assert outcomes == {(True, False), (False, True)}
