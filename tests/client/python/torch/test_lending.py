"""Lending checks all that it can."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ema_sidecar as es
from harness import wait_until
from oracle import Oracle
from training import Training, assert_same_bits, copy_of, is_lent, network


@pytest.fixture
def lent(track):
    """A run that has just lent its step 6, which its oracle has not taken in."""
    training = Training()
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer)
    training.run(5, tracker, oracle)
    training.run(1, tracker)
    assert is_lent(training.model[0].weight)
    return training, tracker, oracle


@pytest.fixture
def _no_early_confirmation(monkeypatch):
    """On a slow machine, a loan could be confirmed before the test disturbs it."""
    monkeypatch.setattr("ema_sidecar._tracking._tracker_core._IDLE_LOAN_POLL_SECONDS", 1000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_only_large_parameters_of_the_optimizer_are_lent_after_a_few_steps(track, client, dtype):
    training = Training(nn.Sequential(*network(), nn.Linear(64, 512)).to(dtype))
    model = training.model
    model.register_buffer("table", torch.ones(100_000))
    training.optimizer = torch.optim.SGD(model[:4].parameters(), lr=0.1)
    oracle = Oracle(model)
    tracker = track(model, optimizer=training.optimizer)
    training.run(3, tracker, oracle)
    assert not any(map(is_lent, model.parameters()))
    training.run(20, tracker, oracle)
    state = model.state_dict()
    assert [name for name in state if is_lent(state[name])] == ["0.weight", "3.weight"]
    oracle.check(tracker.snapshot())
    stats = client.stats(tracker.name)
    assert (stats.applied, stats.transport, stats.capture) == (23, "shm", "lend")


def test_nothing_is_lent_until_a_fence_has_been_seen(track):
    training = Training()
    never_steps = torch.optim.SGD(training.model.parameters())
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=never_steps)
    for _ in range(10):
        training.run(1, tracker, oracle)
        tracker.wait()
    assert not any(map(is_lent, training.model.parameters()))
    oracle.check(tracker.snapshot())


def test_weights_that_forward_changes_stay_copied(track, caplog):
    caplog.set_level(logging.INFO, "ema_sidecar")
    training = Training()
    model = training.model

    def shrink(layer, _):
        layer.weight.data.mul_(0.99)  # Through .data, only a comparison of bytes can notice it.

    model[0].register_forward_pre_hook(shrink)
    oracle = Oracle(model)
    tracker = track(model, optimizer=training.optimizer)
    training.run(12, tracker, oracle)
    assert (is_lent(model[0].weight), is_lent(model[3].weight)) == (False, True)
    assert 'copying tensor "0.weight" instead of lending' in caplog.text
    oracle.check(tracker.snapshot())


def write(layer):
    nn.init.normal_(layer.weight, std=0.1)


def move(layer):
    layer.weight.data = layer.weight.data + 0.1


def replace(layer):
    layer.weight = nn.Parameter(layer.weight.data + 0.1)


@pytest.mark.usefixtures("_no_early_confirmation")
@pytest.mark.parametrize(("disturb", "lent_anew"), [(write, False), (move, True), (replace, False)])
def test_a_disturbed_loan_becomes_a_gap_with_a_warning(lent, client, disturb, lent_anew):
    training, tracker, oracle = lent
    disturb(training.model[3])
    with pytest.warns(es.AverageWarning, match='step 6 is left out .* tensor "3.weight" changed'):
        training.step()
    oracle.check(tracker.snapshot())
    training.run(8, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert is_lent(training.model[3].weight) == lent_anew
    assert is_lent(training.model[0].weight)
    stats = client.stats(tracker.name)
    assert (stats.revoked, stats.skipped) == (1, 1)


@pytest.mark.usefixtures("_no_early_confirmation")
def test_a_lent_step_is_not_published_before_it_is_confirmed(lent, client):
    _, tracker, oracle = lent
    with pytest.raises(es.Unavailable, match="not that far yet"):
        client.snapshot(tracker.name, min_step=6, timeout=0.5)
    tracker.fence()
    oracle.update()
    oracle.check(client.snapshot(tracker.name, min_step=6))


def test_the_last_step_of_a_trainer_that_pauses_reaches_readers(lent, client):
    _, tracker, oracle = lent
    oracle.update()
    oracle.check(client.snapshot(tracker.name, min_step=6))


def test_a_nan_in_a_lent_tensor_is_rejected(lent):
    training, tracker, oracle = lent
    oracle.update()
    training.step()
    with torch.no_grad():
        training.model[0].weight[5, 5] = float("nan")
    with pytest.warns(es.AverageWarning, match='"0.weight" holds NaN'):  # noqa: PT031
        tracker.push()
        tracker.wait()
    oracle.check(tracker.snapshot())


def test_loading_a_snapshot_into_the_training_model_ends_the_loan_first(lent, client):
    training, tracker, oracle = lent
    oracle.update()
    client.snapshot(tracker.name).load_into(training.model)
    training.run(2, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert is_lent(training.model[0].weight)


def test_the_training_weights_come_back_after_an_exception_in_use_average(lent):
    training, tracker, oracle = lent
    oracle.update()
    trained = copy_of(training.model)

    def evaluate():
        with tracker.use_average():
            assert_same_bits(training.model.state_dict(), tracker.snapshot().state_dict())
            with pytest.raises(es.Error, match="holds its average"):
                tracker.push()
            training.backward()
            raise KeyError("in validation")

    with pytest.raises(KeyError):
        evaluate()
    assert_same_bits(training.model.state_dict(), trained)
    training.run(2, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_a_manual_fence_lends_a_mapping(track):
    weights = {"w": torch.zeros(100_000)}
    oracle = Oracle(weights)
    tracker = track(weights, optimizer="manual")
    for _ in range(8):
        tracker.fence()
        weights["w"].add_(1)
        tracker.push()
        oracle.update()
    assert is_lent(weights["w"])
    oracle.check(tracker.snapshot())


def test_attach_turns_lending_on_for_each_of_two_optimizers(track):
    training = Training()
    model = training.model
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model[:2], model[2:])]
    oracle = Oracle(model)
    tracker = track(model)
    for step in range(14):
        if step == 4:
            tracker.attach(optimizers)
        training.backward()
        for optimizer in optimizers:
            optimizer.step()
        tracker.push()
        oracle.update()
    assert is_lent(model[0].weight)
    assert is_lent(model[3].weight)
    oracle.check(tracker.snapshot())


@pytest.mark.usefixtures("_no_early_confirmation")
@pytest.mark.parametrize("by_keyword", [False, True])
def test_with_a_closure_the_loan_lasts_through_the_forward_pass(lent, client, by_keyword):
    training, tracker, oracle = lent
    oracle.update()

    def closure():
        with pytest.raises(es.Unavailable):
            client.snapshot(tracker.name, min_step=6, timeout=0.3)
        return training.backward()

    step = training.optimizer.step
    assert (step(closure=closure) if by_keyword else step(closure)) > 0
    oracle.check(client.snapshot(tracker.name, min_step=6))


def test_lbfgs_which_calls_its_closure_many_times_is_averaged(track):
    training = Training()
    training.optimizer = torch.optim.LBFGS(training.model.parameters(), lr=0.01, max_iter=3)
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer)
    for _ in range(8):
        training.optimizer.step(training.backward)
        tracker.push()
        oracle.update()
    assert is_lent(training.model[0].weight)
    oracle.check(tracker.snapshot())


def test_the_fence_goes_on_the_optimizer_inside_accelerates_wrapper(track):
    from accelerate import Accelerator

    training = Training()
    training.model, training.optimizer = Accelerator(cpu=True).prepare(
        training.model, training.optimizer
    )
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer)
    training.run(8, tracker, oracle)
    assert is_lent(training.model[0].weight)
    oracle.check(tracker.snapshot())


def test_the_fence_runs_under_a_compiled_optimizer_step(track):
    training = Training()
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer)
    step = torch.compile(training.optimizer.step, backend="eager")
    for _ in range(8):
        training.backward()
        step()
        tracker.push()
        oracle.update()
    assert is_lent(training.model[0].weight)
    oracle.check(tracker.snapshot())


def test_strides_and_aliases_are_kept_when_a_storage_is_lent_and_moved_back(track):
    torch.manual_seed(0)
    flat = 0.05 * torch.randn(2 * 64 * 128)
    model = nn.Sequential(*network(), nn.Unflatten(1, (64, 1, 1)), nn.Conv2d(64, 32, 3, padding=1))
    model[0].weight = nn.Parameter(flat[:8192].view(128, 64))
    model[3].weight = nn.Parameter(flat[8192:].view(128, 64).t())
    model[5].to(memory_format=torch.channels_last)
    del flat
    weights = [model[i].weight for i in (0, 3, 5)]

    def layout():
        storages = [weight.untyped_storage() for weight in weights]
        return [w.stride() for w in weights], storages[0] is storages[1], storages[1] is storages[2]

    before = layout()
    training, oracle = Training(model), Oracle(model)
    tracker = track(model, optimizer=training.optimizer)
    training.run(8, tracker, oracle)
    assert all(map(is_lent, weights))
    assert layout() == before
    oracle.check(tracker.snapshot())
    trained = copy_of(model)
    tracker.close()
    assert not any(map(is_lent, weights))
    assert all(weight.untyped_storage().resizable() for weight in weights)
    assert layout() == before
    assert_same_bits(model.state_dict(), trained)


@pytest.mark.parametrize("alias", [lambda w: w.detach().view(-1), lambda w: w.detach().numpy()])
def test_views_that_the_script_keeps_go_on_following_the_weights(track, alias):
    training = Training()
    model = training.model
    early = alias(model[0].weight)
    tracker = track(model, optimizer=training.optimizer)
    training.run(12, tracker)
    assert (is_lent(model[0].weight), is_lent(model[3].weight)) == (False, True)
    late = alias(model[3].weight)
    tracker.close()
    training.run(2)
    assert not is_lent(model[3].weight)
    assert torch.equal(torch.as_tensor(early).flatten(), model[0].weight.flatten())
    assert torch.equal(torch.as_tensor(late).flatten(), model[3].weight.flatten())


@pytest.mark.parametrize("mapping", ["private", "shared"])
def test_weights_that_map_a_file_are_lent_unless_their_writes_reach_it(track, tmp_path, mapping):
    training, file = Training(), tmp_path / "weights"
    weight = training.model[0].weight
    file.write_bytes(before := weight.detach().numpy().tobytes())
    mapped = torch.from_file(str(file), shared=mapping == "shared", size=weight.numel())
    weight.data = mapped.view(weight.shape)
    del mapped
    tracker, oracle = track(training.model, optimizer=training.optimizer), Oracle(training.model)
    training.run(8, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert is_lent(weight) == (mapping == "private")
    assert file.read_bytes() == (before if is_lent(weight) else weight.detach().numpy().tobytes())


def test_weights_that_could_not_be_moved_back_are_lent_again_later(lent, track, name):
    training, tracker, _ = lent
    checkpoint = training.model.state_dict()
    tracker.close()
    del checkpoint
    oracle = Oracle(training.model)
    later = track(training.model, optimizer=training.optimizer, name=f"{name}-later")
    training.run(8, later, oracle)
    assert is_lent(training.model[0].weight)
    oracle.check(later.snapshot())


def test_two_trackers_of_one_model_are_both_right(track, name):
    training = Training()
    oracle = Oracle(training.model)
    first = track(training.model, optimizer=training.optimizer)
    second = track(training.model, optimizer=training.optimizer, name=f"{name}-second")
    for step in range(14):
        training.run(1, second, oracle)
        if step < 10:
            first.push()
        elif step == 10:
            first.close()
    oracle.check(second.snapshot())


def test_the_daemon_lets_go_of_the_trainers_memory(track, new_daemon):
    daemon = new_daemon().start()
    training = Training()
    tracker = track(training.model, optimizer=training.optimizer, address=daemon.address)
    training.run(8, tracker)
    tracker.wait()
    assert "ema-lent" in daemon.mappings
    assert daemon.mappings.count("ema-staging") <= 2
    tracker.close()
    wait_until(lambda: "ema-lent" not in daemon.mappings and "ema-staging" not in daemon.mappings)


def test_no_thread_outlives_close_and_so_could_free_the_tracker_during_the_exit(lent):
    thread = lent[1]._core._loan_thread
    assert thread.is_alive()
    lent[1].close()
    assert not thread.is_alive()


def test_plain_tensors_are_checked_with_no_call_of_pytorch():
    assert es._native.reads_tensor_fields() or es._torch._releases.TORCH > (2, 11)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.Parameter, (64, 64)),
        (nn.Parameter, (64, 1, 1, 1, 1, 64)),
        (type("Subclass", (nn.Parameter,), {}), (64, 64)),
    ],
)
def test_a_push_sees_each_way_in_which_a_tensor_can_come_to_lie_otherwise(track, kind, shape):
    memory = torch.arange(8192.0)
    weight = kind(memory[:4096].view(shape))
    tracker = track({"w": weight}, es.Constant(0))
    for change in (
        lambda: memory[4096:].view(shape),
        lambda: weight.data.transpose(0, -1),
        lambda: weight.data + 1,
    ):
        weight.data = change()
        tracker.push()
        assert torch.equal(tracker.snapshot().state_dict()["w"], weight)
    weight.requires_grad_(False)
    for other in (own := weight.data).view(torch.int32), own[:32]:
        weight.data = other
        with pytest.raises(es.Mismatch, match="registered as"):
            tracker.push()
        weight.data = own
        tracker.push()


def test_a_warning_that_is_raised_leaves_the_tracker_to_other_threads(track):
    tracker = track({"w": torch.zeros(2)})
    with pytest.raises(es.AverageWarning, match="step 0 is ignored"):
        tracker.push(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tracker.push).result()
    assert tracker.step == 1
