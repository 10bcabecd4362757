"""Says how saved tensors differ from a model's."""

from collections.abc import Mapping, Sequence

from torch import Tensor

_MOST_NAMED = 3


def _first(items: Sequence[str], separator: str) -> str:
    more = f"{separator}and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return separator.join(items[:_MOST_NAMED]) + more


def names_text(names: Sequence[str]) -> str:
    return _first([f'"{name}"' for name in names], ", ")


def difference(saved: Tensor, own: Tensor) -> str:
    """Empty if one can be loaded into the other."""
    if saved.shape != own.shape:
        return f"has shape {list(saved.shape)}, and the model has {list(own.shape)}"
    both_real = saved.is_floating_point() and own.is_floating_point()
    if both_real or (saved.is_complex() and own.is_complex()) or saved.dtype == own.dtype:
        return ""
    return f"has dtype {saved.dtype}, and the model has {own.dtype}"


def differences(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str:
    """Names the first few, or is empty."""
    problems = [
        f'tensor "{name}" {problem}'
        for name, tensor in own.items()
        if (problem := difference(saved[name], tensor) if name in saved else "is missing")
    ]
    problems += (f'tensor "{name}" is not in the model' for name in saved if name not in own)
    return _first(problems, "; ")
