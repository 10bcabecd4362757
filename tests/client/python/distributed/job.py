"""What each rank of a torchrun job runs: job.py NAME FOLDER ADDRESS[,ADDRESS] SCENARIO..."""

import contextlib
import os
import sys
import warnings
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import parallel

import ema_sidecar as es
from gpus import start_double, violations
from oracle import Oracle
from sharding import dtensor, fully_shard
from training import Training

NAME, FOLDER, ADDRESSES = sys.argv[1], Path(sys.argv[2]), sys.argv[3].split(",")
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SCHEDULE = es.Ramp(0.9)
DTensor, Shard, distribute_tensor = dtensor.DTensor, dtensor.Shard, dtensor.distribute_tensor


class Net(nn.Module):
    """Its shards are uneven and empty, and it has ties, a buffer and a frozen parameter."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.down = nn.Linear(64, 192), nn.Linear(192, 64)
        self.odd, self.twin = nn.Linear(64, 5), nn.Linear(64, 5)
        self.twin.weight = self.odd.weight
        self.last = nn.Linear(5, 1)
        self.last.bias.requires_grad_(False)
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.count += self.training
        x = self.down(self.up(x).tanh())
        return self.last(self.odd(x) + self.twin(x))


def gathered(tensors):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in tensors.items()}


def close(found, expected):
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=2e-6, atol=2e-6)


class Run:
    def __init__(self, scenario, model, optimizer=True, **options):
        self.name, self.model, self.training = f"{NAME}-{scenario}", model, Training(model)
        self.whole = self.gather()
        self.oracle = Oracle(self.whole, SCHEDULE)
        self.tracker = es.Tracker(
            model,
            name=self.name,
            schedule=SCHEDULE,
            optimizer=self.training.optimizer if optimizer else None,
            address=ADDRESSES[RANK % len(ADDRESSES)],
            **options,
        )
        self.client = es.Client(ADDRESSES)

    def gather(self):
        return gathered(getattr(self.model, "module", self.model).state_dict())

    def train(self, steps):
        for _ in range(steps):
            self.training.step()
            self.tracker.push(self.oracle.step + 1)
            self.whole.update(self.gather())
            self.oracle.update()
        return self

    def check(self):
        """From every rank: the whole model through a client, and its own part every other way."""
        self.tracker.wait()
        with self.client.snapshot(self.name, min_step=self.oracle.step) as snapshot:
            close(snapshot.state_dict(), self.oracle.values)
        close(gathered(self.tracker.snapshot().state_dict()), self.oracle.values)
        with self.tracker.use_average():
            close(self.gather(), self.oracle.values)
        close(self.gather(), self.whole)
        return self

    def finish(self):
        dist.barrier()
        self.tracker.close()
        dist.barrier()
        return self.client.stats(self.name)


def fully_sharded(model, mesh=None):
    mesh = dist.init_device_mesh("cpu", (WORLD,)) if mesh is None else mesh
    fully_shard(model.up, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def evaluate(run, model):
    """A sharded evaluator computes with the average."""
    run.client.snapshot(run.name).load_into(model.eval())
    plain, inputs = Net().eval(), torch.ones(2, 64)
    plain.load_state_dict(run.oracle.values)
    with torch.no_grad():
        close(model(inputs), plain(inputs))


def ddp():
    run = Run("ddp", nn.parallel.DistributedDataParallel(Net(RANK))).train(6).check()
    state, values = run.tracker.state_dict(), dict(run.oracle.values)
    run.train(2).tracker.load_state_dict(state)
    run.oracle.values, run.oracle.step = values, 6
    run.train(3).check().finish()
    for address in ADDRESSES:
        stats = es.Client(address).stats(run.name)
        assert (stats.state, stats.applied, stats.repeated, stats.shards) == ("finished", 3, 0, [])


def ddp_import():
    run = Run("ddp_import", nn.parallel.DistributedDataParallel(Net()))
    saved = Net(seed=7).state_dict() | {"last.bias": run.whole["last.bias"]}  # That is frozen.
    torch.save(saved, FOLDER / f"ema-{RANK}.pt")
    es.import_checkpoint(FOLDER / f"ema-{RANK}.pt", run.tracker, step=40)
    assert run.tracker.step == 40
    run.oracle.values, run.oracle.step = Oracle(saved, SCHEDULE).values, 40
    run.check().train(2).check().finish()


def fsdp2():
    run = Run("fsdp2", fully_sharded(Net())).train(5).check()
    with torch.no_grad():
        run.model.eval()(torch.ones(2, 64))  # It leaves the root's parameters gathered.
    with run.tracker.use_average(), torch.no_grad():
        run.model(torch.ones(2, 64))
    run.model.train()
    run.train(3).check()
    dcp.save({"model": run.model, "ema": run.tracker}, checkpoint_id=FOLDER / f"saved-{WORLD}")
    torch.save(run.tracker.state_dict(), FOLDER / f"rank-{RANK}")
    torch.save(run.oracle.values, FOLDER / f"oracle-{WORLD}-{RANK}")
    run.tracker.snapshot().save(FOLDER / "whole")
    close(load_file(FOLDER / "whole"), run.oracle.values)
    dist.barrier()
    with pytest.raises(es.Mismatch, match="saved"):
        run.tracker.load_state_dict(torch.load(FOLDER / f"rank-{(RANK + 1) % WORLD}"))
    run.tracker.load_state_dict(torch.load(FOLDER / f"rank-{RANK}"))
    stats = run.train(1).check().finish()
    assert (stats.state, len(stats.shards), stats.late_ranks) == ("finished", WORLD, [])
    evaluate(run, fully_sharded(Net(1)))


def resume_from_two():
    """Under the name that the daemon still has from the job with two ranks."""
    model = fully_sharded(Net(1))
    run = Run("fsdp2", model, transport="delta")
    dcp.load({"model": model, "ema": run.tracker}, checkpoint_id=FOLDER / "saved-2")
    assert run.tracker.step == 8
    run.oracle.values, run.oracle.step = torch.load(FOLDER / "oracle-2-0"), 8
    assert len(run.train(4).check().finish().shards) == WORLD
    dist.barrier()
    if RANK == 0:
        run.client.delete(run.name)
    dist.barrier()


def tp():
    mesh = dist.init_device_mesh("cpu", (WORLD,))
    run = Run("tp", tensor_parallel(Net(), mesh)).train(8).check()
    assert run.finish().capture == "lend"
    evaluate(run, fully_sharded(Net(1)))


def hsdp():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    run = Run("hsdp", fully_sharded(Net(), mesh)).train(4).check()
    dcp.save({"ema": run.tracker}, checkpoint_id=FOLDER / "hsdp")
    stats = run.finish()
    assert (len(stats.shards), stats.applied, stats.repeated) == (2, 4, 0)
    again = Run("hsdp", run.model)
    dcp.load({"ema": again.tracker}, checkpoint_id=FOLDER / "hsdp")
    again.oracle.values, again.oracle.step = run.oracle.values, 4
    again.train(2).check().finish()


def fsdp2_over_tp():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = fully_sharded(tensor_parallel(Net(), mesh["tensor"]), mesh["data"])
    assert len(Run("both", model).train(4).check().finish().shards) == 4


def two_dimensions_on_an_old_torch():
    mesh = dist.init_device_mesh("cpu", (WORLD, 1), mesh_dim_names=("data", "tensor"))
    both = fully_sharded(tensor_parallel(Net(), mesh["tensor"]), mesh["data"])
    for source in fully_sharded(Net(), mesh), both, dict(both.named_parameters()):
        with pytest.raises(es.InvalidArgument, match=r"needs torch 2\.5"):
            es.Tracker(source, name=f"{NAME}-2d", schedule=SCHEDULE, address=ADDRESSES[0])


def refusals():
    mesh = dist.init_device_mesh("cpu", (WORLD,))
    good = distribute_tensor(torch.ones(6), mesh, [Shard(0)])
    fsdp1 = fsdp.FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    for source, kind, words in [
        (
            {"good": good, "w": DTensor.from_local(torch.ones(2), mesh, [dtensor.Partial()])},
            es.InvalidArgument,
            '"w" .*Partial',
        ),
        ({"good": good, "w": torch.ones(RANK + 1)}, es.Mismatch, '"w" is not on rank 1 what'),
        ({"w": good} if RANK else {"other": good}, es.Mismatch, "parts cover . of the 6"),
        (dict(fsdp1.named_parameters()), es.InvalidArgument, "FSDP1 .* pass the module"),
    ]:
        with pytest.raises(kind, match=words):
            es.Tracker(source, name=f"{NAME}-bad", schedule=SCHEDULE, address=ADDRESSES[0])
    with pytest.raises(es.Mismatch, match="rank 1 has the schedules"):
        es.Tracker({"w": good}, name=f"{NAME}-bad", schedule=es.Constant(RANK / 4))


def second_thoughts():
    """A meeting that fails, shards that are left apart, and replicas that disagree."""
    source = {
        "w": distribute_tensor(torch.ones(6), dist.init_device_mesh("cpu", (WORLD,)), [Shard(0)])
    }
    options = {"name": f"{NAME}-again", "schedule": SCHEDULE, "address": ADDRESSES[0]}
    for alone in range(2):
        if alone == RANK:
            with pytest.raises(es.Unavailable, match="every rank must create its tracker"):
                es.Tracker(source, timeout=0.01, **options)
        dist.barrier()
    with es.Tracker(source, **options) as tracker:
        tracker.push(5 + RANK)
    dist.barrier()
    with es.Tracker(source, if_exists="resume", **options) as tracker:
        assert tracker.step == 4 + WORLD
        tracker.push(tracker.step + 1)
    assert es.Client(ADDRESSES).snapshot(options["name"]).step == 5 + WORLD

    options |= {"name": f"{NAME}-copies", "schedule": es.Constant(RANK / 4)}
    model = nn.parallel.DistributedDataParallel(Net())
    with pytest.raises(es.Mismatch, match="schedules") if RANK else contextlib.nullcontext():
        es.Tracker(model, **options)
    # With no limit on the wait for a leader, this hangs if a rank waits for one of its own name.
    es._distributed._election._LONGEST_WAIT_FOR_A_LEADER = 600
    es.Tracker(model, timeout=None, **options | {"name": f"{NAME}-{RANK}"})


def failures():
    """What fails on the first rank is raised on all, and the next call works."""
    replicated = nn.parallel.DistributedDataParallel(Net(), broadcast_buffers=False)
    for run in Run("fails", replicated), Run("fails-sharded", fully_sharded(Net())):
        state = run.train(4).tracker.state_dict()
        for damaged in ({}, state if RANK else {}):
            with pytest.raises(es.InvalidArgument, match="did not come from"):
                run.tracker.load_state_dict(damaged)
        with (
            mock.patch.object(es._native.Tracker, "wait", side_effect=es.Unavailable("hung"))
            if RANK == 0
            else contextlib.nullcontext(),
            pytest.raises(es.Unavailable, match="hung"),
        ):
            run.tracker.load_state_dict(state)
        values = dict(run.oracle.values)
        run.train(2).tracker.load_state_dict(state)
        run.oracle.values, run.oracle.step = values, 4
        assert run.tracker.step == 4
        run.train(1).check()
        dist.barrier()

        getattr(run.model, "module", run.model).register_buffer("late", torch.ones(2))
        run.tracker.refresh()
        run.oracle.values["late"] = torch.ones(2).double()
        run.train(2).check().finish()


def deepspeed_engine(model, stage, **config):
    import deepspeed

    # It would take minutes to compile a faster all-reduce.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    zero = {"stage": stage, "stage3_param_persistence_threshold": 400, "reduce_bucket_size": 10**5}
    config |= {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
    base = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=base, config=config)
    return engine, optimizer, base


class ZeroRun(Run):
    def __init__(self, scenario, engine):
        super().__init__(scenario, engine, optimizer=False)
        self.training.step = self.step

    def step(self):
        inputs = torch.randn(8, 64, dtype=next(self.model.parameters()).dtype)
        self.model.backward(self.model(inputs).square().mean())
        self.model.step()

    def gather(self):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return super().gather()


def zero_lends():
    """On the driver's double, whose copies are so slow that a step with no fence overtakes them."""
    double = start_double()
    bf16 = {"bf16": {"enabled": True}}
    bf16_optimizer = bf16 | {"data_types": {"grad_accum_dtype": "fp32"}}
    cases = [(0, {}), (0, bf16), (1, {}), (1, bf16_optimizer), (2, bf16), (3, {}), (3, bf16)]
    for index, (stage, config) in enumerate(cases):
        for given in ("engine", "optimizer"):
            model = Net()
            model.up, model.down = nn.Linear(64, 512), nn.Linear(512, 64)
            engine, optimizer, _ = deepspeed_engine(model, stage, **config)
            with double.cpu_kernels(), double.fault("slow-copies"):
                run = ZeroRun(f"zero-{index}-{given}", engine)
                run.tracker.attach(engine if given == "engine" else optimizer)
                run.train(7)
                stats = run.finish()
            assert (stats.capture, stats.step) == ("lend", 7), (stage, config, given)
            close(run.client.snapshot(run.name).state_dict(), run.oracle.values)
    assert not violations(double.folder)


