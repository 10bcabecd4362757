"""Each drop-in on a sharded model, beside its original there and on a whole model in float64."""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from diffusers import UNet2DModel
from scenarios.fsdp1 import FSDP1, close, collectives
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS, eager
from sharding import dtensor, fully_shard

LISTS, MODULES = ("diffusers", "torch_ema", "fme"), ("ema_pytorch", "swa_utils", "timm")
INPUTS = torch.ones(2, 64)
_ = [kind.theirs for kind in KINDS.values()]  # Imported before the forks.


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 67), nn.Tanh(), nn.Linear(67, 5), nn.Linear(5, 1))


def shard(model, sharding):
    if sharding in ("orig", "flat"):
        options = {"use_orig_params": sharding == "orig", "device_id": torch.device("cpu")}
        model[0] = FSDP1(model[0], **options)
        return FSDP1(model, **options)
    count = dist.get_world_size()
    shape = (2, count // 2) if sharding == "hsdp" else (count,)
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    fully_shard(model[0], mesh)
    return fully_shard(model, mesh)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, dtensor.DTensor) else tensor


def make(label, model, unsharded, sharding, **options):
    """A module's copy must be sharded as the model is, since FSDP refuses to be copied."""
    kind = KINDS[label]
    options |= eager(kind)
    if label in LISTS:
        return kind.make(model, decay=0.8, **options)
    if label == "ema_pytorch":
        return kind.make(model, ema_model=shard(copy.deepcopy(unsharded), sharding), **options)
    ema = kind.make(unsharded, **options)
    ema.module = shard(ema.module, sharding)
    return ema


def average_of(label, ema, model):
    """As a plain model, from the original."""
    if label in MODULES:
        return ema.ema_model if label == "ema_pytorch" else ema.module
    plain = copy.deepcopy(model)
    if label == "fme":
        values = ema.get_state()["ema_params"]
        plain.load_state_dict({name: values[name.replace(".", "")] for name in plain.state_dict()})
    else:
        ema.copy_to(plain.parameters())
    return plain


@contextlib.contextmanager
def averaged(label, ema, model):
    if label in MODULES:
        yield average_of(label, ema, model)
    elif label == "diffusers":
        ema.store(model.parameters())
        ema.copy_to(model.parameters())
        yield model
        ema.restore(model.parameters())
    else:
        with ema.applied_params(model) if label == "fme" else ema.average_parameters():
            yield model


def step(model, optimizer):
    optimizer.zero_grad()
    (model(torch.randn(8, 64)) - 1).square().mean().backward()
    optimizer.step()


def follows(here, sharding):
    for label in LISTS + MODULES:
        # timm reads the model's state_dict, of which FSDP1 makes gathered copies.
        options = {"exclude_buffers": True} if label == "timm" else {}
        _follows(here, label, sharding, options)


def _follows(here, label, sharding, options):
    kind, model, plain = KINDS[label], shard(network(), sharding), network().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    named = {"name": f"{here.name}-{label}"} if label in ("diffusers", "timm") else {}
    ours = make(label, model, network(), sharding, optimizer=optimizer, **named, **options)
    theirs = make(label, model, network(), sharding, original=True, **options)
    oracle = kind.make(
        plain, original=True, **eager(kind), **options, **{"decay": 0.8} if label in LISTS else {}
    )

    def train(steps):
        for count in steps:
            step(model, optimizer)
            before = collectives()
            kind.update(ours, model, count)
            assert collectives() == before
            plain.load_state_dict({k: whole(v) for k, v in model.state_dict().items()})
            kind.update(theirs, model, count)
            kind.update(oracle, plain, count)

    def check():
        expected = average_of(label, oracle, plain)
        with torch.no_grad():
            trained = model(INPUTS)
            with averaged(label, ours, model) as module:
                close(module(INPUTS), expected(INPUTS.double()), 1e-5)
            assert torch.equal(model(INPUTS), trained)
        dist.barrier()
        reader = network(1)
        es.Client(here.addresses).snapshot(ours.sidecar_name).load_into(reader)
        close(reader.state_dict(), expected.state_dict())
        dist.barrier()

    train(range(1, 5))
    check()
    if label in ("diffusers", "torch_ema"):
        for one, other in zip(ours.shadow_params, theirs.shadow_params, strict=True):
            count = one.numel() - 2 * (sharding == "flat")  # The padding is not kept.
            close(whole(one).flatten()[:count], whole(other).flatten()[:count])
    state = copy.deepcopy(kind.save(ours))
    ours = kind.load(make(label, model, network(2), sharding, **options), state, model)
    train(range(5, 8))
    check()


