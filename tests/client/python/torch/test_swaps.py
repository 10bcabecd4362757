"""Nothing of the average stays behind in a model after a swap."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import ema_sidecar as es
from training import assert_same_bits, copy_of

INPUTS = torch.ones(2, 8)


@pytest.fixture
def apart(track):
    """Makes a tracker whose average is of other weights than the model has."""

    def make(model):
        tracker = track(model, es.Constant(0.9))
        for one in model.parameters():
            nn.init.normal_(one)
        tracker.push()
        return tracker

    return make


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "derive",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.25),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
    ids=["prune", "weight_norm", "spectral_norm"],
)
def test_a_weight_that_a_hook_computes_is_that_of_the_training_weights(derive, apart):
    tracker = apart(layer := derive(nn.Linear(8, 8)).eval())
    stale = layer.weight
    with tracker.use_average():
        pass
    assert layer.weight is stale
    with tracker.use_average():
        layer(INPUTS)
    found = layer.weight
    layer(INPUTS)
    assert torch.equal(found, layer.weight)


def test_a_parameter_that_gets_another_name_in_the_block_is_put_back(apart):
    tracker = apart(layer := nn.Linear(8, 8))
    trained = copy_of(layer)
    with tracker.use_average():
        prune.identity(layer, "weight")
    assert_same_bits({"weight": layer.weight_orig, "bias": layer.bias}, trained)
    assert torch.equal(layer.weight, trained["weight"])


def test_autocast_keeps_no_cast_across_a_swap(apart):
    tracker = apart(layer := nn.Linear(8, 8))
    with torch.autocast("cpu"), tracker.use_average():
        averaged = layer(INPUTS)
    with torch.autocast("cpu"):
        trained = layer(INPUTS)
        with tracker.use_average():
            assert torch.equal(layer(INPUTS), averaged)
        assert torch.equal(layer(INPUTS), trained)
    assert not torch.equal(averaged, trained)


def test_a_schedule_free_wrapper_that_no_tracker_was_given_acts_on_the_training_weights(script):
    """In a process of its own, where nothing has wrapped the class yet."""
    script(
        """
        import contextlib, schedulefree

        def run(is_tracked):
            torch.manual_seed(0)
            layer = torch.nn.Linear(4, 4)
            optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(layer.parameters(), 0.1))
            tracker = is_tracked and es.Tracker(layer, name=NAME, schedule=es.Constant(0.9))
            optimizer.train()
            for _ in range(3):
                layer(torch.ones(4)).square().sum().backward()
                optimizer.step()
            with tracker.use_average() if tracker else contextlib.nullcontext():
                optimizer.eval()
            return layer.weight

        assert torch.equal(run(False), run(True))
        """
    ).succeed()
