"""What the C++ tracker must know of PyTorch's GPUs. It then talks to the driver itself."""

import torch

ON_HOST = -1


def gpu_of(tensor: torch.Tensor) -> int:
    """The tensor's CUDA device, or `ON_HOST`. A ROCm build calls its devices "cuda" too."""
    return tensor.get_device() if tensor.is_cuda and torch.version.hip is None else ON_HOST


def current_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)
