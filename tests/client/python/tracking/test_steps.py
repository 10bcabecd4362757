"""A step is applied whole, once or not at all, and never with NaN in it."""

import math

import pytest
import torch

import ema_sidecar as es
from training import assert_same_bits, value_of

pytestmark = pytest.mark.parametrize("transport", ["shm", "stream"])


def test_a_repeated_step_is_counted_and_ignored(track, client, transport):
    weights = {"w": torch.zeros(4)}
    tracker = track(weights, transport=transport)
    for step in range(1, 11):
        for micro_batch in range(4):
            weights["w"].fill_(1 if micro_batch == 0 else 99)
            tracker.push(step)
    assert value_of(tracker.snapshot()) == pytest.approx(0.651322, abs=1e-6)
    stats = client.stats(tracker.name)
    assert (stats.applied, stats.repeated, stats.skipped) == (10, 30, 0)


def test_a_step_that_is_behind_names_both_numbers_and_changes_nothing(track, transport):
    tracker = track({"w": torch.zeros(4)}, transport=transport)
    tracker.push(7)
    with pytest.raises(es.StepError, match="step 5 is not ahead of step 7"):
        tracker.push(5)
    tracker.push()
    assert tracker.snapshot().step == 8


def test_gaps_keep_the_horizon_and_are_counted(track, client, transport):
    weights = {"w": torch.zeros(4)}
    tracker = track(weights, es.Constant(0.99), transport=transport)
    weights["w"].fill_(1)
    for step in range(10, 101, 10):
        tracker.push(step)
    assert value_of(tracker.snapshot()) == pytest.approx(0.633968, abs=1e-6)
    assert client.stats(tracker.name).skipped == 90


def test_the_weights_may_change_as_soon_as_a_copying_push_returns(track, transport):
    weights = {"w": torch.zeros(3_000_000)}
    tracker = track(weights, transport=transport)
    weights["w"].fill_(1)
    tracker.push()
    weights["w"].fill_(9)
    assert value_of(tracker.snapshot()) == pytest.approx(0.1)


def test_a_nan_in_the_last_tensor_leaves_every_tensor_as_it_was(track, client, transport):
    weights = {"w": torch.ones(700_000), "count": torch.tensor(0), "last": torch.ones(5)}
    tracker = track(weights, transport=transport)
    for tensor in weights.values():
        tensor.fill_(2)
    tracker.push()
    before = tracker.snapshot()
    assert value_of(before) == pytest.approx(1.1)

    weights["count"].fill_(3)
    weights["last"][-1] = math.nan
    with pytest.warns(es.AverageWarning, match='step 2 .* tensor "last" holds NaN'):  # noqa: PT031
        tracker.push()
        tracker.wait()
    assert tracker.snapshot().step == 1
    assert_same_bits(tracker.snapshot().state_dict(), before.state_dict())

    weights["last"].fill_(2)
    tracker.push()
    assert value_of(tracker.snapshot()) == pytest.approx(1.271)
    assert value_of(tracker.snapshot(), "last") == pytest.approx(1.271)
    stats = client.stats(tracker.name)
    assert (stats.applied, stats.rejected, stats.skipped) == (2, 1, 1)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str
)
def test_infinity_is_rejected_in_every_float_type(track, transport, dtype, copied):
    weights = {"w": torch.zeros(100, dtype=dtype)}
    tracker = track(weights, transport=transport, copy_names=["w"] if copied else [])
    weights["w"][99] = complex(0, math.inf) if dtype.is_complex else -math.inf
    with pytest.warns(es.AverageWarning, match='tensor "w"'):  # noqa: PT031
        tracker.push()
        tracker.wait()
    assert tracker.snapshot().step == 0


def test_a_mask_is_copied_and_never_checked(track, transport):
    weights = {"w": torch.zeros(2), "mask": torch.tensor([0, -math.inf], dtype=torch.bfloat16)}
    tracker = track(weights, transport=transport)
    weights["mask"].copy_(torch.tensor([-math.inf, 3]))
    tracker.push()
    assert_same_bits(tracker.snapshot().state_dict(), weights)


def test_a_loop_that_counts_from_zero_is_told_that_its_first_push_is_ignored(track, transport):
    tracker = track({"w": torch.zeros(4)}, transport=transport)
    with pytest.warns(es.AverageWarning, match=r"step 0 is ignored.*count from 1"):
        tracker.push(0)
    tracker.push(0)
    assert tracker.snapshot().step == 0


def test_a_trainable_weight_that_is_not_finite_at_registration_is_warned_of(track, transport):
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.bias, math.nan)
    with pytest.warns(es.AverageWarning, match='trainable tensor "bias" held NaN'):
        track(model, transport=transport)


def test_a_run_that_has_diverged_is_warned_of_less_and_less(track, client, transport):
    weights = {"w": torch.zeros(4)}
    tracker = track(weights, transport=transport)

    def diverge():
        for value in (1, *[math.nan] * 100):
            weights["w"].fill_(value)
            tracker.push()
        tracker.wait()

    for _ in range(2):
        with pytest.warns(es.AverageWarning, match='tensor "w"') as caught:
            diverge()
        assert len(caught) == 8 + 3
        assert "64 pushes in a row" in str(caught[-1].message)
    assert client.stats(tracker.name).rejected == 200
