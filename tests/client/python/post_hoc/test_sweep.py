"""The sweep finds the best width, and leaves the model as it was."""

import math

import pytest
import safetensors.torch
import torch

import ema_sidecar as es
import post_hoc

WIDTHS = [0.05, 0.1, 0.15, 0.2]


@pytest.fixture
def tracker(archiving, track):
    model = {"w": torch.zeros(1)}
    tracker = track(model, es.PostHoc(archive_every=2, archive_dtype=torch.float32))
    for step in range(1, 102):
        model["w"].fill_(step)
        tracker.push()
    tracker.wait()
    archiving.client.checkpoint(tracker.name)
    return tracker


def of_ramp(width, step=101):
    return post_hoc.average(list(torch.arange(1.0, 102)), width, step).item()


def test_it_scores_prints_plots_and_saves_the_best(tracker, name, tmp_path, capsys):
    model, files = {"w": torch.tensor([-1.0])}, {"save_best": tmp_path / "best"}
    result = es.sweep(
        model,
        lambda m: (m["w"] - of_ramp(0.15)).abs(),
        name,
        WIDTHS,
        plot=tmp_path / "p.png",
        **files,
    )
    expected = [abs(of_ramp(width) - of_ramp(0.15)) for width in WIDTHS]
    assert [point.score for point in result.points] == pytest.approx(expected, abs=0.05)
    assert (result.step, result.best.sigma_rel, model["w"].item()) == (101, 0.15, -1)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [(float(row.split()[0]), row.endswith("best")) for row in rows] == [
        (width, width == 0.15) for width in WIDTHS
    ]
    saved = safetensors.torch.load_file(tmp_path / "best")["w"]
    assert saved == pytest.approx(of_ramp(0.15), abs=0.05)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_several_passes_are_of_one_step_while_the_job_goes_on(tracker, name):
    def score(model):
        tracker.push()
        tracker.wait()
        return model["w"]

    model = {"w": torch.zeros(1)}
    result = es.sweep(model, score, name, WIDTHS, at_once=3, higher_is_better=True, quiet=True)
    expected = [of_ramp(width, 100) for width in WIDTHS]
    assert [point.score for point in result.points] == pytest.approx(expected, abs=0.05)
    assert result.best.sigma_rel == 0.05


@pytest.mark.usefixtures("tracker")
def test_a_score_that_is_nan_or_raises(name):
    model = {"w": torch.zeros(1)}
    scores = iter([math.nan, 2, -math.inf, 3])
    assert es.sweep(model, lambda _: next(scores), name, WIDTHS).best.sigma_rel == 0.1
    assert es.sweep(model, lambda _: math.nan, name, WIDTHS).best is None
    with pytest.raises(ZeroDivisionError):
        es.sweep(model, lambda _: 1 / 0, name, WIDTHS)
    assert model["w"] == 0


@pytest.mark.usefixtures("tracker")
@pytest.mark.parametrize(
    "bad",
    [{"sigma_rels": [0.1, 0.4]}, {"save_best": "none/best"}, {"plot": "plot.doc"}, {"at_once": 0}],
)
def test_a_bad_argument_fails_before_any_scoring(bad, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(es.InvalidArgument, match=next(iter(bad)).rstrip("s")):
        es.sweep({"w": torch.zeros(1)}, pytest.fail, name, **{"at_once": 1, **bad})


def test_a_live_tracker_takes_no_load_of_its_own_frozen_values_for_a_write(archiving, track, name):
    model = torch.nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    frozen = model.bias.clone()
    tracker = track(model, es.PostHoc(archive_budget=50e9))
    tracker.push()
    tracker.wait()
    version = model.bias._version
    es.sweep(model, lambda _: 0, name, [0.1], quiet=True)
    tracker.snapshot("0.1").load_into(model)
    assert model.bias._version == version
    tracker.close()  # It would warn.

    es.sweep(model, lambda m: m.bias.add_(1).sum(), name, [0.1], quiet=True)
    assert torch.equal(model.bias, frozen)


def test_progress_is_not_a_function(tracker, archiving, name):
    with pytest.raises(TypeError, match="progress is True"):
        archiving.client.synthesize(name, [0.1], progress=print)
