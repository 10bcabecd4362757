"""Which average a teacher holds after each push."""

import copy
import random
import time

import pytest
import torch
from torch import nn

import ema_sidecar as es
from harness import caught_warnings, memory_files
from teachers import History, assert_holds, teacher_of
from training import Training, assert_same_bits, copy_of, is_lent, network


def versions_of(teacher):
    return [tensor._version for tensor in teacher.state_dict().values()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("every", "lag"), [(1, 0), (1, 1), (3, 0), (3, 1)])
@pytest.mark.parametrize("way", ["lend", "copy", "stream", "delta"])
def test_it_holds_the_average_of_the_promised_step_and_is_written_at_no_other_time(
    way, every, lag, dtype, track, tcp_daemon
):
    training = Training()
    options = {
        "lend": {"optimizer": training.optimizer},
        "copy": {},
        "stream": {"address": tcp_daemon.address},
        "delta": {"address": tcp_daemon.address, "transport": "delta"},
    }
    tracker, history = track(training.model, **options[way]), History(training.model)
    teacher = teacher_of(training.model, dtype)
    tracker.teach(teacher, every=every, lag=lag)
    assert_holds(teacher.state_dict(), history.values)
    for step in range(1, 9):
        before, versions = copy_of(teacher), versions_of(teacher)
        training.step()
        tracker.wait() if step % 2 else None
        assert_same_bits(teacher.state_dict(), before)
        tracker.push()
        history.update()
        assert_holds(teacher.state_dict(), history.taught(step, every, lag))
        assert (versions_of(teacher) != versions) == ((step - lag) % every == 0)
    assert is_lent(training.model[0].weight) == (way == "lend")


@pytest.mark.parametrize("seed", range(12))
def test_gaps_rejected_steps_and_sparse_schedules_give_the_last_update_before(seed, track):
    draw = random.Random(seed)
    every, lag, sparse = draw.randint(1, 5), draw.randint(0, 1), draw.choice([1, 1, 2, 3])
    weights = {"w": torch.zeros(5000), "count": torch.tensor(0)}
    schedule = es.Constant(0.8, every=sparse)
    tracker = track(weights, schedule, optimizer=draw.choice([None, "manual"]))
    history, teacher = History(weights, schedule), {k: v + 7 for k, v in weights.items()}
    tracker.teach(teacher, every=every, lag=lag)
    step = 0
    with caught_warnings():
        for _ in range(40):
            before, step = step, step + draw.choice([1, 1, 1, 2, 4, 7])
            tracker.fence()
            weights["w"].copy_(torch.randn(5000))
            weights["count"] += 1
            if is_rejected := draw.random() < 0.15:
                weights["w"][17] = torch.nan
            tracker.push(step)
            time.sleep(draw.choice([0, 0, 0.003]))
            if step // sparse > before // sparse and not is_rejected:
                history.update(step)
            assert_holds(teacher, history.taught(step, every, lag))


def distil(training, teacher, steps, after_step):
    for _ in range(steps):
        inputs = torch.randn(8, 64, generator=training.random)
        with torch.no_grad():
            target = teacher(inputs.to(teacher[0].weight.dtype) + 0.1).float() + 1
        training.optimizer.zero_grad()
        (training.model(inputs) - target).square().mean().backward()
        training.optimizer.step()
        after_step()


def test_with_no_lag_it_trains_as_a_teacher_in_the_trainer_does(track):
    ours, theirs = Training(), Training()
    for one in ours, theirs:
        one.optimizer = torch.optim.SGD(one.model.parameters(), lr=0.1)
    teacher, own = teacher_of(ours.model), copy.deepcopy(theirs.model).requires_grad_(False)
    tracker = track(ours.model, optimizer=ours.optimizer)
    tracker.teach(teacher, lag=0, buffers=False)
    distil(ours, teacher, 12, tracker.push)
    average = torch.no_grad()(torch._foreach_lerp_)
    distil(theirs, own, 12, lambda: average([*own.parameters()], [*theirs.model.parameters()], 0.1))
    # The teacher is in training mode, and has batch norm statistics of its own.
    torch.testing.assert_close(teacher.state_dict(), own.state_dict())
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert not torch.equal(
        teacher[1].running_mean, tracker.snapshot().state_dict()["1.running_mean"]
    )


