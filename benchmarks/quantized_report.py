"""Measures a push of adapters on a bitsandbytes 4-bit base, beside one of the adapters alone."""

import argparse
from collections.abc import Mapping
from statistics import median
from typing import Any, Literal

import torch
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import ema_sidecar as es
from daemon import Daemon, start_daemon
from measure import DECAY, WARM_UP_STEPS, timed
from tables import conditions, judged, milliseconds, parse, table, times


def qlora() -> Any:
    """As many layers and tensors as Llama 7B, at an eighth of its width."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": 1000}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=32, num_attention_heads=8, **sizes))
    for parent in list(model.model.layers.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear):
                packed = Linear4bit(layer.in_features, layer.out_features, False, quant_type="nf4")
                setattr(parent, name, packed.to("cpu"))
    model.is_loaded_in_4bit = True
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))


def pushes(
    daemon: Daemon,
    source: nn.Module | Mapping[str, Tensor],
    optimizer: torch.optim.Optimizer,
    frozen: Literal["once", "ignore"],
    steps: int,
    *,
    lend: bool,
) -> tuple[list[float], float]:
    """The time of each push after an optimizer step, and of one swap in and out."""
    with es.Tracker(
        source,
        name="benchmark",
        schedule=es.Constant(DECAY),
        optimizer=optimizer if lend else None,
        address=daemon.client.address,
        frozen=frozen,
        if_exists="replace",
    ) as tracker:

        def swap() -> None:
            with tracker.use_average():
                pass

        seconds = []
        for _ in range(WARM_UP_STEPS + steps):
            optimizer.step()
            seconds.append(timed(tracker.push))
            tracker.wait()
        return seconds[WARM_UP_STEPS:], timed(swap)


def main() -> None:
    arguments = parse(argparse.ArgumentParser(description=__doc__), steps=50)
    model = qlora()
    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for parameter in adapters.values():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.SGD(adapters.values(), lr=1e-3)
    rows = []
    with start_daemon(arguments.threads) as daemon:
        for lend in (False, True):
            alone, _ = pushes(daemon, adapters, optimizer, "once", arguments.steps, lend=lend)
            for frozen in ("ignore", "once"):
                seconds, swap = pushes(daemon, model, optimizer, frozen, arguments.steps, lend=lend)
                ratio = median(seconds) / median(alone)
                cells = (
                    "lending" if lend else "copying",
                    f"`{frozen}`",
                    times(seconds),
                    times(alone),
                )
                cost = judged(f"{ratio:.2f}", "at most 2", ratio <= 2)
                rows.append((*cells, cost, f"{milliseconds(swap)} ms"))
    print(conditions(arguments), end="\n\n")
    print(
        table(["capture", "`frozen`", "push", "adapters alone", "ratio", "`use_average()`"], rows)
    )


if __name__ == "__main__":
    main()
