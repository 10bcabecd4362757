"""A rank that dies, raises or stays away, and one that is only slow."""

import contextlib
import time
import warnings
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from scenarios.export import on_machines_of_their_own, sharded

import ema_sidecar as es
from ema_sidecar.integrations.accelerate import AcceleratedTracker
from ema_sidecar.integrations.export import save_pretrained
from forked_ranks import die
from sharded_runs import SCHEDULE, language_model, trainable

TIMEOUT = 1.5


def tracked(here, **options):
    model = sharded(language_model(), "fsdp2")
    accelerator, optimizer = accelerate.Accelerator(cpu=True), torch.optim.SGD(trainable(model))
    options |= {"name": here.name, "schedule": SCHEDULE, "optimizer": optimizer, "timeout": TIMEOUT}
    with on_machines_of_their_own():
        ema = AcceleratedTracker(accelerator, model, **options)
    accelerator.register_for_checkpointing(ema)
    return accelerator, model, ema


def calls(here, accelerator, model, ema):
    return {
        "swap": lambda: ema.use_average().__enter__(),
        "save": lambda: accelerator.save_state(here.folder, safe_serialization=False),
        "export": lambda: save_pretrained(ema, model, here.folder / "export"),
        "file": lambda: ema.tracker.snapshot().save(here.folder / "file"),
    }


def dies(here, call, victim):
    """The scenario's own limit ends one that waits for good."""
    call = calls(here, *tracked(here))[call]
    dist.barrier()
    if here.rank == int(victim):
        die()
    with pytest.raises(es.Unavailable, match=f"rank {victim} did not join"):
        call()
    die()


def dies_in_a_load(here):
    _, _, ema = tracked(here)
    state = ema.state_dict()
    if here.rank == 1:
        mock.patch.object(es._tracking._state, "load", side_effect=lambda *_: die()).start()
    with pytest.raises(es.Unavailable, match="rank 1 did not join"):
        ema.load_state_dict(state)
    die()


def raises(here):
    """All get the error at once, and the next call works."""
    accelerator, model, ema = tracked(here)
    for call, failing, place in [
        ("swap", 1, "ema_sidecar.Tracker.snapshot"),
        ("swap", 0, "ema_sidecar._torch._swap.KeptWeights.keep"),
        ("save", 1, "ema_sidecar._tracking._state_parts.save_whole"),
        ("save", 1, "ema_sidecar.Tracker.state_dict"),
        ("export", 0, "transformers.PreTrainedModel.save_pretrained"),
        ("export", 1, "ema_sidecar._tracking._tracker_core.TrackerCore.snapshot"),
    ]:
        fault = mock.patch(place, side_effect=OSError("no room"))
        with (
            fault if here.rank == failing else contextlib.nullcontext(),
            pytest.raises((OSError, es.Error), match="no room"),
        ):
            calls(here, accelerator, model, ema)[call]()
    assert not (here.folder / "export").exists()
    for call in calls(here, accelerator, model, ema).values():
        call()


def stays_away_and_is_slow(here):
    _, _, ema = tracked(here)
    if here.rank == 1:
        with pytest.raises(es.Unavailable, match="did not join"):
            ema.use_average().__enter__()
    dist.barrier()
    # A rank that is at work is waited for, however long that takes.
    end = time.monotonic() + (2 * TIMEOUT if here.rank == 0 else 0)
    while time.monotonic() < end:
        pass
    with ema.use_average():
        pass


def fails_to_create(here):
    model = sharded(language_model(), "fsdp2")
    transport = "pigeon" if here.rank == 1 else "auto"
    # With no sign of rank 1, the others would wait for ten of these.
    mock.patch("ema_sidecar._distributed._pulse._TIMEOUTS_FOR_A_FIRST_PULSE", 1000).start()
    with pytest.raises(es.Error, match=r"pigeon|rank 1 has not"):
        es.Tracker(model, name=here.name, schedule=SCHEDULE, transport=transport, timeout=TIMEOUT)


def parts_ways(here):
    """No export mixes steps or runs, and none is silent about a shard that has left a step out."""
    model = sharded(language_model(), "fsdp2")
    with on_machines_of_their_own():
        tracker = es.Tracker(model, name=here.name, schedule=SCHEDULE, timeout=TIMEOUT)
    exports = [
        lambda: tracker.snapshot().save(here.folder / "file"),
        lambda: save_pretrained(tracker, model, here.folder / "export"),
        lambda: save_pretrained(tracker.state_dict(), model, here.folder / "export"),
    ]
    tracker.push(2 + here.rank)
    for export in exports:
        with pytest.raises(es.StepError, match="rank 0 is at step 2 and rank 1 at step 3"):
            export()
    assert not list(here.folder.iterdir())

    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", es.AverageWarning)
        model.lm_head.weight.to_local().fill_(torch.nan if here.rank else 0)
        tracker.push(4)
        tracker.wait()
    behind = pytest.warns(es.AverageWarning, match="step 4 has rank 1 at step 3")
    with contextlib.nullcontext() if here.rank else behind:
        exports[0]()
    with safe_open(here.folder / "file", "pt") as file:
        assert file.metadata()["ema.model"] == here.name

    if here.rank == 0:
        with pytest.warns(es.AverageWarning, match="rank 1 has not begun"):
            tracker.load_state_dict(tracker.state_dict())
    dist.barrier()
    with pytest.raises(es.StepError, match="have not loaded the same states"):
        exports[1]()
