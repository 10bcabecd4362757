"""The base of the drop-ins that are modules, with the averaged model as a child."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn
from typing_extensions import Self

from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._drop_in import DropIn
from ema_sidecar.compat._core._model_copy import ModelCopy
from ema_sidecar.compat._options import Options


def _save_child(module: ModuleDropIn, state: dict[str, Any], prefix: str, _: object) -> None:
    if module._copy is not None:
        with module._copy.on_host() as child:
            child.state_dict(destination=state, prefix=f"{prefix}{module._CHILD}.")


class ModuleDropIn(DropIn, nn.Module):
    """The child is not among ``_modules``, where saving, loading or moving it would fill it.

    Each way to walk a module's children is given it here instead.
    """

    _CHILD: ClassVar[str]

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._average = Averager(options)
        self._copy: ModelCopy | None = None
        nn.Module._register_state_dict_hook(self, _save_child)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != self._CHILD:
            super().__setattr__(name, value)
        elif not isinstance(value, nn.Module):
            raise TypeError(f"{name} must be a module, not {type(value).__name__}")
        elif self._copy is None:
            self._copy = ModelCopy(self._average, value, supplied=True)
        elif value is not self._copy.shell:
            self._copy.adopt(value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name == self._CHILD:
            setattr(self, name, module)
        else:
            super().add_module(name, module)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_children()
        if self._copy is not None:
            yield self._CHILD, self._copy.get()

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        # A parent passes a memo.
        is_root, memo = memo is None, set() if memo is None else memo
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if self._copy is not None:
            path = f"{prefix}.{self._CHILD}" if prefix else self._CHILD
            child = self._copy.get() if is_root else self._copy.walk()
            yield from child.named_modules(memo, path, remove_duplicate)

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError("training mode is expected to be boolean")
        self.training = mode
        for _, child in super().named_children():
            child.train(mode)
        if self._copy is not None:
            self._copy.shell.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if recurse:
            for _, child in super().named_children():
                child._apply(fn)
            if self._copy is not None:
                self._copy.convert(fn)
        return nn.Module._apply(self, fn, recurse=False)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if self._copy is not None:
            # The children, such as the online model, are written next.
            self._average.end_loans(
                [p for m in self._modules.values() if m for p in m.parameters()]
            )
            path = f"{prefix}{self._CHILD}."
            keys = [key for key in state_dict if key.startswith(path)]
            state = {key.removeprefix(path): state_dict.pop(key) for key in keys}
            assign = local_metadata.get("assign_to_params_buffers", False)
            try:
                missing, unexpected = self._copy.load(state, assign)
            except RuntimeError as error:
                error_msgs.append(f"in {path[:-1]}: {error}")
                return
            missing_keys += (path + key for key in missing)
            unexpected_keys += (path + key for key in unexpected)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


class AveragedModule(ModuleDropIn):
    """One that always has its child, as ``module``, and passes its calls on to that."""

    _CHILD = "module"
    _copy: ModelCopy

    @property
    def module(self) -> nn.Module:
        """A module that holds the average. Its values are fetched when they are used."""
        return self._copy.get()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `module`."""
        return self._copy.fill()(*args, **kwargs)
