"""What differs between the releases of torch that the package runs with."""

import ctypes
import functools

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


@functools.cache
def probes() -> list[torch.Tensor]:
    """Tensors that differ in every field, on which the extension tries how it reads those."""
    with torch._C._InferenceMode(False):
        flat, other = (torch.empty(999, dtype=t, device="cpu") for t in (torch.int16, torch.half))
        view = flat.as_strided((2, 3, 4, 5, 6), (367, 121, 30, 6, 1), 12).zero_().zero_().zero_()
        return [view, torch.nn.Parameter(other)]


def use_count(storage: torch.UntypedStorage) -> int:
    """The references to a storage's C++ object."""
    if hasattr(torch._C, "_storage_Use_Count"):
        return int(torch._C._storage_Use_Count(storage._cdata))
    # Old releases have that only in CUDA builds. Their count follows the object's vtable pointer.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value
