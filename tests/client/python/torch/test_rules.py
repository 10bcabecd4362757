"""Each tensor has a rule."""

import pytest
import torch
from torch import nn

import ema_sidecar as es
from training import assert_same_bits, value_of


def zeroed(model):
    for tensor in model.state_dict().values():
        tensor.zero_()
    return model


@pytest.mark.parametrize(("buffers", "expected"), [("average", 0.5), ("copy", 5)])
def test_float_buffers_follow_the_option(track, buffers, expected):
    model = nn.BatchNorm1d(3)
    tracker = track(model, buffers=buffers)
    model.running_mean.fill_(5)
    model.num_batches_tracked.fill_(7)
    tracker.push()
    assert value_of(tracker.snapshot(), "running_mean") == pytest.approx(expected)
    assert value_of(tracker.snapshot(), "num_batches_tracked") == 7


def test_integers_and_booleans_are_copied_exactly(track):
    weights = {
        "ids": torch.arange(1024),
        "huge": torch.tensor([0]),
        "parameter": nn.Parameter(torch.tensor([False, True]), requires_grad=False),
    }
    tracker = track(weights, es.Constant(0.9999))
    weights["huge"].fill_(2**62 + 1)
    weights["parameter"].logical_not_()
    for _ in range(10):
        tracker.push()
    assert_same_bits(tracker.snapshot().state_dict(), weights)


@pytest.mark.parametrize(
    "normalise", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_spectral_norm_vectors_are_copied_and_other_vectors_of_that_name_are_not(track, normalise):
    model = nn.Sequential(normalise(nn.Linear(6, 6)))
    model.register_buffer("other_u", torch.zeros(1))
    tracker = track(model)
    for buffer in model.buffers():
        buffer.fill_(2)
    tracker.push()
    values = {name: value_of(tracker.snapshot(), name) for name, _ in model.named_buffers()}
    assert values.pop("other_u") == pytest.approx(0.2)
    assert list(values.values()) == [2, 2]


@pytest.mark.parametrize(
    ("frozen", "expected", "dtype"), [("copy", 5, torch.bfloat16), ("average", 0.5, torch.float32)]
)
def test_frozen_parameters_can_be_copied_or_averaged(track, frozen, expected, dtype):
    model = zeroed(nn.Linear(2, 2).bfloat16())
    model.weight.requires_grad_(False)
    tracker = track(model, frozen=frozen)
    model.weight.fill_(5)
    tracker.push()
    assert value_of(tracker.snapshot(), "weight") == pytest.approx(expected)
    assert tracker.snapshot().state_dict()["weight"].dtype == dtype


@pytest.mark.parametrize("transport", ["shm", "stream"])
def test_a_frozen_parameter_is_stored_once_and_averaged_when_it_thaws(track, client, transport):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).bfloat16().requires_grad_(False)
    nn.init.ones_(model[0].weight)
    model[1].bias.requires_grad_(True)
    schedules = {"each": es.Constant(0.9), "second": es.Constant(0.9, every=2)}
    tracker = track(model, schedules, transport=transport)
    tracker.push(2)
    before = tracker.snapshot()
    assert before.state_dict()["0.weight"].dtype == torch.bfloat16
    assert client.stats(tracker.name).tracks["each"].bytes == 64 * 4

    model[0].weight.requires_grad_(True)
    nn.init.constant_(model[0].weight, 2)
    tracker.push()
    assert value_of(tracker.snapshot("second"), "0.weight") == 1
    tracker.push()
    for key in schedules:
        assert value_of(tracker.snapshot(key), "0.weight") == pytest.approx(1.19)
        assert torch.equal(tracker.snapshot(key).state_dict()["1.weight"], model[1].weight)
    assert value_of(before, "0.weight") == 1


