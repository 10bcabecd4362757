"""A plain `Tracker` on FSDP1."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed import fsdp

import ema_sidecar as es
from gpus import start_double, violations
from oracle import Oracle
from sharding import fully_shard
from training import Training

FSDP1 = fsdp.FullyShardedDataParallel


class Net(nn.Module):
    """Its ranges begin and end inside rows, and some are empty."""

    def __init__(self, seed=0, width=67):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 64))
        self.frozen = nn.Linear(64, 64).requires_grad_(False)
        self.filter = nn.Conv2d(4, 7, 3)
        self.odd, self.twin = nn.Linear(28, 5), nn.Linear(28, 5)
        self.twin.weight = self.odd.weight
        self.scale = nn.Parameter(torch.ones(1))
        self.register_buffer("level", torch.zeros(3))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.count += self.training
        self.level += 0.25 * self.training
        x = self.filter(self.frozen(self.body(x)).view(-1, 4, 4, 4)).flatten(1)
        return (self.odd(x) + self.twin(x)) * self.scale


def wrapped(model, form, **options):
    options |= {"use_orig_params": form == "orig", "device_id": torch.device("cpu")}
    model.body, model.frozen = FSDP1(model.body, **options), FSDP1(model.frozen, **options)
    return FSDP1(model, **options)


def close(found, expected, tolerance=2e-6):
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


class Run:
    def __init__(self, here, model, source=None, **options):
        self.model, self.training, self.name = model, Training(model), here.name
        source, optimizer = source or model, self.training.optimizer
        options |= {"name": self.name, "schedule": es.Constant(0.9), "optimizer": optimizer}
        self.tracker = es.Tracker(source, **options)
        self.oracle, self.client = Oracle(model), es.Client(here.addresses)

    def train(self, steps):
        for _ in range(steps):
            self.training.step()
            before = collectives()
            self.tracker.push(self.oracle.step + 1)
            assert collectives() == before
            with FSDP1.summon_full_params(self.model):  # It writes them back, and disturbs nothing.
                pass
            self.oracle.update()
        return self

    def check(self):
        self.tracker.wait()
        found = self.client.snapshot(self.name, min_step=self.oracle.step).state_dict()
        close(found, self.oracle.values)
        assert sorted(found) == sorted(Net().state_dict())
        dist.barrier()
        return self

    def check_forward(self, model, tolerance):
        plain, inputs = Net().eval(), torch.ones(2, 64)
        plain.load_state_dict(self.oracle.values)
        with torch.no_grad():
            close(model.eval()(inputs), plain(inputs), tolerance)


def tracked(here, form, strategy):
    options, tolerance = {"sharding_strategy": fsdp.ShardingStrategy[strategy]}, 1e-5
    if strategy == "SHARD_GRAD_OP":
        options["mixed_precision"] = fsdp.MixedPrecision(*[torch.bfloat16] * 3)
        tolerance = 0.05
    if strategy == "HYBRID_SHARD":
        options["device_mesh"] = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    inner = Net()
    model = wrapped(inner, form, **options)
    # Frameworks hand out the module inside the wrapper.
    run = Run(here, model, inner if strategy == "FULL_SHARD" else model).train(5).check()

    with torch.no_grad():
        trained = model.eval()(torch.ones(2, 64))  # It leaves a gathered copy behind.
        with run.tracker.use_average():
            run.check_forward(model, tolerance)
        assert torch.equal(model(torch.ones(2, 64)), trained)
    with FSDP1.summon_full_params(model), pytest.raises(es.InvalidArgument, match="summon"):
        run.tracker.use_average().__enter__()
    model.train()

    evaluator = wrapped(Net(1), "flat" if form == "orig" else "orig")
    run.client.snapshot(run.name).load_into(evaluator)
    run.check_forward(evaluator, 1e-5)
    run.tracker.snapshot().save(here.folder / "whole")
    close(load_file(here.folder / "whole"), run.oracle.values)

    file, state, values = io.BytesIO(), run.tracker.state_dict(), dict(run.oracle.values)
    torch.save(copy.deepcopy(state), file)
    run.train(2).tracker.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    run.oracle.values, run.oracle.step = values, 5
    run.check().train(1).check().tracker.close()


def into_fsdp2(here):
    """A checkpoint has the bare model's shapes, so another kind of sharding loads it."""
    run = Run(here, wrapped(Net(), "flat")).train(2)
    dcp.async_save({"ema": run.tracker}, checkpoint_id=here.folder).result()
    run.tracker.close()
    other = fully_shard(Net(1), dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    with es.Tracker(other, name=f"{here.name}-2", schedule=es.Constant(0.9)) as tracker:
        dcp.load({"ema": tracker}, checkpoint_id=here.folder)
        close(run.client.snapshot(tracker.name, min_step=2).state_dict(), run.oracle.values)
        dist.barrier()


def lent(here, form):
    """On the driver's double, whose copies are so slow that a step with no fence overtakes them."""
    double = start_double()
    with double.cpu_kernels(), double.fault("slow-copies"):
        run = Run(here, wrapped(Net(width=512), form)).train(7)
        run.tracker.wait()
        dist.barrier()
        stats = run.client.stats(run.name)
        assert (stats.capture, stats.step, stats.revoked) == ("lend", 7, 0)
        close(run.client.snapshot(run.name).state_dict(), run.oracle.values)
        dist.barrier()

        run.training.step()
        run.tracker.push()
        with torch.no_grad():
            for parameter in run.model.body.parameters():
                parameter.mul_(2)
        with pytest.warns(es.AverageWarning, match="body"):
            run.tracker.close()
    assert not violations(double.folder)


def refused(here):
    model = wrapped(Net().to(memory_format=torch.channels_last), "orig")
    keeps_order = hasattr(model._handle.flat_param, "_contiguities")
    refusal = pytest.raises(es.InvalidArgument, match=r"filter\.weight.*channels_last")
    with refusal if keeps_order else contextlib.nullcontext():
        Run(here, model).train(1).check()
