"""A tracker adopts a model whose tensors have come, gone or changed their shape."""

import pytest
import torch
from torch import nn

import ema_sidecar as es
from oracle import Oracle, blends, widen
from training import Training, assert_same_bits, is_lent


def adopt(oracle):
    """What the design says of a refresh."""
    oracle.values = {
        name: old
        if (old := oracle.values.get(name)) is not None and old.shape == now.shape
        else (widen(now) if blends(now) else now.clone())
        for name, now in oracle.weights().items()
    }


def grow(model):
    model.register_buffer("scale", torch.full((3,), 2.0))
    model.register_buffer("count", torch.tensor(7))
    model.extra = nn.Identity()
    model.extra.weight = nn.Parameter(torch.randn(6, 5).t().bfloat16())
    model.extra.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64))
    model.extra.nothing = nn.Parameter(torch.empty(0, 3))


def shrink(model):
    model[1] = nn.Identity()


def reshape(model):
    model[3] = nn.Linear(128, 32)


@pytest.mark.parametrize("transport", ["shm", "stream", "delta"])
@pytest.mark.parametrize("change", [grow, shrink, reshape])
def test_the_other_tensors_keep_their_averages_and_the_step_goes_on(change, transport, track):
    training = Training()
    schedules = {"fast": es.Constant(0.5), "slow": es.Ramp(0.9)}
    oracles = {name: Oracle(training.model, one) for name, one in schedules.items()}
    tracker = track(training.model, schedules, optimizer=training.optimizer, transport=transport)

    def run(steps):
        for _ in range(steps):
            training.run(1, tracker)
            for oracle in oracles.values():
                oracle.update()
        for name, oracle in oracles.items():
            oracle.check(tracker.snapshot(name))

    run(6)
    change(training.model)
    with pytest.raises(es.Mismatch, match=r"refresh\(\)"):
        tracker.push()
    tracker.refresh()
    for oracle in oracles.values():
        adopt(oracle)
    run(0)
    run(6)
    assert tracker.step == 12
    assert is_lent(training.model[0].weight) == (transport != "stream")


def test_a_language_model_gets_more_tokens(track):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    tracker = track(model, es.Constant(0.8))
    nn.init.ones_(model.transformer.wpe.weight)
    tracker.push()
    before = tracker.snapshot().state_dict()
    model.resize_token_embeddings(70, mean_resizing=False)
    tracker.refresh()
    embeddings = dict.fromkeys(["transformer.wte.weight", "lm_head.weight"], model.lm_head.weight)
    assert_same_bits(tracker.snapshot().state_dict(), before | embeddings)


def test_a_model_that_is_as_it_was_goes_on_with_its_run(track):
    tracker = track({"w": torch.ones(2)})
    run_id = tracker.snapshot().run_id
    tracker.refresh()
    assert tracker.snapshot().run_id == run_id


def test_a_new_tensor_among_thousands_of_modules_is_found_at_once(track):
    model = nn.Sequential(nn.Linear(1, 1), *(nn.Identity() for _ in range(3000)))
    tracker = track(model)
    model[-1].register_buffer("late", torch.ones(1))
    tracker.refresh()
    assert "3000.late" in tracker.snapshot().state_dict()


def test_another_float_dtype_and_a_cut_tie_keep_the_average(track):
    weights = dict.fromkeys("ab", torch.zeros(2))
    tracker = track(weights, es.Constant(0.75))
    weights["a"] += 4
    tracker.push()
    weights["b"] = weights["a"].bfloat16()
    tracker.refresh()
    assert_same_bits(tracker.snapshot().state_dict(), dict.fromkeys("ab", torch.ones(2)))


def test_new_tensors_get_their_rules_and_one_that_was_frozen_since_keeps_its_average(track):
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    tracker = track(model, es.Constant(0.75), frozen="ignore")
    nn.init.constant_(model.bias, 4)
    tracker.push()
    model.bias.requires_grad_(False)
    model.base = nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    tracker.refresh()
    state = tracker.state_dict()
    assert state["rules"] == {"weight": "average", "bias": "average", "mask": "mask"}
    assert state["tracks"]["default"]["tensors"]["bias"] == 1


def test_a_refresh_that_fails_loses_nothing(track):
    weights = {"w": torch.zeros(2)}
    tracker = track(weights, es.Constant(0.5))
    weights["w"] += 2
    tracker.push()
    weights["sparse"] = torch.ones(2).to_sparse()
    with pytest.raises(es.InvalidArgument, match='"sparse" cannot be tracked'):
        tracker.refresh()
    del weights["sparse"]
    tracker.push()
    assert_same_bits(tracker.snapshot().state_dict(), {"w": torch.full((2,), 1.5)})


def test_the_archive_goes_on_for_the_tensors_that_stay(archiving, track, name):
    changing, steady = {"w": torch.zeros(2), "turned": torch.zeros(2, 3)}, {"w": torch.zeros(2)}
    schedule = es.PostHoc(archive_every=4, archive_dtype=torch.float32)
    trackers = track(changing, schedule), track(steady, schedule, name=f"{name}-steady")
    for step in range(1, 41):
        if step == 37:
            changing["turned"] = torch.ones(3, 2)
            trackers[0].refresh()
        for weights, tracker in zip((changing, steady), trackers, strict=True):
            weights["w"].fill_(step)
            tracker.push()
            tracker.wait()
    found, expected = (archiving.client.snapshot(t.name, sigma_rel=0.08) for t in trackers)
    torch.testing.assert_close(
        found.state_dict(), expected.state_dict() | {"turned": torch.ones(3, 2)}
    )


def test_a_killed_daemon_gets_the_refreshed_run_back(track, new_daemon):
    daemon, training = new_daemon().start(), Training()
    oracle = Oracle(training.model)
    tracker = track(training.model, optimizer=training.optimizer, address=daemon.address)
    training.run(5, tracker, oracle)
    tracker.fence()
    reshape(training.model)
    tracker.refresh()
    adopt(oracle)
    daemon.kill()
    daemon.start()
    training.run(3, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_a_swap_into_a_changed_model_names_the_cure(track):
    training = Training()
    tracker = track(training.model)
    reshape(training.model)
    with pytest.raises(es.Mismatch, match=r"3\.weight.*refresh\(\)"), tracker.use_average():
        pass