def test_a_thaw_outlasts_a_rejected_push(track):
    model = zeroed(nn.Linear(2, 2))
    model.weight.requires_grad_(False)
    tracker = track(model)
    nn.init.constant_(model.weight.requires_grad_(True), float("nan"))
    with pytest.warns(es.AverageWarning, match="NaN"):  # noqa: PT031
        tracker.push()
        tracker.wait()
    nn.init.ones_(model.weight)
    tracker.push()
    assert value_of(tracker.snapshot(), "weight") == pytest.approx(0.19)


def test_a_write_to_a_parameter_that_is_stored_once_is_warned_of(track):
    model = zeroed(nn.Linear(2, 2))
    model.weight.requires_grad_(False)
    tracker = track(model)
    model.weight.fill_(5)
    with pytest.warns(es.AverageWarning, match='frozen tensor "weight".*frozen="copy"'):
        tracker.push()
    assert value_of(tracker.snapshot(), "weight") == 0


def test_ignoring_a_frozen_base_leaves_only_the_adapters(track, client):
    def lora():
        base = nn.Parameter(torch.randn(1024, 1024), requires_grad=False)
        return nn.ParameterDict(
            {"base": base, "a": torch.randn(8, 1024), "b": torch.randn(1024, 8)}
        )

    model, other = lora(), lora()
    tracker = track(model, frozen="ignore")
    assert client.stats(tracker.name).tracks["default"].bytes == 65_536
    assert client.stats(tracker.name).bytes_held == 65_536
    assert set(tracker.snapshot().state_dict()) == {"a", "b"}
    own_base = other["base"].clone()
    tracker.snapshot().load_into(other)
    assert_same_bits(other.state_dict(), {**model.state_dict(), "base": own_base})

    model["base"].requires_grad_(True)
    with pytest.warns(es.AverageWarning, match='training has begun on tensor "base"'):
        tracker.push()


def test_globs_choose_what_is_copied_or_ignored(track):
    weights = {name: torch.zeros(1) for name in ("a.weight", "a.scale", "b.scale", "head.weight")}
    weights["unreadable"] = torch.zeros(1, device="meta")
    with pytest.warns(es.AverageWarning, match='no tensor\'s name matches "typo"'):
        tracker = track(weights, copy_names="*.scale", ignore_names=["head.*", "unr*", "typo"])
    for tensor in weights.values():
        tensor.fill_(1)
    tracker.push()
    served = {name: tensor.item() for name, tensor in tracker.snapshot().state_dict().items()}
    assert served == pytest.approx({"a.weight": 0.1, "a.scale": 1, "b.scale": 1})


def test_tied_tensors_are_averaged_once_and_served_under_every_name(track, client):
    model = zeroed(nn.Sequential(nn.Embedding(16, 4), nn.Linear(4, 16, bias=False)))
    model[1].weight = model[0].weight
    tracker = track(model)
    nn.init.ones_(model[0].weight)
    tracker.push()
    snapshot = tracker.snapshot()
    assert value_of(snapshot, "0.weight") == value_of(snapshot, "1.weight") == pytest.approx(0.1)
    assert client.stats(tracker.name).tracks["default"].bytes == 16 * 4 * 4

    model[1].weight = nn.Parameter(torch.ones(16, 4))
    with pytest.raises(es.Mismatch, match=r'"1\.weight" is no longer tied to "0\.weight"'):
        tracker.push()


@pytest.mark.parametrize("layer", [0, 599])
def test_changes_deep_in_a_large_frozen_model_are_noticed_within_a_few_pushes(track, layer):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(600))).requires_grad_(False)
    tracker = track(model.append(nn.Linear(1, 1)))
    tracker.push()
    model[layer].weight.add_(1)
    with pytest.warns(es.AverageWarning, match=f'frozen tensor "{layer}.weight"'):
        [tracker.push() for _ in range(3)]
    model[layer].register_buffer("late", torch.zeros(1))
    with pytest.raises(es.Mismatch, match=f'"{layer}.late" was not registered'):
        [tracker.push() for _ in range(2)]
