"""What differs between the releases of torch that the package runs with."""

import torch

# Without the patch number, so that a release candidate or a vendor's build counts as its release.
TORCH = tuple(int(number) for number in torch.__version__.split(".")[:2])
if TORCH < (2, 4):
    raise ImportError(f"ema-sidecar needs torch 2.4 or later, and this is {torch.__version__}")

if TORCH < (2, 5):
    DTENSOR_MODULE = "torch.distributed._tensor"
    DTENSOR_SPEC_MODULE = f"{DTENSOR_MODULE}.placement_types"
else:
    DTENSOR_MODULE = "torch.distributed.tensor"
    DTENSOR_SPEC_MODULE = f"{DTENSOR_MODULE}._dtensor_spec"
