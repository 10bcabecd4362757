"""Fine-tunes a pretrained ResNet-18 on digits under Lightning, and validates with the average.

python examples/lightning_resnet.py
python examples/lightning_resnet.py --epochs 8 --resume runs/resnet/epoch=1.ckpt
"""

import argparse
from pathlib import Path

import lightning.pytorch as pl
import timm
import torch
from sklearn.datasets import load_digits
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

import ema_sidecar as es
from ema_sidecar.integrations.lightning import EMACallback

Batch = tuple[torch.Tensor, ...]


class Classifier(pl.LightningModule):
    def __init__(self, samples: int) -> None:
        super().__init__()
        self.resnet = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=10
        )
        digits = load_digits()
        small = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
        images, labels = functional.interpolate(small, size=32), torch.tensor(digits.target)
        self.training_set = TensorDataset(images[:samples], labels[:samples])
        self.held_out = TensorDataset(images[-samples // 4 :], labels[-samples // 4 :])

    def train_dataloader(self) -> DataLoader[Batch]:
        # Lightning saves no random state, so a resumed run needs an order that follows the epoch.
        generator = torch.Generator().manual_seed(self.current_epoch)
        order = torch.randperm(len(self.training_set), generator=generator).tolist()
        return DataLoader(Subset(self.training_set, order), 16, drop_last=True)

    def val_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self.held_out, 64)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return functional.cross_entropy(self.resnet(images), labels)

    def validation_step(self, batch: Batch) -> None:
        images, labels = batch  # The module holds the average here.
        accuracy = (self.resnet(images).argmax(1) == labels).float().mean()
        self.log("accuracy", accuracy, prog_bar=True, sync_dist=True)


def train(output: Path, epochs: int, samples: int, resume: Path | None = None) -> None:
    torch.manual_seed(0)
    classifier = Classifier(samples)
    ema = EMACallback(name="resnet", schedule=es.Ramp(0.99), if_exists="replace_ended")
    trainer = pl.Trainer(
        max_epochs=epochs,
        reload_dataloaders_every_n_epochs=1,
        logger=False,
        callbacks=[ema, pl.callbacks.ModelCheckpoint(output, "{epoch}", save_top_k=-1)],
    )
    trainer.fit(classifier, ckpt_path=resume)

    with ema.use_average():
        if trainer.is_global_zero:
            torch.save(classifier.resnet.state_dict(), output / "average.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="runs/resnet")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--samples", type=int, default=1400, help="images to train on")
    parser.add_argument("--resume", type=Path, help="a checkpoint")
    train(**vars(parser.parse_args()))
