"""Gets the frameworks past the places where they insist on a GPU. All else is their own code."""

import contextlib
import os
from unittest import mock

import torch
from torch.distributed import fsdp


@contextlib.contextmanager
def frameworks_on_the_host():
    from accelerate import PartialState
    from accelerate.utils import DistributedType
    from lightning.pytorch import strategies

    wrap = fsdp.FullyShardedDataParallel.__init__

    def wrap_on_the_host(*arguments, **keywords):
        wrap(*arguments, **keywords | {"device_id": torch.device("cpu")})

    connector = "lightning.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector"
    patches = [
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"),
        mock.patch.object(
            PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_GPU)
        ),
        mock.patch(f"{connector}._check_strategy_and_fallback"),
        mock.patch.object(fsdp.FullyShardedDataParallel, "__init__", wrap_on_the_host),
        # For a full checkpoint, it would free the weights that it thinks it has moved off the GPU.
        mock.patch.object(
            fsdp._flat_param.FlatParamHandle, "to_cpu", return_value=contextlib.nullcontext()
        ),
        mock.patch.object(
            strategies.DeepSpeedStrategy,
            "setup_environment",
            strategies.DDPStrategy.setup_environment,
        ),
        mock.patch("lightning.pytorch.strategies.deepspeed.argparse", Namespace=lambda **_: None),
        mock.patch("lightning.pytorch.strategies.deepspeed._validate_device_index_selection"),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