@pytest.mark.parametrize(("every", "lag", "stop"), [(1, 1, 5), (4, 1, 4), (4, 1, 6), (4, 0, 6)])
def test_a_run_that_is_resumed_equals_an_unbroken_one(every, lag, stop, track, name, tmp_path):
    def start(name):
        training = Training()
        teacher = teacher_of(training.model, torch.bfloat16).eval()
        return training, teacher, track(training.model, name=name, optimizer=training.optimizer)

    training, teacher, tracker = start(name)
    tracker.teach(teacher, every=every, lag=lag)
    distil(training, teacher, stop, tracker.push)
    parts = training.model, training.optimizer, tracker, teacher
    torch.save([[one.state_dict() for one in parts], training.random.get_state()], tmp_path / "s")
    distil(training, teacher, 7, tracker.push)

    again, its_teacher, its_tracker = start(f"{name}-again")
    (*states, own), generator = torch.load(tmp_path / "s", weights_only=True)
    for one, state in zip((again.model, again.optimizer, its_tracker), states, strict=True):
        one.load_state_dict(state)
    again.random.set_state(generator)
    its_tracker.teach(its_teacher, every=every, lag=lag)
    its_teacher.load_state_dict(own)
    distil(again, its_teacher, 7, its_tracker.push)
    assert_same_bits(again.model.state_dict(), training.model.state_dict())
    assert_same_bits(its_teacher.state_dict(), teacher.state_dict())


def test_a_state_that_is_loaded_later_takes_the_place_of_what_was_made_ready(track):
    training = Training()
    tracker, teacher = track(training.model), teacher_of(training.model)
    tracker.teach(teacher)
    training.run(2, tracker)
    state = copy.deepcopy(tracker.state_dict())
    state["tracks"]["default"]["tensors"]["0.bias"].fill_(3)
    held = copy_of(teacher)
    tracker.load_state_dict(state)
    assert_same_bits(teacher.state_dict(), held)
    training.run(1, tracker)
    assert_same_bits(teacher.state_dict(), state["tracks"]["default"]["tensors"])


def test_each_of_several_teachers_has_its_own_track_and_a_second_call_changes_the_settings(track):
    training, schedules = Training(), {"slow": es.Constant(0.99), "fast": es.Constant(0.5)}
    tracker = track(training.model, schedules)
    histories = [History(training.model, one) for one in schedules.values()]
    slow, fast = teacher_of(training.model), teacher_of(training.model, torch.float16)
    tracker.teach(slow)
    tracker.teach(fast, "fast")
    tracker.teach(fast, "fast", every=2, lag=0)
    for step in range(1, 6):
        training.run(1, tracker)
        for history in histories:
            history.update()
        assert_holds(slow.state_dict(), histories[0].taught(step))
        assert_holds(fast.state_dict(), histories[1].taught(step, 2, 0))


def test_a_push_of_deltas_teaches_too(track):
    weights, teacher = {"w": torch.zeros(4)}, {"w": torch.ones(4)}
    tracker, history = track(weights), History(weights)
    tracker.teach(teacher)
    for step in range(1, 4):
        weights["w"] += 1
        tracker.push_delta({"w": torch.ones(4)})
        history.update()
        assert_holds(teacher, history.taught(step))


def test_a_step_that_is_revoked_after_its_cast_does_not_reach_the_teacher(track, client, name):
    training = Training()
    tracker, history = track(training.model, optimizer=training.optimizer), History(training.model)
    teacher = teacher_of(training.model)
    tracker.teach(teacher)
    training.run(5, tracker, history)
    training.run(1, tracker)
    with torch.no_grad():
        training.model[0].weight.add_(1)
    with pytest.warns(es.AverageWarning, match="step 6 is left out"):
        training.run(1, tracker)
    assert_holds(teacher.state_dict(), history.versions[5])


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("remote", [False, True])
def test_every_dtype_and_layout_is_written_where_it_lies(remote, lag, track, tcp_daemon):
    def tensors():
        like = {
            "last": torch.randn(4, 3, 2, 5),
            "turned": torch.randn(3, 5),
            "scalar": torch.randn(()),
        }
        like |= {"holes": torch.randn(6), "complex": torch.randn(3, dtype=torch.complex64)}
        return like | {"flags": torch.rand(5) > 0.5, "empty": torch.zeros(0, 2)}

    weights = tensors()
    address = tcp_daemon.address if remote else None
    tracker, history = track(weights, address=address), History(weights)
    teacher = tensors()
    teacher["last"] = teacher["last"].bfloat16().contiguous(memory_format=torch.channels_last)
    teacher["turned"], teacher["holes"] = (
        torch.zeros(5, 3).double().T,
        (wide := torch.zeros(12))[::2],
    )
    teacher["complex"] = teacher["complex"].to(torch.complex128)
    places = [(one.data_ptr(), one.stride()) for one in teacher.values()]
    tracker.teach(teacher, lag=lag)
    for step in range(1, 4):
        for key, value in tensors().items():
            weights[key].copy_(value)
        tracker.push()
        history.update()
        assert_holds(teacher, history.taught(step, 1, lag))
    assert places == [(one.data_ptr(), one.stride()) for one in teacher.values()]
    assert not wide[1::2].any()


