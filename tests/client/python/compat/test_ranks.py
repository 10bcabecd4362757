"""Two ranks of one job, each with its own drop-in."""

import json

from drop_ins import PYTHONPATH
from harness import wait_until

RANK = """
    import datetime, json
    import torch.distributed as dist
    from harness import caught_warnings
    from drop_ins import KINDS, Network, Run, assert_within_rounding, eager
    rank = int(os.environ["RANK"])
    dist.init_process_group(
        "gloo", "file://" + os.environ["MEETING"], datetime.timedelta(seconds=120), 2, rank
    )
    diffusers, client, report = KINDS["diffusers"], es.Client(), {}

    def replicated():
        # Each rank has its own batches, and so its own batch norm statistics.
        return Run(rank, torch.nn.parallel.DistributedDataParallel(Network()))

    def agree(kind, ours, theirs):
        assert_within_rounding(kind.head_bias(ours), kind.head_bias(theirs))

    for label, kind in KINDS.items():
        run = replicated()
        built_from = run.model.module if label in ("dreambooth", "timm") else run.model
        ours = kind.make(built_from, optimizer=run.optimizer, **eager(kind))
        theirs = kind.make(run.model.module, original=True, **eager(kind))
        for step in range(1, 8):
            run.run(1, kind, ours)
            kind.update(theirs, run.model.module, step)
            # One rank reads while the other is already waiting in the next step.
            if (step, rank) in ((2, 0), (5, 1)):
                agree(kind, ours, theirs)
        agree(kind, ours, theirs)
        report[label] = ours.sidecar_name
    if rank == 1:
        ours.module.eval()(torch.zeros(2, 64))

    # Each rank's average has its own statistics, until timm reduces or broadcasts them.
    from timm.utils import distribute_bn
    for label in ("timm", "swa_utils", "ema_pytorch", "dreambooth"):
        kind, run = KINDS[label], Run(rank, Network())
        both = [kind.make(run.model, original=flag, **eager(kind)) for flag in (False, True)]
        for step in range(1, 8):
            run.model.norm.running_mean += 4 * rank + step
            run.model.head.bias.data += 1
            for ema in both:
                kind.update(ema, run.model, step)
                if label == "timm" and step in (1, 4):
                    distribute_bn(ema, 2, step == 1)
            assert_within_rounding(*map(kind.save, both))
            dist.barrier()
        report[label + " with statistics"] = both[0].sidecar_name

    # A function that every rank runs itself, and averages that start apart.
    kind, run = KINDS["swa_utils"], replicated()
    halve = {"avg_fn": lambda average, weights, count: (average + weights) / 2}
    both = [kind.make(run.model.module, original=flag, **halve) for flag in (False, True)]
    with caught_warnings():
        for _ in range(3):
            run.step()
            for ema in both:
                ema.update_parameters(run.model.module)
    assert_within_rounding(*map(kind.save, both))
    kind = KINDS["torch_ema"]
    both = [kind.make(Network(seed=rank), original=flag) for flag in (False, True)]
    run.run(2, kind, *both)
    agree(kind, *both)
    del both, ema

    # A name, a checkpoint that takes it back, and a step that is left out.
    run = replicated()
    ours, theirs = diffusers.make(run.model, name=NAME), diffusers.make(run.model, original=True)
    run.run(3, diffusers, ours, theirs)
    state = ours.state_dict()
    dist.barrier()
    run.run(1, diffusers, ours, theirs)
    for ema in (ours, theirs):
        ema.load_state_dict(state)
    run.run(1, diffusers, ours, theirs)
    agree(diffusers, ours, theirs)
    dist.barrier()
    run.model.module.body.bias.data[0] = torch.nan
    with caught_warnings():
        ours.step(run.model.parameters())
        agree(diffusers, ours, theirs)
    dist.barrier()

    # Weights that differ, and an average that one rank alone has.
    run = Run(rank)
    ours, theirs = (diffusers.make(run.model, original=flag) for flag in (False, True))
    run.run(3, diffusers, ours, theirs)
    agree(diffusers, ours, theirs)
    report["unlike"] = ours.sidecar_name
    if rank == 1:
        alone = diffusers.make(run.model, decay=0.5, timeout=1)
        run.run(1, diffusers, alone)
        assert torch.equal(diffusers.head_bias(alone), run.model.head.bias)

    run = replicated()
    ours, theirs = (diffusers.make(run.model, original=flag) for flag in (False, True))
    run.run(3, diffusers, ours, theirs)
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(report | {"last": ours.sidecar_name}))
    input()
    agree(diffusers, ours, theirs)
"""


def test_replicas_share_one_model_that_any_rank_reads_alone(script, new_daemon, tmp_path, name):
    daemon = new_daemon().start()
    shared = {
        "MEETING": str(tmp_path / "meeting"),
        "EMA_SIDECAR_ADDRESS": daemon.address,
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": PYTHONPATH,
    }
    ranks = [script(RANK, RANK=str(rank), **shared) for rank in (0, 1)]
    first, second = (json.loads(r.stdout.readline() or show_errors(ranks)) for r in ranks)
    assert first.pop("unlike") != second.pop("unlike")
    assert first == second
    assert len(set(first.values())) == len(first)

    # The model outlives the rank that pushed it for as long as another may read it.
    ranks[0].proceed()
    ranks[0].succeed()
    assert first["last"] in daemon.client.models()
    ranks[1].proceed()
    ranks[1].succeed()
    wait_until(lambda: daemon.client.models() == [name])


def show_errors(ranks):
    for rank in ranks:
        rank.kill()
    raise AssertionError("\n".join(rank.stderr.read() for rank in ranks))
