"""A drop-in whose averaged module runs in every step."""

import copy
import pickle

import pytest
import torch

from drop_ins import KINDS, Run, assert_within_rounding, each, eager
from ema_sidecar.compat._core._pusher import Pusher
from training import is_lent

modules = each("ema_pytorch", "timm", "swa_utils")


def module_of(ema):
    return ema.ema_model if hasattr(ema, "ema_model") else ema.module


@pytest.fixture
def slow_calls(monkeypatch):
    """Gets the name of each call that fetches the whole average, or sends it."""
    calls = []

    def count(name, original):
        monkeypatch.setattr(Pusher, name, lambda *given: calls.append(name) or original(*given))

    count("values", Pusher.values)
    count("load", Pusher.load)
    return calls


class Distillation:
    def __init__(self, kind, **options):
        self.kind, self.run = kind, Run()
        self.ours = kind.make(self.run.model, **eager(kind), **options)
        self.theirs = kind.make(self.run.model, original=True, **eager(kind))

    def steps(self, count, reach=module_of):
        for _ in range(count):
            inputs = torch.randn(4, 64)
            with torch.no_grad():
                assert_within_rounding(reach(self.ours)(inputs), module_of(self.theirs)(inputs))
            self.run.run(1, self.kind, self.ours, self.theirs)

    def check(self):
        assert_within_rounding(self.ours.state_dict(), self.theirs.state_dict())


@modules
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("held", [False, True])
def test_it_is_the_originals_with_no_fetch_and_no_copy_of_the_student(
    held, training, kind, slow_calls, caplog
):
    both = Distillation(kind)
    for ema in both.ours, both.theirs:
        module_of(ema).train(training)
    module = module_of(both.ours) if held else None
    reach = (lambda _: module) if held else module_of
    both.steps(8, reach)
    slow_calls.clear()
    both.steps(4, reach)
    assert not slow_calls
    assert ("runs in training mode" in caplog.text) == training
    assert held or "something holds" not in caplog.text
    assert is_lent(both.run.model.body.weight)
    both.check()


@modules
def test_a_write_to_one_element_of_it_still_goes_to_the_average(kind):
    both = Distillation(kind)
    for ema in both.ours, both.theirs:
        module_of(ema).eval()
    for _ in range(2):
        both.steps(4)
        for ema in both.ours, both.theirs:
            module_of(ema).body.weight.data[3, 5] += 1
    both.steps(2)
    both.check()


@modules
def test_it_gives_its_memory_and_the_students_back_when_it_is_no_longer_used(kind):
    both = Distillation(kind)
    both.steps(8)
    both.run.run(2, kind, both.ours, both.theirs)
    assert not both.ours._copy.is_filled
    assert not is_lent(both.run.model.body.weight)
    both.steps(4)
    both.check()


def test_it_can_be_cast_copied_and_given_its_optimizer_meanwhile(client):
    both = Distillation(KINDS["timm"])
    both.steps(6)
    both.ours.attach(both.run.optimizer)
    both.steps(3)
    for twin in copy.deepcopy(both.ours), pickle.loads(pickle.dumps(both.ours)):
        assert_within_rounding(twin.state_dict(), both.theirs.state_dict())
    both.ours.bfloat16()
    for _ in range(3):
        both.run.run(1, both.kind, both.ours, both.theirs)
        expected = both.theirs.module.head.weight.bfloat16()
        torch.testing.assert_close(both.ours.module.head.weight, expected)
    both.check()
