"""Averages made from an archive, against float64 and against the same ones tracked directly."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import torch

import ema_sidecar as es
import post_hoc
from ema_sidecar import _native
from harness import Script
from post_hoc import Walk
from shards import start_shards, weights_at
from training import Training, assert_same_bits

pytestmark = pytest.mark.usefixtures("archiving")


def exact(every=10, **options):
    return es.PostHoc(archive_every=every, archive_dtype=torch.float32, **options)


def test_the_published_gammas():
    assert _native.power_function_gamma(0.05) == pytest.approx(16.97, abs=0.005)
    assert _native.power_function_gamma(0.10) == pytest.approx(6.94, abs=0.005)


def test_a_ramp_gives_the_reference_values(track, name):
    weights = {"w": torch.zeros(1, dtype=torch.float64)}
    archived = es.PostHoc(archive_every=50, archive_dtype=torch.float64)
    schedule = {"direct": es.PowerFunction(0.15), **archived}
    tracker = track(weights, schedule, shadow_dtype=torch.float64)
    for step in range(1, 1001):
        weights["w"].fill_(step)
        tracker.push()
    assert tracker.snapshot("direct").state_dict()["w"] == pytest.approx(820.5745, abs=1e-4)
    synthesised = es.Client().snapshot(name, sigma_rel=0.15)
    assert synthesised.state_dict()["w"] == pytest.approx(820.6625, abs=1e-4)


@pytest.mark.parametrize("address", [None, "127.0.0.1:0"])
def test_any_width_at_any_archived_step_or_the_present(address, track, name, new_daemon):
    daemon = new_daemon(address=address).start()
    walk = Walk(size=300_001)  # Several pieces, and an odd tail.
    walk.run(track(walk.tensors, exact(4), address=daemon.address), 43)
    widths = [0.01, 0.07, 0.15]
    for step, steps in (None, [*range(4, 41, 4), 43]), (32, range(4, 33, 4)):
        with pytest.warns(es.AverageWarning, match="too sparse for sigma_rel 0.01"):
            snapshots = daemon.client.synthesize(name, widths, step=step)
        for width, snapshot in zip(widths, snapshots, strict=True):
            assert (snapshot.sigma_rel, snapshot.track) == (width, str(width))
            _, error = post_hoc.mix(list(steps), (0.05, 0.1), width)
            assert snapshot.profile_error == pytest.approx(error, abs=1e-5)
        walk.check(snapshots[-1], steps)
        alone = daemon.client.snapshot(name, sigma_rel=0.07, step=step)
        assert_same_bits(alone.state_dict(), snapshots[1].state_dict())


def test_a_tracked_width_is_that_track(track, name):
    walk, client = Walk(), es.Client()
    tracker = track(walk.tensors, exact())
    walk.run(tracker, 20)
    then = tracker.snapshot("0.1").state_dict()
    walk.run(tracker, 5)
    assert_same_bits(client.snapshot(name, sigma_rel=0.1, step=20).state_dict(), then)
    now = client.snapshot(name, sigma_rel=0.1)
    assert_same_bits(now.state_dict(), tracker.snapshot("0.1").state_dict())
    assert now.profile_error == 0


@pytest.mark.filterwarnings("ignore:.*too sparse")
def test_on_real_training_the_error_falls_as_the_archive_grows(track, name):
    training, steps, widths = Training(), 640, (0.07, 0.15)
    direct = {f"direct {width}": es.PowerFunction(width) for width in widths}
    trackers = {
        entries: track(
            training.model, direct | dict(exact(steps // entries)), name=f"{name}{entries}"
        )
        for entries in (2, 8, 32)
    }
    for _ in range(steps):
        training.step()
        for tracker in trackers.values():
            tracker.push()

    def flat(state):
        return torch.cat([state[key].flatten() for key, _ in training.model.named_parameters()])

    for width in widths:
        errors = []
        for entries, tracker in trackers.items():
            true = flat(tracker.snapshot(f"direct {width}").state_dict())
            made = flat(es.Client().snapshot(f"{name}{entries}", sigma_rel=width).state_dict())
            errors.append((made - true).norm() / (true - flat(training.model.state_dict())).norm())
        assert errors[0] > errors[1] > errors[2]
        assert errors[2] < 0.01


def test_each_kind_of_tensor_in_an_fp16_archive(track, name):
    model = torch.nn.Module()
    for key, value in {"plain": 1.0, "huge": 1e6, "tiny": 1e-7, "complex": 1 + 2j}.items():
        model.register_parameter(key, torch.nn.Parameter(torch.full((5,), value)))
    model.frozen = torch.nn.Parameter(torch.full((3,), 1 / 3), requires_grad=False)
    model.empty = torch.nn.Parameter(torch.zeros(0))
    model.tied = model.plain
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("count", torch.tensor(0))
    first = {key: value.clone() for key, value in model.state_dict().items()}
    tracker = track(model, es.PostHoc(archive_every=4))
    moving = "plain", "huge", "tiny", "complex"
    for step in range(1, 43):
        for key in moving:
            getattr(model, key).data.copy_(first[key] * step)
        model.count.fill_(step)
        tracker.push()
    tracker.wait()
    ramp = list(torch.arange(1.0, 43))
    for step, steps in (None, [*range(4, 41, 4), 42]), (40, list(range(4, 41, 4))):
        state = es.Client().snapshot(name, sigma_rel=0.15, step=step).state_dict()
        factor = post_hoc.synthesis(ramp, steps, (0.05, 0.1), 0.15).item()
        for key in moving:
            tolerance = 2e-3 if key == "plain" else 1e-5
            torch.testing.assert_close(state[key], first[key] * factor, rtol=tolerance, atol=0)
        assert state["count"] == steps[-1]
        assert torch.equal(state["tied"], state["plain"])
        for key in "frozen", "mask", "empty":
            assert torch.equal(state[key], first[key])


def test_a_tensor_that_thaws_counts_with_its_frozen_past(track, name):
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.fill_(1)
    tracker, history = track(model, exact(4)), []
    for step in range(1, 41):
        if step > 30:
            model.requires_grad_().weight.data.fill_(step)
        history.append(model.weight.detach().clone())
        tracker.push()
    tracker.wait()
    made = es.Client().snapshot(name, sigma_rel=0.15).state_dict()["weight"]
    expected = post_hoc.synthesis(history, list(range(4, 41, 4)), (0.05, 0.1), 0.15)
    torch.testing.assert_close(made.double(), expected, rtol=1e-5, atol=0)


def test_time_is_in_samples_since_the_start(track, name):
    weights = {"w": torch.zeros(1)}
    tracker = track(weights, {"direct": es.PowerFunction(0.15, start=20), **exact(4, start=20)})
    for step in range(1, 201):
        weights["w"].fill_(step)
        tracker.push(samples=step)  # A batch that grows.
        if step == 10:
            tracker.wait()
            assert es.Client().snapshot(name, sigma_rel=0.2).state_dict()["w"] == 10
    direct = tracker.snapshot("direct").state_dict()["w"]
    made = es.Client().snapshot(name, sigma_rel=0.15).state_dict()["w"]
    assert made == pytest.approx(direct, abs=0.02)
    assert es.Client().stats(name).archived_steps[0] == 24


def test_names_a_dtype_and_the_saved_file(track, name, tmp_path):
    walk, client = Walk(), es.Client()
    walk.run(track(walk.tensors, exact(2)), 41)
    for step in None, 40:
        whole = client.snapshot(name, sigma_rel=0.12, step=step)
        some = client.snapshot(name, sigma_rel=0.12, step=step, names="w", dtype=torch.bfloat16)
        assert_same_bits(some.state_dict(), {"w": whole.state_dict()["w"].bfloat16()})
        with pytest.raises(es.NotFound, match="nothing"):
            client.snapshot(name, sigma_rel=0.12, step=step, names="nothing")
    whole.save(tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        metadata = file.metadata()
    assert (metadata["ema.sigma_rel"], metadata["ema.step"]) == ("0.12", "40")
    assert float(metadata["ema.profile_error"]) == pytest.approx(whole.profile_error, rel=1e-4)


def test_errors_name_what_is_available(track, name, daemon):
    walk, client = Walk(), es.Client()
    tracker = track(walk.tensors, exact())
    walk.run(tracker, 55)
    for step in 15, 60, -1:
        with pytest.raises(es.StepError, match=r"present step is 55.*: 10 to 50 every 10$"):
            client.snapshot(name, sigma_rel=0.1, step=step)
    for width in 0, -0.1, 0.31, float("nan"):
        with pytest.raises(es.InvalidArgument, match=r"between 1e-09 and 0\.30"):
            client.snapshot(name, sigma_rel=width)
    with pytest.raises(es.InvalidArgument, match="1 to 64 widths, not 65"):
        client.synthesize(name, [0.1] * 65)
    with pytest.raises(es.InvalidArgument, match="a track or a sigma_rel"):
        client.snapshot(name, "0.05", sigma_rel=0.1)
    with pytest.raises(es.InvalidArgument, match="is archived"):
        tracker.push(decay={"0.1": 0.5})
    track(walk.tensors, name=f"{name}-plain").push()
    with pytest.raises(es.InvalidArgument, match=r"no archive.*PostHoc"):
        client.snapshot(f"{name}-plain", sigma_rel=0.1)
    with pytest.raises(es.InvalidArgument, match="without --no-checkpoints"):
        track(walk.tensors, exact(), address=daemon.address)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"sigma_rels": ()}, es.InvalidArgument, "is empty"),
        ({"sigma_rels": 0.1}, TypeError, "a sequence of numbers"),
        ({"sigma_rels": (0.1, 0.1)}, es.InvalidArgument, "twice"),
        ({"sigma_rels": (0.5,)}, es.InvalidArgument, "sigma_rel must be between"),
        ({"archive_every": 0}, es.InvalidArgument, "archive_every must be 1 or more"),
        ({"archive_dtype": torch.int8}, es.InvalidArgument, "archive_dtype"),
        ({"archive_budget": 0}, es.InvalidArgument, "archive_budget"),
        ({"archive_budget": "much"}, es.InvalidArgument, "archive_budget"),
    ],
)
def test_a_bad_schedule_is_refused_at_once(options, error, text):
    with pytest.raises(error, match=text):
        es.PostHoc(**options)


def test_post_hoc_as_one_track_says_how_to_write_it(track):
    with pytest.raises(TypeError, match=r"\*\*PostHoc"):
        track({"w": torch.zeros(1)}, {"both": es.PostHoc()})


@pytest.mark.filterwarnings("ignore:.*too sparse")
def test_during_training_every_result_is_of_one_step(track, name):
    walk, results = Walk(size=2000), []
    tracker = track(walk.tensors, exact(5))
    walk.run(tracker, 5)
    with ThreadPoolExecutor(1) as reader:
        for _ in range(10):
            result = reader.submit(es.Client().snapshot, name, sigma_rel=0.15)
            walk.run(tracker, 7)
            results.append(result.result())
    for snapshot in results:
        walk.check(snapshot, [*range(5, snapshot.step, 5), snapshot.step], tolerance=1e-3)


def test_a_progress_bar_reaches_the_size_of_the_archive(track, name):
    walk = Walk(size=25_000)
    walk.run(track(walk.tensors, exact(2)), 41)
    _, errors = Script(f"es.Client().synthesize({name!r}, [0.12], progress=True)").succeed()
    assert "100%" in errors
    assert "4.00M/4.00M" in errors
    assert Script(f"es.Client().synthesize({name!r}, [0.12])").succeed() == ("", "")


def test_the_shards_of_two_daemons_also_from_their_folders(name, new_daemon, archiving):
    other = new_daemon().start()
    addresses = [archiving.address, other.address, other.address]
    shards = start_shards(name, addresses, schedule=exact(4))
    for shard in shards:
        shard.take(42)
    ramp = list(torch.arange(1.0, 43))

    def check_all(client):
        for step, steps in (None, [*range(4, 41, 4), 42]), (36, list(range(4, 37, 4))):
            state = client.synthesize(name, [0.1, 0.15], step=step)[1].state_dict()
            expected = weights_at(post_hoc.synthesis(ramp, steps, (0.05, 0.1), 0.15).item())
            torch.testing.assert_close(state, expected | {"count": torch.tensor(steps[-1])})
        assert client.stats(name).archived_steps == list(range(4, 41, 4))

    check_all(es.Client(addresses))
    for shard in shards:
        shard.close()
    check_all(es.Client(state_dir=[archiving.state, other.state]))


def test_a_shadow_on_a_gpu_is_archived_too(double, double_daemon, track, name):
    daemon, walk = double_daemon(), Walk()
    walk.run(track(walk.tensors, exact(4), address=daemon.address, shadow_device="cuda:0"), 42)
    assert daemon.client.stats(name).device == "cuda:0"
    walk.check(daemon.client.snapshot(name, sigma_rel=0.15), [*range(4, 41, 4), 42])
    walk.check(daemon.client.snapshot(name, sigma_rel=0.15, step=40), range(4, 41, 4))
