"""Drop-ins over DTensors in one process, which every release of torch can run."""

import torch
from torch import nn

from drop_ins import assert_within_rounding, each, eager, train
from sharding import fully_shard
from training import one_rank


@each("diffusers", "torch_ema")
def test_a_list_of_dtensors_is_averaged_saved_and_swapped_in(kind):
    with one_rank() as mesh:
        model = fully_shard(nn.Sequential(nn.Linear(4, 4)), mesh)
        ours, theirs = (kind.make(model, original=flag) for flag in (False, True))
        train(kind, model, ours, theirs)
        ours.load_state_dict(ours.state_dict())
        held = ours.shadow_params
        train(kind, model, ours, theirs)
        ours.store(model.parameters())
        ours.copy_to(model.parameters())
        for found in (held, model.parameters()):
            for one, other in zip(found, theirs.shadow_params, strict=True):
                assert_within_rounding(one.full_tensor(), other.full_tensor())
        ours.restore(model.parameters())
        assert not torch.equal(model[0].bias.full_tensor(), held[1].full_tensor())


@each("timm", "ema_pytorch")
def test_an_averaged_module_can_be_sharded_as_the_model_is(kind):
    with one_rank() as mesh:
        model = nn.Sequential(nn.Linear(4, 4))
        both = [kind.make(model, original=flag, **eager(kind)) for flag in (False, True)]
        for module in (model, *(getattr(ema, both[0]._CHILD) for ema in both)):
            fully_shard(module, mesh)
        train(kind, model, *both)
        both[0].load_state_dict(both[0].state_dict())
        train(kind, model, *both)
        key = f"{both[0]._CHILD}.0.weight"
        assert_within_rounding(*(ema.state_dict()[key].full_tensor() for ema in both))
        assert_within_rounding(*(ema(torch.ones(4)) for ema in both))
