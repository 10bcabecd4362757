"""transport="delta" and push_delta, against full pushes and float64 arithmetic."""

import logging
import random

import pytest
import torch

import ema_sidecar as es
from oracle import Oracle
from training import Training


def assorted():
    torch.manual_seed(0)
    return {
        "bytes": torch.randint(200, (7,), dtype=torch.uint8),
        "narrow": torch.randn(300, 301).bfloat16(),
        "turned": torch.randn(90, 70).t(),
        "empty": torch.empty(0, 3),
        "wide": torch.randn(33, dtype=torch.float64),
        "complex": torch.randn(5, dtype=torch.complex64),
        "half": torch.randn(11).half(),
        "count": torch.tensor(0),
    }


def change(weights, share):
    for tensor in weights.values():
        tensor.data += (torch.rand(tensor.shape) < share).to(tensor.dtype)


def equal(one, other):
    assert one.step == other.step
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_the_average_is_bit_equal_to_that_of_full_pushes(track, tcp_daemon, name, seed):
    dice, weights = random.Random(seed), assorted()
    schedule = {"a": es.Ramp(0.99, every=1 + seed % 2), "b": es.Uniform(every=3)}
    fence = "manual" if seed >= 2 else None
    delta = track(weights, schedule, transport="delta", address=tcp_daemon.address, optimizer=fence)
    full = track(weights, schedule, transport="stream")
    for step in range(1, 120):
        delta.fence()
        change(weights, dice.choice([0, 0.001, 0.05, 0.5, 1]))
        if dice.random() < 0.8:
            delta.push(step)
            full.push(step)
        if step == 60:
            delta.load_state_dict(delta.state_dict())
    for key in schedule:
        equal(delta.snapshot(key), full.snapshot(key))
    stats = tcp_daemon.client.stats(name)
    assert (stats.transport, stats.capture) == ("delta", "lend" if fence else "copy")


def test_only_what_changed_is_sent_from_the_first_push_on(track, client, name):
    weights = {f"{i}": torch.randn(256).bfloat16() for i in range(400)}
    tracker = track(weights, transport="delta")
    for share, most in [(0.01, 0.03), (0, 0.001), (1, 1.01)]:
        change(weights, share)
        tracker.push() or tracker.wait()
        assert share <= client.stats(name).last_push_bytes / 204_800 <= most
    assert client.stats(name).bytes_held == 204_800 * (2 + 1)


