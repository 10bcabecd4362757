import random

import pytest
import torch

import ema_sidecar as es
from oracle import Oracle
from training import value_of

# The average after steps 1, 2, 3, 10 and 1000, from 0, when step n pushes n.
RAMP_VALUES = {
    es.InversePower(0.9999): (1, 1.629961, 2.288607, 7.295288, 907.378901),
    es.Ramp(0.9999): (0.818182, 1.704545, 2.601399, 8.900006, 899.900000),
    es.Constant(0.9999): (0.000100, 0.000300, 0.000600, 0.005498, 48.424103),
    es.ExponentialWarmup(0.9999, 2000): (0.999500, 1.999000, 2.998500, 9.994990, 999.351920),
    es.Cosine(0.996, 1000): (0.004000, 0.011984, 0.023936, 0.217359, 357.080638),
    es.Uniform(): (1, 1.5, 2, 5.5, 500.5),
    es.PowerFunction(0.10): (1, 1.995920, 2.959812, 9.315390, 888.607520),
}


@pytest.mark.parametrize(("dtype", "relative"), [(torch.float64, 0), (torch.float32, 1e-5)])
def test_each_schedule_gives_its_known_values(track, dtype, relative):
    weights = {"w": torch.zeros(3)}
    tracks = {repr(schedule): schedule for schedule in RAMP_VALUES}
    tracker = track(weights, {**tracks, "wide": es.PowerFunction(0.15)}, shadow_dtype=dtype)
    for column, step in enumerate((1, 2, 3, 10, 1000)):
        while tracker.step < step:
            weights["w"].fill_(tracker.step + 1)
            tracker.push()
        for schedule, values in RAMP_VALUES.items():
            expected = pytest.approx(values[column], rel=relative, abs=6e-7)
            assert value_of(tracker.snapshot(repr(schedule))) == expected, schedule
    assert value_of(tracker.snapshot("wide")) == pytest.approx(820.5745, rel=relative, abs=6e-5)


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules_with_gaps_starts_and_intervals_follow_the_oracle(track, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def shared():
        return {"start": draw.choice([0, 0, 3, 17]), "every": draw.choice([1, 1, 2, 5])}

    decay = draw.uniform(0.8, 0.999)
    schedules = [
        es.Constant(decay, **shared()),
        es.Constant(decay, debias=True, **shared()),
        es.Ramp(decay, **shared()),
        es.InversePower(decay, draw.uniform(0.5, 3), draw.uniform(0.4, 1), 0.5, **shared()),
        es.HalfLife(steps=draw.uniform(2, 30), **shared()),
        es.HalfLife(steps=20, rampup=0.3, **shared()),
        es.HalfLife(samples=draw.uniform(50, 500), rampup=draw.choice([None, 0.5]), **shared()),
        es.ExponentialWarmup(decay, draw.uniform(1, 40), **shared()),
        es.Cosine(decay, 60, **shared()),
        es.Uniform(**shared()),
        es.PowerFunction(draw.uniform(0.03, 0.3), **shared()),
    ]
    weights = {"w": torch.randn(50, dtype=torch.float64)}
    oracles = {str(i): Oracle(weights, schedule, batch=16) for i, schedule in enumerate(schedules)}
    tracker = track(
        weights, {k: o.schedule for k, o in oracles.items()}, shadow_dtype=torch.float64
    )
    for _ in range(30):
        gap = draw.choice([1, 1, 1, 2, 9])
        weights["w"] += torch.randn(50)
        tracker.push(tracker.step + gap, samples=16 * gap)
        for key, oracle in oracles.items():
            if tracker.step // oracle.schedule.every > oracle.step // oracle.schedule.every:
                oracle.update(tracker.step)
            oracle.check(tracker.snapshot(key), tolerance=1e-11)


def test_schedules_in_samples_weigh_each_push_by_its_batch(track):
    weights = {"w": torch.zeros(1)}
    tracker = track(weights, {"half": es.HalfLife(samples=100), "power": es.PowerFunction(0.1)})
    tracker.push(samples=100)
    weights["w"].fill_(1)
    tracker.push(samples=25)
    assert value_of(tracker.snapshot("half")) == pytest.approx(1 - 0.5**0.25)
    assert value_of(tracker.snapshot("power")) == pytest.approx(1 - 0.8**7.9372, rel=1e-4)
    with pytest.raises(es.InvalidArgument, match=r'"half".*every push needs samples'):
        tracker.push()
    with pytest.raises(es.InvalidArgument, match=r'"power".*every push or with none'):
        tracker.push(decay={"half": 0.5})


def test_every_sends_only_those_steps_and_keeps_the_horizon(track, client):
    weights = {"w": torch.zeros(1)}
    tracker = track(weights, es.Constant(0.99, every=10))
    weights["w"].fill_(1)
    for _ in range(105):
        tracker.push()
    snapshot = tracker.snapshot()
    assert (snapshot.step, value_of(snapshot)) == (100, pytest.approx(0.633968, abs=1e-6))
    stats = client.stats(tracker.name)
    assert (stats.applied, stats.skipped) == (10, 0)


def test_a_subclass_is_its_curve_and_a_curve_of_ones_own_is_refused(track, client):
    class Mine(es.Ramp):
        pass

    class Own(es.Schedule):
        pass

    tracker = track({"w": torch.zeros(1)}, Mine(0.5, every=2))
    assert client.stats(tracker.name).tracks["default"].schedule == "Ramp(decay=0.5, every=2)"
    for kind in es.Schedule, Own:
        with pytest.raises(TypeError, match="is no schedule that the daemon knows"):
            kind()


def test_the_initial_weights_get_no_share_with_debias(track):
    weights = {"w": torch.zeros(1)}
    with pytest.warns(es.AverageWarning, match="float64"):
        tracker = track(weights, es.Constant(0.99999, debias=True))
    weights["w"].fill_(5)
    for _ in range(3):
        tracker.push()
        assert value_of(tracker.snapshot()) == 5


def test_the_average_follows_the_weights_before_its_start(track):
    weights = {"w": torch.zeros(1)}
    tracker = track(weights, es.Constant(0.9, start=1000))
    weights["w"].fill_(7)
    tracker.push(100)
    assert value_of(tracker.snapshot()) == 7


def test_a_decay_overrides_the_schedule_for_each_step_covered(track):
    weights = {"w": torch.zeros(1)}
    tracker = track(weights, {"a": es.Constant(0.9), "b": es.Constant(0.9)})
    weights["w"].fill_(1)
    with pytest.raises(es.InvalidArgument, match='the tracks are "a", "b"'):
        tracker.push(decay=0.5)
    with pytest.raises(es.NotFound, match='track "c"'):
        tracker.push(decay={"c": 0.5})
    with pytest.raises(es.InvalidArgument, match=r"between 0 and 1, not 1\.5"):
        tracker.push(decay={"a": 1.5})
    tracker.push(3, decay={"a": 0.5})
    assert value_of(tracker.snapshot("a")) == 0.875
    assert value_of(tracker.snapshot("b")) == pytest.approx(0.271)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: es.Constant(1.01), "decay must be between 0 and 1, not 1.01"),
        (lambda: es.Ramp(float("nan")), "not nan"),
        (lambda: es.Constant(0.9, every=0), "every must be 1 or more"),
        (lambda: es.Uniform(start=-1), "start must be 0 or more"),
        (lambda: es.InversePower(0.5, min_decay=0.6), "min_decay 0.6 is above decay 0.5"),
        (lambda: es.InversePower(0.5, inv_gamma=0), "inv_gamma must be"),
        (lambda: es.HalfLife(), "exactly one of steps and samples"),
        (lambda: es.HalfLife(steps=1, samples=1), "exactly one of steps and samples"),
        (lambda: es.ExponentialWarmup(0.9, 0), "tau must be"),
        (lambda: es.Cosine(0.9, 0), "total_steps must be"),
        (lambda: es.PowerFunction(0.31), "sigma_rel must be between"),
    ],
)
def test_a_bad_schedule_is_refused_when_it_is_made(make, words):
    with pytest.raises(ValueError, match=words):
        make()
