"""Real networks with random weights: GPT-2 in two sizes, ResNet-50, and one of tiny tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


class Gpt2(nn.Module):
    def __init__(self, width: int = 768, layers: int = 12, words: int = 50257) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.words(tokens) + self.positions(torch.arange(length, device=tokens.device))
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(self.norm(hidden))
        return logits.flatten(0, 1)


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *convolution(inputs, width, 1),
            nn.ReLU(),
            *convolution(width, width, 3, stride),
            nn.ReLU(),
            *convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Sequential(*([] if same else convolution(inputs, 4 * width, 1, stride)))

    def forward(self, images: Tensor) -> Tensor:
        return functional.relu(self.path(images) + self.shortcut(images))


def resnet50() -> nn.Module:
    layers = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Rows(nn.Module):
    """A linear layer in which each row is a tensor of its own."""

    def __init__(self, count: int = 20_000, size: int = 256) -> None:
        super().__init__()
        self.rows = nn.ParameterList(torch.randn(size) / size for _ in range(count))

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, torch.stack(list(self.rows.parameters())))


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[], nn.Module]
    # Of so many tokens, or images.
    batch: Callable[[int], tuple[Tensor, Tensor]]
    parameters: int
    # The least batch whose step covers the daemon's update.
    batch_size: int
    # Of lending: how many waits to time, and the most that the median and the 99th percentile may
    # be, as shares of the fastest peer's update.
    waits: int
    median_target: float
    tail_target: float | None = None
    can_be_lent: bool = True  # Small tensors are always copied.


def tokens(count: int) -> tuple[Tensor, Tensor]:
    return torch.randint(50257, (1, count)), torch.randint(50257, (count,))


def images(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 3, 128, 128), torch.randint(1000, (count,))


def vectors(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 256), torch.randint(20_000, (count,))


WORKLOADS = {
    "resnet50": Workload("ResNet-50", resnet50, images, 25_557_032, 2, 40, 1 / 20),
    "gpt2": Workload("GPT-2 124M", Gpt2, tokens, 124_439_808, 8, 100, 1 / 200, 1 / 50),
    "gpt2x4": Workload(
        "GPT-2 499M", lambda: Gpt2(1280, 22), tokens, 498_545_920, 8, 8, 1 / 200, 1 / 50
    ),
    "tiny": Workload("20,000 tensors", Rows, vectors, 5_120_000, 8, 10, 1 / 3, can_be_lent=False),
}
