"""KarrasEMA and PostHocEMA have the originals' interface and files, and the paper's numbers."""

import ema_pytorch as original
import pytest
import torch
from torch import nn

import ema_sidecar as es
import post_hoc
from drop_ins import assert_same_interface, through_a_file
from ema_sidecar.compat.ema_pytorch import KarrasEMA, PostHocEMA


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


@torch.no_grad()
def run(model, steps, *averages):
    history = []
    for _ in range(steps):
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        history.append(model[0].weight.clone())
        for average in averages:
            average.update()
    return history


def weight_of(average):
    return average.ema_model[0].weight.double()


def test_the_interfaces_are_the_originals(tmp_path):
    pair = [kind(network(), gamma=7.0) for kind in (KarrasEMA, original.KarrasEMA)]
    assert_same_interface(*pair)
    settings = {"gammas": (7.0, 17.0), "checkpoint_folder": tmp_path}
    assert_same_interface(
        PostHocEMA(network(), **settings), original.PostHocEMA(network(), **settings)
    )


@pytest.mark.parametrize("every", [1, 3])
def test_the_average_has_the_papers_profile_whatever_update_every_is(every):
    model = network()
    average = KarrasEMA(model, sigma_rel=0.1, update_every=every)
    history = run(model, 61, average)
    # An update stands for every step since the one before.
    seen = [history[-(-index // every) * every] for index in range(61)]
    expected = post_hoc.average(seen, 0.1, 61)
    torch.testing.assert_close(weight_of(average), expected, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*is not between 0 and 1")
@pytest.mark.parametrize("width", [{"sigma_rel": 0.29}, {"sigma_rel": 0.5}, {"gamma": -0.25}])
def test_a_width_beyond_a_uniform_means_is_taken_as_the_original_takes_it(width):
    model = network()
    ours, theirs = (k(model, update_every=1, **width) for k in (KarrasEMA, original.KarrasEMA))
    assert ours.gamma == pytest.approx(theirs.gamma)
    run(model, 1, ours, theirs)
    ours.step += 1
    run(model, 5, ours, theirs)
    torch.testing.assert_close(weight_of(ours), weight_of(theirs), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:the checkpoints are too few")
def test_such_a_width_is_tracked_and_synthesized(tmp_path):
    model = network()
    settings = {"sigma_rels": (0.05, 0.29), "checkpoint_every_num_steps": 5, "update_every": 1}
    average = PostHocEMA(model, checkpoint_folder=tmp_path, **settings)
    run(model, 20, average)
    made = average.synthesize_ema_model(sigma_rel=0.29)
    torch.testing.assert_close(weight_of(made), weight_of(average.ema_models[1]), rtol=0, atol=2e-3)


def test_one_step_ahead_it_equals_the_original_and_states_cross():
    model = network()
    filters = {"ignore_names": {"0.bias"}, "param_or_buffer_names_no_ema": {"1.bias"}}
    ours, theirs = (
        kind(model, sigma_rel=0.1, update_every=1, **filters)
        for kind in (KarrasEMA, original.KarrasEMA)
    )
    run(model, 5, theirs)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    ours.step += 1
    run(model, 30, ours, theirs)
    ours.step -= 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert len(list(ours.iter_all_ema_params_and_buffers())) == 4


@pytest.mark.parametrize("step", [None, 45])
def test_synthesis_follows_the_paper_and_the_original_reads_the_folder(step, tmp_path):
    model = network()
    settings = {"sigma_rels": (0.05, 0.1), "checkpoint_every_num_steps": 5, "update_every": 1}
    settings |= {"checkpoint_folder": tmp_path, "checkpoint_dtype": torch.float32}
    average = PostHocEMA(model, **settings)
    history = run(model, 62, average)
    made = average.synthesize_ema_model(sigma_rel=0.15, step=step)
    steps = list(range(5, (step or 60) + 1, 5))
    expected = post_hoc.synthesis(history, steps, (0.05, 0.1), 0.15)
    torch.testing.assert_close(weight_of(made), expected, rtol=0, atol=2e-5)
    assert made(torch.ones(2, 4)).shape == (2, 4)
    theirs = original.PostHocEMA(model, **settings).synthesize_ema_model(sigma_rel=0.15, step=step)
    torch.testing.assert_close(weight_of(theirs), expected, rtol=0, atol=0.02)


def test_the_originals_folder_is_read_and_a_constant_stays_constant(tmp_path):
    model = network()
    model[0].weight.data.fill_(100)
    settings = {"sigma_rels": (0.05, 0.1), "checkpoint_every_num_steps": 10, "update_every": 4}
    ours = PostHocEMA(model, checkpoint_folder=tmp_path, **settings)
    with pytest.raises(es.StepError, match="no checkpoints yet"):
        ours.synthesize_ema_model(sigma_rel=0.2)
    theirs = original.PostHocEMA(model, checkpoint_folder=tmp_path, **settings)
    for _ in range(20):
        theirs.update()
    with pytest.warns(es.AverageWarning, match="too few"):
        assert (weight_of(ours.synthesize_ema_model(sigma_rel=0.2)) == 100).all()
    with pytest.raises(AssertionError, match="last checkpoint's 20"):
        ours.synthesize_ema_model(sigma_rel=0.2, step=21)


def test_named_averages_are_in_the_daemon_and_the_first_lends(tmp_path, name, client):
    model = nn.Linear(128, 128)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = {"checkpoint_folder": tmp_path, "update_every": 1, "checkpoint_every_num_steps": 20}
    average = PostHocEMA(model, sigma_rels=(0.05, 0.1), name=name, optimizer=optimizer, **settings)
    model.bias.data.fill_(1e6)
    for _ in range(20):
        model(torch.ones(128)).sum().backward()
        optimizer.step()
        average.update()
    assert [client.stats(f"{name}-{index}").capture for index in (0, 1)] == ["lend", "copy"]
    state = torch.load(tmp_path / "1.20.pt", weights_only=True)
    dtypes = [state[key].dtype for key in ("ema_model.weight", "ema_model.bias", "step")]
    assert dtypes == [torch.float16, torch.float32, torch.int64]
