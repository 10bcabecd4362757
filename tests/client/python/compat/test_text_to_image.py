"""What diffusers' ``train_text_to_image.py`` does to its EMA, beside the original."""

import pytest
import torch

import ema_sidecar as es
from drop_ins import assert_within_rounding
from ema_sidecar.compat.diffusers import EMAModel
from ema_sidecar.integrations.export import save_pretrained
from releases import has


@pytest.fixture
def unet_class():
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel


@pytest.fixture
def pretrained(unet_class, tmp_path):
    torch.manual_seed(0)
    unet = unet_class(
        block_out_channels=[32],
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        mid_block_type="UNetMidBlock2D",
        layers_per_block=1,
        cross_attention_dim=8,
    )
    unet.save_pretrained(tmp_path / "pretrained")
    return tmp_path / "pretrained"


class Script:
    def __init__(self, ema_class, unet_class, pretrained):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=True)
        # A GPU is named only for the drop-in, which moves nothing there.
        self.offloads = ema_class is EMAModel
        throwaway = unet_class.from_pretrained(pretrained)
        self.ema = ema_class(
            throwaway.parameters(), model_cls=unet_class, model_config=throwaway.config
        )
        unet = unet_class.from_pretrained(pretrained).train()
        optimizer = torch.optim.AdamW(unet.parameters(), lr=0.01)
        self.unet, self.optimizer = self.accelerator.prepare(unet, optimizer)

        def load(_, folder):
            loaded = ema_class.from_pretrained(f"{folder}/unet_ema", unet_class)
            self.ema.load_state_dict(loaded.state_dict())

        self.accelerator.register_load_state_pre_hook(load)
        self.accelerator.register_save_state_pre_hook(
            lambda _, __, folder: self.ema.save_pretrained(f"{folder}/unet_ema")
        )
        if self.offloads:
            self.ema.pin_memory()

    def train(self, steps):
        for step in steps:
            latents = torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(step))
            self.accelerator.backward(self.unet(latents, step, None).sample.square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.ema.to(device="cuda" if self.offloads else "cpu", non_blocking=True)
            self.ema.step(self.unet.parameters())
            self.ema.to(device="cpu", non_blocking=True)
            if step % 2 == 0:
                self.ema.store(self.unet.parameters())
                self.ema.copy_to(self.unet.parameters())
                self.ema.restore(self.unet.parameters())

    def result(self):
        self.ema.copy_to(self.unet.parameters())
        return self.unet.state_dict()


def test_offloading_validation_and_a_resume_from_either_class(unet_class, pretrained, tmp_path):
    from diffusers.training_utils import EMAModel as Original

    unbroken = {}
    for ema_class in (EMAModel, Original):
        script = Script(ema_class, unet_class, pretrained)
        script.train(range(3))
        script.accelerator.save_state(tmp_path / ema_class.__module__)
        script.train(range(3, 6))
        unbroken[ema_class] = script.result()
    assert_within_rounding(unbroken[EMAModel], unbroken[Original])

    for saver, loader in ((EMAModel, EMAModel), (EMAModel, Original), (Original, EMAModel)):
        if loader is Original and not has("diffusers", "0.32"):
            continue  # Its from_pretrained forgets the step of any folder.
        script = Script(loader, unet_class, pretrained)
        script.accelerator.load_state(tmp_path / saver.__module__)
        script.train(range(3, 6))
        assert script.ema.optimization_step == 6
        tolerance = 0 if saver is loader else 2e-6
        torch.testing.assert_close(script.result(), unbroken[EMAModel], rtol=0, atol=tolerance)

    # model_cls and model_config have named the tensors.
    served = es.Client().snapshot(script.ema.sidecar_name).state_dict()
    torch.testing.assert_close(served, dict(script.unet.state_dict()), rtol=0, atol=0)


def test_an_average_that_is_named_by_position_is_exported(unet_class, pretrained, tmp_path):
    unet, moved = (unet_class.from_pretrained(pretrained) for _ in range(2))
    torch.nn.init.ones_(moved.conv_out.bias)
    ema = EMAModel(unet.parameters())
    ema.step(moved.parameters())
    save_pretrained(es.Client().snapshot(ema.sidecar_name, min_step=1), unet, tmp_path / "out")
    exported = unet_class.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), moved.state_dict(), rtol=0, atol=0)


def test_a_config_of_another_model_leaves_the_names_to_positions(unet_class, pretrained, caplog):
    weights = [torch.zeros(2, requires_grad=True)]
    ema = EMAModel(weights, model_cls=unet_class, model_config=unet_class.load_config(pretrained))
    ema.step(weights)
    assert "named by position" in caplog.text
    assert list(es.Client().snapshot(ema.sidecar_name).state_dict()) == ["0"]
