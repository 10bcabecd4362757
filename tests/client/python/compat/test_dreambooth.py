import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize

import ema_sidecar as es
from drop_ins import KINDS, Network, Run
from ema_sidecar.compat.dreambooth import EMAModel
from training import assert_same_bits, is_lent


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.by = nn.Parameter(torch.tensor(2.0))

    def forward(self, weight):
        return weight + self.by


@pytest.mark.parametrize("at_root", [False, True])
def test_a_parametrized_weight_is_averaged_as_it_is_computed(at_root):
    layer = nn.Linear(2, 2)
    model = layer if at_root else nn.Sequential(layer)
    ema, start = EMAModel(model, 0.5), layer.weight.detach().clone()
    parametrize.register_parametrization(layer, "weight", Shift())
    ema.step(model)
    ema.step(model)
    torch.testing.assert_close(next(ema.model.parameters()), start + 1.5)
    assert len(ema.params) == 2


def test_a_new_key_warns_once_and_is_averaged_after_build_params():
    model = nn.Linear(1, 1)
    ema = EMAModel(model, 0.5)
    model.register_buffer("late", torch.ones(1))
    with pytest.warns(es.AverageWarning, match='"late" will not be averaged'):
        ema.step(model)
    ema.step(model)
    assert "late" not in ema.params
    ema.load({"late": torch.zeros(1), "bias": model.bias + 2}, build_params=True)
    ema.step(model)
    assert ema.params["late"] == 0.5
    torch.testing.assert_close(ema.get_model().bias, model.bias + 1)
    assert list(ema.model.state_dict()) == ["weight", "bias"]


def test_a_key_that_is_gone_stays_as_it_was():
    model = nn.Linear(1, 1)
    ema, bias = EMAModel(model, 0.5), model.bias.item()
    ema.step(model)
    model.bias = None
    ema.step(model)
    assert ema.params["bias"] == bias


def test_a_changed_shape_or_integer_dtype_is_a_value_error():
    model = Network()
    ema = EMAModel(model)
    ema.step(model)
    with pytest.raises(ValueError, match=r'"body.weight" has shape'):
        ema.step(Network(width=32))
    model.norm.num_batches_tracked = model.norm.num_batches_tracked.int()
    with pytest.raises(ValueError, match=r'"norm.num_batches_tracked" has dtype torch.int64'):
        ema.step(model)


def test_apply_loads_the_average_into_a_model_that_is_lent():
    run = Run()
    ema = EMAModel(run.model, 0.5, optimizer=run.optimizer)
    run.run(6, KINDS["dreambooth"], ema)
    assert ema.apply(run.model) is run.model
    assert_same_bits(run.model.state_dict(), ema.params)
    run.run(2, KINDS["dreambooth"], ema)
    assert is_lent(run.model.body.weight)


def test_the_dtype_is_the_modules_and_not_the_shadows(tmp_path):
    run = Run()
    narrow, wide = EMAModel(run.model, 0.9, "cpu", torch.float16), EMAModel(run.model, 0.9)
    run.run(3, KINDS["dreambooth"], narrow, wide)
    assert narrow.model.head.bias.dtype == torch.float16
    (tmp_path / "diffusion_pytorch_model.bin").touch()
    narrow.save_pretrained(tmp_path, safe_serialization=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "diffusion_pytorch_model.safetensors",
    ]
    assert_same_bits(load_file(tmp_path / "diffusion_pytorch_model.safetensors"), wide.params)


def test_diffusers_loads_what_it_saves(tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(block_out_channels=[8], norm_num_groups=4, **blocks)
    ema, moved = EMAModel(unet, 0.5), copy.deepcopy(unet)
    nn.init.constant_(moved.conv_in.bias, 2)
    ema.step(moved)
    ema.save_pretrained(str(tmp_path))
    assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == "UNet2DModel"
    loaded = UNet2DModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.conv_in.bias, unet.conv_in.bias / 2 + 1)
