"""Writes that PyTorch does not count are found in the bytes."""

import pytest
import torch
from torch import nn

import ema_sidecar as es
from harness import caught_warnings
from oracle import Oracle
from training import Training, is_lent


def messages(caught):
    return [str(one.message) for one in caught if one.category is es.AverageWarning]


@pytest.fixture
def frozen():
    model = nn.Sequential(nn.Linear(2, 2), nn.Embedding(2000, 512), nn.Conv2d(8, 8, 3))
    model.requires_grad_(False)[0].weight.requires_grad_(True)
    return model


@pytest.mark.parametrize("pushes_before", [0, 700])
def test_each_frozen_tensor_that_is_written_is_named_once(pushes_before, frozen, track):
    tracker = track(frozen)
    for _ in range(pushes_before):
        tracker.push()
    for name in ("0.bias", "2.weight"):
        with caught_warnings() as caught:
            for step in range(40):
                frozen.get_parameter(name).data.fill_(step)
                tracker.push()
        (message,) = messages(caught)
        assert f'wrote to the frozen tensor "{name}"' in message


@pytest.mark.parametrize("call", ["state_dict", "close"])
def test_one_frozen_element_is_found_when_the_average_is_kept(call, frozen, track):
    tracker = track(frozen)
    frozen[1].weight.detach().numpy()[1500, 7] = 3
    with pytest.warns(es.AverageWarning, match='frozen tensor "1.weight"'):
        getattr(tracker, call)()


def test_the_same_frozen_values_in_other_memory_are_no_write(frozen, track):
    tracker = track(frozen)
    frozen[2].to(memory_format=torch.channels_last)
    frozen[1].weight.data = frozen[1].weight.data.clone()
    for _ in range(40):
        tracker.push()
    frozen.load_state_dict(frozen.state_dict())
    frozen[2].weight.data.zero_()
    with pytest.warns(es.AverageWarning, match='frozen tensor "2.weight",'):
        tracker.close()


@pytest.mark.parametrize(("first", "latest"), [(7, 10), (100, 130), (2100, 3100)])
def test_a_write_that_begins_after_the_trials_ends_the_lending(first, latest, track):
    weights = {"clamped": torch.zeros(10_000), "plain": torch.zeros(10_000)}
    tracker = track(weights, es.Constant(0.8), optimizer="manual")

    def step():
        if tracker.step + 1 >= first:
            weights["clamped"].data.clamp_(-0.15, 0.15)
        tracker.fence()
        for one in weights.values():
            one.add_(0.1)
        tracker.push()

    with caught_warnings() as caught:
        while not caught and tracker.step < latest:
            step()
    (message,) = messages(caught)
    assert 'wrote to tensor "clamped" between a push and the fence' in message
    assert (is_lent(weights["clamped"]), is_lent(weights["plain"])) == (False, True)

    oracle, snapshot = Oracle(weights, es.Constant(0.8)), tracker.snapshot()
    oracle.step, oracle.values = snapshot.step, snapshot.state_dict()
    for _ in range(20):
        step()
        oracle.update()
    oracle.check(tracker.snapshot())


def test_the_sample_of_a_large_model_moves_on(track):
    weights = {"w": torch.zeros(10 << 20)}
    tracker = track(weights, optimizer=" Manual")
    with pytest.warns(es.AverageWarning, match='wrote to tensor "w"'):  # noqa: PT031
        for _ in range(32):
            tracker.push()
            weights["w"].data[-1] += tracker.step > 3
            tracker.fence()


def test_a_write_after_the_loan_has_ended_is_no_fault(track):
    training = Training()
    tracker = track(training.model, optimizer=training.optimizer)
    training.run(4, tracker)
    for end in [tracker.fence, tracker.wait] * 10:
        training.run(1, tracker)
        end()
        training.model[0].weight.data.mul_(0.9)
    assert is_lent(training.model[0].weight)


def test_loading_the_values_that_frozen_tensors_have_is_no_write(frozen, track):
    tracker = track(frozen)
    frozen.load_state_dict(frozen.state_dict())
    tracker.push()
    nn.init.ones_(frozen[0].bias)
    with pytest.warns(es.AverageWarning, match='frozen tensor "0.bias",'):
        tracker.push()


@pytest.mark.parametrize("way", ["load_state_dict", "resume"])
def test_an_average_of_another_frozen_base_is_warned_of_and_refresh_stores_this_one(
    way, frozen, track
):
    with track(frozen) as earlier:
        state = earlier.state_dict()
    frozen[1].weight.data[-1, -1] += 1
    tracker = track(frozen, if_exists="resume" if way == "resume" else "error")
    if way == "load_state_dict":
        tracker.load_state_dict(state)
    with pytest.warns(es.AverageWarning, match='than the model for the frozen tensor "1.weight",'):
        tracker.push(1)
    tracker.refresh()
    assert torch.equal(tracker.snapshot().state_dict()["1.weight"], frozen[1].weight)
