"""Saved states, and names that are taken."""

import io

import pytest
import torch
from torch import nn

import ema_sidecar as es
from oracle import Oracle
from training import Training, assert_same_bits, network, value_of


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_a_state_from_another_process_does_not_restart_the_warm_up(track, script, tmp_path):
    script(f"""
        schedule = es.ExponentialWarmup(0.9999, 2000)
        tracker = es.Tracker({{"w": torch.zeros(2)}}, name=NAME, schedule=schedule)
        for _ in range(5000):
            tracker.push()
        torch.save(tracker.state_dict(), "{tmp_path}/state.pt")
    """).succeed()
    tracker = track({"w": torch.ones(2)}, es.ExponentialWarmup(0.9999, 2000))
    tracker.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    tracker.push()
    assert tracker.snapshot().step == 5001
    assert value_of(tracker.snapshot()) == pytest.approx(0.082136, abs=1e-6)


def test_a_run_resumed_on_another_daemon_equals_the_unbroken_one(track, tcp_daemon):
    model = network()
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.tied = model[3].weight
    schedules = {"a": es.PowerFunction(0.1, start=2), "b": es.HalfLife(samples=90, every=3)}
    training = Training(model)
    trackers = [track(model, schedules, optimizer=training.optimizer)]
    for step in range(1, 16):
        training.step()
        for tracker in trackers:
            tracker.push(samples=step)
        if step == 7:
            trackers.append(track(model, schedules, address=tcp_daemon.address))
            trackers[1].load_state_dict(through_a_file(trackers[0].state_dict()))
    for key in schedules:
        assert_same_bits(*(tracker.snapshot(key).state_dict() for tracker in trackers))


def test_a_state_loads_into_a_wider_shadow_and_a_new_schedule_with_a_warning(track, name):
    state = track({"w": torch.full((2,), 0.5)}).state_dict()
    tracker = track({"w": torch.ones(2)}, es.Ramp(0.5), name=f"{name}2", shadow_dtype=torch.float64)
    with pytest.warns(es.AverageWarning, match=r"followed Constant.* goes on with Ramp"):
        tracker.load_state_dict(state)
    assert_same_bits(tracker.snapshot().state_dict(), {"w": torch.full((2,), 0.5).double()})


def test_a_parameter_that_thawed_stays_averaged_in_a_run_that_starts_frozen(track, name):
    model = nn.Linear(2, 2)
    state = track(model).state_dict()
    model.weight.requires_grad_(False)
    tracker = track(model, name=f"{name}2")
    tracker.load_state_dict(state)
    assert tracker.state_dict()["rules"] == {"weight": "average", "bias": "average"}


def tensors(state):
    return state["tracks"]["default"]["tensors"]


def add_tensor(state):
    tensors(state)["x"], state["rules"]["x"] = torch.ones(1), "copy"


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        (lambda s: s.pop("format"), es.InvalidArgument, "did not come from"),
        (lambda s: s.update(format=2), es.InvalidArgument, "has format 2"),
        (lambda s: s.pop("rules"), es.InvalidArgument, "damaged.*rules"),
        (lambda s: s.update(step=-1), es.InvalidArgument, "does not fit a state at step -1"),
        (lambda s: tensors(s)["w"].fill_(torch.nan), es.InvalidArgument, '"w" holds NaN'),
        (lambda s: tensors(s).pop("w"), es.Mismatch, '"w" is not in the saved state'),
        (add_tensor, es.Mismatch, '"x" is in the saved state, but not in the model'),
        (lambda s: tensors(s).update(w=torch.ones(3)), es.Mismatch, r'"w" has shape \[3\]'),
        (lambda s: s["tracks"].update(b=s["tracks"].pop("default")), es.Mismatch, 'tracks "b"'),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(track, damage, kind, words):
    weights = {"w": torch.zeros(2)}
    oracle, tracker = Oracle(weights), track(weights)
    state = through_a_file(tracker.state_dict())
    weights["w"].fill_(1)
    tracker.push()
    damage(state)
    with pytest.raises(kind, match=words):
        tracker.load_state_dict(state)
    tracker.push()
    oracle.update(2)
    oracle.check(tracker.snapshot())


def test_a_tracker_in_this_process_is_closed_and_replaced_with_a_warning(track):
    old = track({"w": torch.zeros(1)})
    old.push()
    with pytest.raises(es.InvalidArgument):
        track({"w": torch.ones(1)}, shadow_device="cuda:0")
    assert old.snapshot().step == 1
    with pytest.warns(es.AverageWarning, match="closed and replaced"):
        new = track({"w": torch.ones(2)})
    assert (new.snapshot().step, value_of(new.snapshot())) == (0, 1)
    with pytest.raises(es.Error, match="closed"):
        old.push()


@pytest.mark.parametrize("if_exists", ["resume", "replace"])
def test_a_live_trainer_elsewhere_keeps_its_name_unless_it_is_taken(track, script, if_exists):
    other = script("""
        tracker = es.Tracker({"w": torch.zeros(1)}, name=NAME, schedule=es.Constant(0.9))
        state = tracker.state_dict()
        print("ready")
        input()
        def push():
            tracker.push()
            tracker.wait()
        for call in (push, lambda: tracker.load_state_dict(state)):
            try:
                call()
            except es.Error as error:
                print(error)
    """)
    other.expect("ready")
    with pytest.raises(es.AlreadyExists, match="another trainer is running it"):
        track({"w": torch.zeros(1)})
    tracker = track({"w": torch.zeros(1)}, if_exists=if_exists)
    other.proceed()
    assert other.succeed()[0].count("another trainer") == 2
    tracker.push(1)
    assert tracker.snapshot().run_state == "running"


@pytest.fixture
def _earlier_run(track):
    weights = {"w": torch.zeros(1)}
    with track(weights) as tracker:
        weights["w"].fill_(1)
        tracker.push(5)


@pytest.mark.usefixtures("_earlier_run")
def test_the_average_of_a_trainer_that_is_gone_is_not_overwritten(track, client):
    tracker = track({"w": torch.zeros(1)}, on_error="continue")
    with pytest.raises(es.AlreadyExists, match=r"step 5.*replace_ended.*load_state_dict.*resume"):
        tracker.push()
    tracker.close()
    assert client.snapshot(tracker.name).step == 5


@pytest.mark.usefixtures("_earlier_run")
def test_resume_needs_a_step_that_is_ahead(track):
    with pytest.raises(es.Mismatch, match=r'"w" has shape \[2\], registered as \[1\]'):
        track({"w": torch.ones(2)}, if_exists="resume")
    with pytest.raises(es.Mismatch, match='the tracks are "default", not "a"'):
        track({"w": torch.ones(1)}, {"a": es.Uniform()}, if_exists="resume")
    tracker = track({"w": torch.ones(1)}, if_exists="resume")
    with pytest.raises(es.StepError, match="resumed at step 5"):
        tracker.push()
    with pytest.raises(es.StepError, match="step 5 is not ahead of step 5"):
        tracker.push(5)
    tracker.push(6)
    tracker.push()
    assert value_of(tracker.snapshot()) == pytest.approx(1 - 0.9**7)


def test_resume_of_a_name_that_is_free_starts_a_run(track):
    tracker = track({"w": torch.ones(1)}, if_exists="resume")
    tracker.push()
    assert tracker.snapshot().step == 1