def test_real_training_lends_to_the_encoder_and_a_disturbed_loan_is_a_gap(track, client, name):
    training = Training()
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer, transport="delta")
    training.run(8, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert client.stats(name).capture == "lend"
    training.run(1, tracker)
    with torch.no_grad():
        max(training.model.parameters(), key=torch.numel).add_(1)
    with pytest.warns(es.AverageWarning, match="step 9 is left out"):
        tracker.wait()
    training.run(3, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_a_nan_and_a_thaw_leave_no_drift(track):
    frozen = torch.nn.Parameter(torch.zeros(9), requires_grad=False)
    weights = {"frozen": frozen, "w": torch.zeros(9)}
    tracker, oracle = track(weights, transport="delta"), Oracle(weights)
    weights["w"][3] = torch.nan
    with pytest.warns(es.AverageWarning, match="NaN"):
        tracker.push() or tracker.wait()
    weights["w"][3] = 1
    for step in (2, 3, 4):
        frozen.requires_grad_(step > 2).data += step > 2
        tracker.push()
        oracle.update(step)
    oracle.check(tracker.snapshot())


@pytest.mark.parametrize("additive", [False, True])
def test_a_new_daemon_gets_the_whole_weights_by_itself(track, new_daemon, name, additive):
    daemon, weights = new_daemon(address="127.0.0.1:0").start(), {"w": torch.randn(1000, 10)}
    tracker, oracle = track(weights, address=daemon.address, transport="delta"), Oracle(weights)
    sizes = []
    for step in range(6):
        if step == 3:
            daemon.client.checkpoint()
            daemon.kill()
            daemon.start()
        weights["w"][step] += 1
        rows = {"w": (torch.tensor([step]), torch.ones(1, 10))}
        tracker.push_delta(rows) if additive else tracker.push()
        oracle.update()
        oracle.check(tracker.snapshot())
        sizes.append(daemon.client.stats(name).last_push_bytes)
    assert [size > 100 for size in sizes] == [False, False, False, True, False, False]


@pytest.mark.parametrize("transport", ["shm", "stream", "delta", "tcp"])
@pytest.mark.parametrize("kept", ["after", "through data", "before", "never"])
def test_deltas_add_up_whether_or_not_the_model_is_kept_up(
    track, tcp_daemon, transport, kept, caplog
):
    options = {"address": tcp_daemon.address} if transport == "tcp" else {"transport": transport}
    weights, truth = assorted(), assorted()
    tracker, oracle = track(weights, **options), Oracle(truth)
    for step in range(12):
        rows = torch.randint(300, (4,))
        deltas = {
            "narrow": torch.sparse_coo_tensor(
                rows.unique()[None],
                torch.randn(len(rows.unique()), 301).bfloat16(),
                (300, 301),
                check_invariants=True,
            ),
            "turned": (torch.tensor([3, 3, 69]), torch.randn(3, 90)),
            "half": torch.randn(11),
            "complex": torch.randn(5, dtype=torch.complex64),
            "bytes": torch.full((7,), 100, dtype=torch.uint8),
            "count": torch.tensor(1),
        }
        deltas = {key: delta for key, delta in deltas.items() if step < 9 or key == "count"}

        def add(target, deltas=deltas):
            for key, delta in deltas.items():
                tensor = target[key].data if kept == "through data" else target[key]
                tensor.index_add_(0, *delta) if key == "turned" else tensor.add_(delta)

        add(truth)
        if kept in ("after", "through data"):
            add(weights)
        tracker.push_delta(deltas)
        if kept == "before":
            add(weights)
        oracle.update()
    oracle.check(tracker.snapshot())
    assert "more has changed" not in caplog.text


@pytest.mark.parametrize("kept", [True, False])
def test_a_delta_builds_on_a_full_push(track, kept):
    weights = {"w": torch.zeros(3)}
    tracker = track(weights)
    weights["w"] += 1
    tracker.push()
    weights["w"] += 2 * kept
    tracker.push_delta({"w": torch.full((3,), 2.0)})
    assert tracker.snapshot().state_dict()["w"][0].item() == pytest.approx(0.09 + 0.3)


def test_the_model_counts_where_more_has_changed_than_the_deltas_say(track, caplog):
    weights = {"w": torch.ones(4, 2), "unnamed": torch.zeros(2)}
    tracker, oracle = track(weights), Oracle(weights)
    with caplog.at_level(logging.WARNING):
        for _ in range(4):
            weights["w"].mul_(0.9)[1] += 1
            weights["unnamed"] += 1
            tracker.push_delta({"w": (torch.tensor([1]), torch.ones(1, 2))})
            oracle.update()
    oracle.check(tracker.snapshot())
    assert caplog.text.count('copying tensor "w" from the model') == 1


def test_a_delta_with_a_nan_is_a_gap_and_is_not_added(track, client, name):
    tracker = track({"a": torch.zeros(1), "b": torch.zeros(1)})
    one = torch.ones(1)
    tracker.push_delta({"a": one})
    with pytest.warns(es.AverageWarning, match='step 2 .*"b" holds NaN'):
        tracker.push_delta({"a": one, "b": one * torch.nan}) or tracker.wait()
    tracker.push_delta({})
    assert tracker.snapshot().state_dict()["a"].item() == pytest.approx(0.271)
    assert client.stats(name).rejected == 1


@pytest.mark.parametrize(
    ("delta", "kind", "words"),
    [
        ({"w": (torch.tensor([0, 4]), torch.ones(2, 2))}, es.InvalidArgument, '"w": row 4 is out'),
        ({"w": (torch.tensor([-1]), torch.ones(1, 2))}, es.InvalidArgument, "row -1 is out"),
        ({"w": (torch.tensor([1]), torch.ones(1, 3))}, es.Mismatch, r"of 1 rows has shape \[1,3\]"),
        ({"w": (torch.tensor([1.0]), torch.ones(1, 2))}, es.InvalidArgument, "vector of int"),
        ({"w": torch.ones(8)}, es.Mismatch, r"has shape \[8\]"),
        ({"w": torch.ones(4, 2).long()}, es.Mismatch, "dtype int64 cannot be added"),
        ({"w": torch.ones(4, 2), "tied": torch.ones(4, 2)}, es.InvalidArgument, "two deltas"),
        ({"frozen": torch.ones(1)}, es.InvalidArgument, "rule once"),
        ({"other": torch.ones(1)}, es.Mismatch, '"other" was not registered'),
        ({"w": 1.0}, TypeError, "must be a tensor"),
    ],
)
def test_a_delta_that_is_refused_changes_nothing(track, delta, kind, words):
    w, frozen = torch.zeros(4, 2), torch.nn.Parameter(torch.ones(1), requires_grad=False)
    tracker = track({"a": torch.zeros(1), "w": w, "tied": w, "frozen": frozen})
    tracker.push_delta({"a": torch.ones(1)})
    with pytest.raises(kind, match=words):
        tracker.push_delta({"a": torch.ones(1), **delta})
    tracker.push_delta({})
    snapshot = tracker.snapshot()
    assert (snapshot.step, snapshot.state_dict()["w"].any()) == (2, False)
    assert snapshot.state_dict()["a"].item() == pytest.approx(0.19)


def test_local_deltas_lose_no_step_to_a_killed_daemon(track, new_daemon):
    daemon, truth = new_daemon("--no-checkpoints").start(), {"w": torch.zeros(5)}
    tracker, oracle = track({"w": torch.zeros(5)}, address=daemon.address), Oracle(truth)
    for step in range(9):
        truth["w"] += step
        tracker.push_delta({"w": torch.full((5,), float(step))})
        oracle.update()
        if step % 3 == 1:
            daemon.kill()
            daemon.start()
    oracle.check(tracker.snapshot())
