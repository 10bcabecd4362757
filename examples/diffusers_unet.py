"""Trains a diffusion model of 8x8 digits with accelerate, and exports its average.

    python examples/diffusers_unet.py
    python examples/diffusers_unet.py --epochs 8 --resume runs/unet/epoch-2

It also runs under `accelerate launch`.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import ema_sidecar as es
from ema_sidecar.integrations.accelerate import AcceleratedTracker
from ema_sidecar.integrations.export import save_pretrained


def train(output: Path, epochs: int, samples: int, resume: Path | None = None) -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2)
    set_seed(0, device_specific=True)
    images = torch.tensor(load_digits().images[:samples], dtype=torch.float32)[:, None] / 8 - 1
    scheduler = DDPMScheduler(num_train_timesteps=1000)
    unet = UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    unet, optimizer, loader = accelerator.prepare(
        unet,
        torch.optim.AdamW(unet.parameters(), lr=1e-3),
        DataLoader(TensorDataset(images), batch_size=16, shuffle=True),
    )

    ema = AcceleratedTracker(
        accelerator,
        unet,
        name="unet",
        schedule=es.Ramp(0.999),
        optimizer=optimizer,
        if_exists="replace_ended",
    )
    accelerator.register_for_checkpointing(ema)
    if resume:
        accelerator.load_state(str(resume))
    done = int(resume.name.removeprefix("epoch-")) if resume else 0

    with ema:
        for epoch in range(done + 1, epochs + 1):
            for (clean,) in loader:
                with accelerator.accumulate(unet):
                    noise = torch.randn_like(clean)
                    times = torch.randint(1000, (len(clean),), device=clean.device)
                    guess = unet(scheduler.add_noise(clean, noise, times), times).sample
                    loss = torch.nn.functional.mse_loss(guess, noise)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                    ema.push()  # It passes over the batches that only accumulate.
            accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
            accelerator.save_state(str(output / f"epoch-{epoch}"))

    save_pretrained(ema, unet, output / "average")  # For UNet2DModel.from_pretrained.
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="runs/unet")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--samples", type=int, default=1797, help="images to train on")
    parser.add_argument("--resume", type=Path, help="an epoch's folder")
    train(**vars(parser.parse_args()))