def zero3():
    import deepspeed
    from diffusers.training_utils import EMAModel

    from ema_sidecar import compat

    model = Net()
    ours = compat.diffusers.EMAModel(model.parameters(), address=ADDRESSES[RANK % len(ADDRESSES)])
    theirs = EMAModel(model.parameters())
    engine, optimizer, base = deepspeed_engine(model, 3)
    run = ZeroRun("zero3", engine)
    with TestCase().assertLogs("ema_sidecar", "WARNING") as logs:
        run.tracker.attach(base)
    assert "under DeepSpeed, pass the engine" in logs.output[0]
    run.tracker.attach(optimizer)

    def step():
        run.step()
        ours.step(model.parameters())
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            theirs.step(model.parameters())

    run.training.step = step
    run.train(6).tracker.wait()
    close(ours.shadow_params, theirs.shadow_params)
    plain, inputs = Net().eval(), torch.ones(2, 64)
    plain.load_state_dict(run.oracle.values)
    engine.eval()
    with torch.no_grad():
        trained = engine(inputs)
        with run.tracker.use_average():
            close(engine(inputs), plain(inputs))
        close(engine(inputs), trained)
    engine.train()
    dcp.save({"ema": run.tracker}, checkpoint_id=FOLDER / "zero3")
    dcp.load({"ema": run.tracker}, checkpoint_id=FOLDER / "zero3")
    assert len(run.train(2).finish().shards) == WORLD
    close(run.client.snapshot(run.name).state_dict(), run.oracle.values)
    evaluate(run, fully_sharded(Net(1)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", es.AverageWarning)
    dist.init_process_group("gloo")
    for scenario in sys.argv[4:]:
        globals()[scenario]()
    dist.barrier()
    dist.destroy_process_group()