def saved(here):
    """FSDP2's state is DTensors, which load on another number of ranks."""
    model, kind = shard(network(), "fsdp2"), KINDS["diffusers"]
    ema, optimizer = kind.make(model), torch.optim.SGD(model.parameters(), 0.1)
    for count in range(3):
        step(model, optimizer)
        kind.update(ema, model, count)
    dcp.save({"ema": ema}, checkpoint_id=here.folder)
    alone = kind.make(network(1), original=True)
    dcp.load({"ema": alone}, checkpoint_id=here.folder, no_dist=True)
    close(alone.shadow_params, [whole(one) for one in ema.shadow_params])

    # As a script does that builds its average before the model is sharded.
    early = kind.make(network(1))
    early.load_state_dict(alone.state_dict())
    step(model, optimizer)
    for one in ema, early:
        kind.update(one, model, 4)
    close(*([whole(one) for one in some.shadow_params] for some in (ema, early)))
    dist.barrier()


def exported(here, sharding):
    """As diffusers' scripts do: built before the model is sharded, and resumed from an export."""
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    torch.manual_seed(0)
    plain = UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks)
    kind, model = KINDS["diffusers"], copy.deepcopy(plain)
    known = {"model_cls": UNet2DModel, "model_config": plain.config}
    ours, theirs = kind.make(model, **known), kind.make(plain, original=True)
    if sharding == "fsdp2":
        fully_shard(model, dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = FSDP1(model, use_orig_params=sharding == "orig", device_id=torch.device("cpu"))
    for folder in here.folder / "first", here.folder / "second":
        for count in range(3):
            for ema, module in (ours, model), (theirs, plain):
                with torch.no_grad():
                    for parameter in module.parameters():
                        parameter.mul_(1.5)
                kind.update(ema, module, count)
        if here.rank == 0 or folder.name == "second":
            ours.save_pretrained(folder)
        dist.barrier()
        close(list(UNet2DModel.from_pretrained(folder).parameters()), theirs.shadow_params)
        ours.load_state_dict(kind.ours.from_pretrained(folder, UNet2DModel).state_dict())


def summoned(here, form):
    """An average of the whole model on every rank, which a script updates from gathered weights."""
    model, kind = shard(network(), form), KINDS["torch_ema"]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ours = kind.make(network(), optimizer=optimizer)
    theirs = kind.make(network(), original=True)
    for count in range(6):
        step(model, optimizer)
        with FSDP1.summon_full_params(model):
            for ema in ours, theirs:
                kind.update(ema, model, count)
    close(ours.shadow_params, theirs.shadow_params)
    dist.barrier()


def pipeline(here):
    """Each stage has other weights of the same shapes, and none may pass for another's replica."""
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("a", "b"))
    model, kind = fully_shard(network(here.rank), mesh["b"]), KINDS["torch_ema"]
    ours, theirs = (kind.make(model, original=flag) for flag in (False, True))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for count in range(3):
        step(model, optimizer)
        kind.update(theirs, model, count)
        warning = pytest.warns(es.AverageWarning, match="different models")
        with contextlib.nullcontext() if count else warning:
            kind.update(ours, model, count)
    close(*([one.to_local() for one in ema.shadow_params] for ema in (ours, theirs)))


def zero(here, stage):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = network()
    config = {"train_micro_batch_size_per_gpu": 8}
    config["zero_optimization"] = {"stage": int(stage), "reduce_bucket_size": 10**5}
    pairs = {
        label: [
            KINDS[label].make(model, original=flag, **eager(KINDS[label])) for flag in (False, True)
        ]
        for label in LISTS + MODULES
    }
    engine = deepspeed.initialize(
        None, model, torch.optim.AdamW(model.parameters()), config=config
    )[0]
    for ours, _ in pairs.values():
        ours.attach(engine)
    for count in range(1, 6):
        engine.backward(engine(torch.randn(8, 64)).square().mean())
        engine.step()
        for label, both in pairs.items():
            for ema in both:
                KINDS[label].update(ema, model, count)
    for label, both in pairs.items():
        close(*(average_of(label, ema, network()).state_dict() for ema in both))
    dist.barrier()