def test_a_teacher_that_is_moved_or_compiled_is_followed(track):
    training = Training()
    tracker, history = track(training.model), History(training.model)
    teacher, plain = teacher_of(training.model).eval(), network().double().eval()
    compiled = torch.compile(teacher, backend="aot_eager")
    tracker.teach(compiled)
    inputs = torch.randn(2, 64)
    for step in range(1, 5):
        if step == 3:
            teacher.double()
        training.run(1, tracker, history)
        plain.load_state_dict(history.taught(step))
        found = compiled(inputs.to(teacher[0].weight.dtype)).double()
        torch.testing.assert_close(found, plain(inputs.double()).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_frozen_weights_are_written_once_until_they_thaw(dtype, track):
    training = Training(network().bfloat16())
    frozen = training.model[3].requires_grad_(False)
    tracker, history = track(training.model), History(training.model)
    teacher = teacher_of(training.model, dtype)
    tracker.teach(teacher)
    version = teacher[3].weight._version
    for step in range(1, 7):
        frozen.requires_grad_(step > 3)
        with caught_warnings():
            training.run(1, tracker, history)
        assert_holds(teacher.state_dict(), history.taught(step))
        assert (teacher[3].weight._version == version) == (step <= 3)


def test_it_takes_one_copy_in_its_own_dtype_and_none_where_the_daemons_will_do(track, name):
    weights, size = {"w": torch.randn(5 << 20)}, 5 << 20
    others = sum(memory_files("ema-staging"))
    tracker, history = track(weights), History(weights)
    tracker.teach(wide := {"w": torch.zeros(size)}, lag=0)
    assert sum(memory_files("ema-staging")) == others
    tracker.teach(narrow := {"w": torch.zeros(size).bfloat16()})
    assert sum(memory_files("ema-staging")) - others == pytest.approx(2 * size, abs=4096)
    for step in 1, 2:
        weights["w"].add_(1)
        tracker.push()
        history.update()
        assert_holds(wide, history.taught(step, 1, 0))
        assert_holds(narrow, history.taught(step))
    tracker.close()
    assert sum(memory_files("ema-staging")) == others


@pytest.mark.parametrize("lag", [0, 1])
def test_a_value_that_overflows_is_named_and_costs_no_step(lag, track):
    weights = {"fits": torch.ones(3), "large": torch.ones(3)}
    tracker, teacher = track(weights, es.Constant(0)), {k: v.half() for k, v in weights.items()}
    tracker.teach(teacher, lag=lag)
    weights["fits"].fill_(2), weights["large"].fill_(1e6)
    if lag:
        tracker.push()
    with pytest.raises(es.InvalidArgument, match='"large": a value overflows float16'):
        tracker.push()
    assert tracker.snapshot().step == 1 + lag
    assert all((one == 1).all() for one in teacher.values())


def test_autocast_does_not_go_on_with_its_casts_of_the_old_weights(track):
    student = nn.Linear(4, 4)
    tracker, teacher = track(student, es.Constant(0)), copy.deepcopy(student)
    tracker.teach(teacher, lag=0)
    with torch.autocast("cpu"):
        teacher(torch.ones(4))
        for parameter in student.parameters():
            nn.init.zeros_(parameter)
        tracker.push()
        assert not teacher(torch.ones(4)).any()
