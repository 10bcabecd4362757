"""What was saved whole with an earlier package opens, has its values, and goes on."""

import gzip
from pathlib import Path

import pytest
import torch

import ema_sidecar as es
import pickles


@pytest.fixture(params=sorted(Path(__file__).with_name("pickles").iterdir()), ids=lambda p: p.name)
def saved(request):
    return pickles.loads(gzip.decompress(request.param.read_bytes()))


def test_a_drop_in_has_its_average_and_goes_on(saved):
    for kind, (data, before, after) in saved["drop-ins"].items():
        model, ema = pickles.loads(data)
        torch.testing.assert_close(pickles.DROP_INS[kind][2](ema), before, rtol=0, atol=0, msg=kind)
        model, ema = pickles.loads(data)
        torch.testing.assert_close(pickles.go_on(kind, model, ema), after, msg=kind)


def test_a_drop_in_swaps_its_average_in(saved):
    data, before, _ = saved["drop-ins"]["fme"]
    model, ema = pickles.loads(data)
    with ema.applied_params(model):
        assert torch.equal(model[0].weight, before["0weight"])


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_an_integration_has_its_average(saved, framework):
    model, ema = pickles.loads(saved["integrations"][framework])
    assert ema.state_dict()["tracks"]["default"]["tensors"]["weight"].tolist() == [-1.25] * 2
    if model is not None:
        with ema.use_average():
            assert model.weight.tolist() == [-1.25] * 2
        assert model.weight.tolist() == [-2] * 2


def test_a_callback_goes_on(saved):
    model, callback = pickles.loads(saved["integrations"]["lightning"])
    pickles.fit(model, callback)
    es.Client().delete("pickled")
    with callback.use_average():
        assert model.weight.tolist() == [-3.0625] * 2


def test_schedules_stats_and_errors_open(saved):
    assert pickles.loads(saved["values"]) == pickles.plain_values()
    stats = pickles.loads(saved["stats"])
    assert (stats.step, stats.tracks["default"].decay) == (2, 0.5)
    assert "trainer_stall_seconds" in repr(stats)
    wrong, absent = pickles.loads(saved["errors"])
    assert isinstance(wrong, es.Mismatch)
    assert isinstance(wrong, ValueError)
    assert isinstance(absent, es.NotFound)
