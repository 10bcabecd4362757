"""Trackers with no name, which the ranks agree on."""

import torch.distributed as dist
from scenarios.export import loaded, sharded

import ema_sidecar as es
from ema_sidecar.integrations.export import save_pretrained
from harness import wait_until
from sharded_runs import SCHEDULE, close, language_model


def agree(here, sharding):
    model = language_model() if sharding == "none" else sharded(language_model(), sharding)
    names, client = [None] * dist.get_world_size(), es.Client(here.addresses)
    with es.Tracker(model, schedule=SCHEDULE) as tracker:
        tracker.push()
        tracker.wait()
        dist.all_gather_object(names, tracker.name)
        assert names == [tracker.name] * len(names)
        close(client.snapshot(tracker.name, min_step=1).state_dict(), language_model().state_dict())
        if sharding != "none":
            save_pretrained(tracker, model, here.folder / "export")
        dist.barrier()
        if here.rank == 0:
            tracker.close()
        dist.barrier()
        if here.rank > 0:  # It still reads its own, after the rank that pushes has ended.
            assert tracker.snapshot().step == 1
    wait_until(lambda: tracker.name not in client.models())
    if sharding != "none":
        close(loaded(here.folder / "export"), language_model().state_dict())
