"""A module that holds the average, and takes memory only while it is in use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar._errors import Error
from ema_sidecar._schedules import Schedule
from ema_sidecar._torch._entries import Entry, Source, entries_of, is_sharded, members_of
from ema_sidecar.compat._core._absence import Absence, can_be_absent_in_sight
from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._holders import Holders, has_aliases
from ema_sidecar.compat._core._in_trainer import Blend
from ema_sidecar.compat._core._live import Rules
from ema_sidecar.compat._core._naming import name_members
from ema_sidecar.compat._core._shell import Member, Structure, is_buffer, member_of, without_values
from ema_sidecar.compat._core._tensors import host_copy, is_plain, widened
from ema_sidecar.compat._core._views import Form, Views

# A module that was in use before so many updates in a row is taken to be a teacher.
_USES_OF_A_TEACHER = 2


class ModelCopy:
    """Keeps a module and an `Averager` alike. The keys are the unwrapped names of its tensors.

    The module's tensors are empty until one is used. At the next update they are refreshed if
    anything still refers to the module or to a part of it, and emptied again if not. Writes to
    them go to the average. One that is used before every update keeps its tensors, and is taught.

    Attributes:
        shell: The module. Whoever hands it out takes it from `get` or `walk`.
        members: It is replaced when tensors come or go.
    """

    # The buffers that keep their values when the others lose theirs.
    _staying: frozenset[str]
    # Since the last update: whether it was asked for, and whether it was found to be in use.
    _was_asked_for = _was_in_use = False
    _uses_in_a_row = 0  # Before that update.

    def __init__(
        self, average: Averager, model: nn.Module, *, supplied: bool, saved_only: bool = False
    ) -> None:
        """
        Args:
            supplied: `model` is itself the copy, and its owner holds it.
            saved_only: Buffers that are not in the ``state_dict`` have no average.
        """
        self.average = average
        self._views = Views(average)
        self._saved_only = saved_only
        self._is_supplied = supplied
        entries = self._choose(model)
        tensors = {entry.name: entry.tensor for entry in entries}
        average.begin(tensors, name_members(model, tensors))
        self.members = {entry.name: member_of(entry) for entry in entries}
        with torch.inference_mode(False):
            self.shell = model if supplied else without_values(model, entries)
        self._watch()
        tensors = self._tensors()
        staying = {key: t for key, t in tensors.items() if supplied or not is_plain(t)}
        self._views.stamp(staying)
        self._empty({key: t for key, t in tensors.items() if key not in staying})

    def __getstate__(self) -> dict[str, Any]:
        self.fill()
        self.take_writes()
        return self.__dict__ | {
            "_absence": None,
            "_structure": None,
            "_holders": None,
            "_rules": {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._watch()
        if "_views" not in state:  # An earlier release pickled it, and maybe with no values.
            self._views, self._saved_only = Views(self.average), True
            self._saved_only = len(self._choose(self.shell)) == len(self.members) < len(self._names)
            self._is_supplied = state["_stamps"] is not None
            if not self._is_supplied:
                self._empty(self._tensors())
                return
        self._views.stamp(self._tensors())

    @property
    def is_filled(self) -> bool:
        return self._absence is None or not self._absence.forms

    def get(self) -> nn.Module:
        """The module, which fetches the average when one of its tensors is used."""
        self._was_given = self._was_asked_for = True
        return self._hand_out(is_walked=False)

    def walk(self) -> nn.Module:
        """As `get`, for a parent, whose optimizer lists the parameters and does not use them."""
        self._was_walked = True
        return self._hand_out(is_walked=True)

    def fill(self) -> nn.Module:
        """As `get`, with the average in it already."""
        module = self.get()
        if self._absence is not None:
            self._absence.end()
        return module

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.fill(), method)(*args, **kwargs)

    def rules(self, make: Callable[..., Rules], *arguments: Any, key: Hashable = None) -> Rules:
        """`make` of this and the arguments, which `key` can stand for. It is kept while the
        members stay.
        """
        known = make, key or arguments
        if (rules := self._rules.get(known)) is None:
            rules = self._rules[known] = make(self, *arguments)
        return rules

    def keys(self, test: Callable[[Member], bool]) -> frozenset[str]:
        return frozenset(key for key, member in self.members.items() if test(member))

    def freeze(self) -> None:
        """Has the module's parameters need no gradient."""
        with self._as_it_is():
            for parameter in self.shell.parameters():
                parameter.detach_()

    def adopt(self, module: nn.Module) -> None:
        """Takes `module` as the copy, such as the old one in a wrapper, and its values too."""
        self.fill()
        self.take_writes()
        old = self._tensors()
        self.shell, self._is_supplied = module, True
        self._watch()
        for key, tensor in self._tensors().items():
            if tensor is not old.get(key):
                self._views.stamps.pop(key, None)
        self._compare()

    def read(self) -> dict[str, Tensor]:
        self.take_writes()
        return self.average.read()

    def amend(self, values: Mapping[str, Tensor]) -> None:
        """As `Averager.amend`. Call `settle` first."""
        self.average.amend(values)
        self._refresh()

    def take_writes(self) -> None:
        """Gives the average what was written to the module."""
        if self._was_given and self._structure.has_changed():
            self.fill()
            self._compare()
        elif self._views.stamps:
            self._compare()
        elif self._was_given and self._holders.alone:
            self._was_given = self._holders.have_root()

    def settle(self) -> None:
        """Takes what was written to the module, and empties it unless something holds it."""
        if not (self._was_given or self._views.stamps):
            return
        self.take_writes()
        if not self._views.stamps:
            return
        self._was_in_use = self._was_in_use or (self.is_filled and self._is_wanted())
        if self._is_teacher and self.average.is_waiting and self._has_statistics_in_training():
            # Batch norm writes to them at each step, which would send the whole average anew.
            why = "the averaged module runs in training mode"
            self.average.keep_in_trainer(self.keys(is_buffer), why)
        if self._is_teacher or self._is_supplied:
            return
        self.average.pusher.teach({})  # It holds the tensors too.
        held = self._held()
        buffers = self.keys(is_buffer)
        if self._was_walked and held and held <= buffers:
            # DistributedDataParallel broadcasts them at each step, where no use can be seen.
            self.average.keep_in_trainer(buffers, "a parent holds the averaged module's buffers")
            self._staying, held = buffers, frozenset()
        if not held and self.is_filled:
            entries = [e for e in self._entries() if e.name not in self._staying]
            entries = [entry for entry in entries if is_plain(entry.tensor)]
            self._describe(entries)
            self._empty({entry.name: entry.tensor for entry in entries})

    def update(
        self,
        source: Source,
        decay: float,
        schedule: Callable[[], Schedule],
        rules: Rules,
        step: int | None = None,
        blend: Blend | None = None,
    ) -> None:
        """As `Averager.update`. Call `settle` first, and only then work out the rules."""
        average = self.average
        teaches = self._is_teacher and not average.is_waiting
        if self._is_teacher and self.members.keys() - average.in_trainer.values.keys():
            average.advice.of_teacher()
        self._uses_in_a_row = self._uses_in_a_row + 1 if self._was_in_use else 0
        self._was_asked_for = self._was_in_use = False
        present = self._present() if teaches else {}
        average.pusher.teach({k: t for k, t in present.items() if self._can_teach(k, t)})
        try:
            average.update(source, decay, schedule, rules, step, blend)
            self._views.stamp(taught := average.pusher.taught, average.pusher.take_hashes())
        except BaseException:
            # It may have been written, and must not be again before the next update.
            self._views.stamp(average.pusher.taught)
            average.pusher.teach({})
            raise
        if taught:
            self._views.refresh({k: t for k, t in present.items() if k not in taught}, None)
        else:
            self._refresh()

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """As ``Module._apply``. The daemon's shadow stays where it is, and none gets narrower."""
        self.take_writes()
        kinds = {key: function(member.kind) for key, member in self.members.items()}
        if self._views.stamps or any(kind.is_meta for kind in kinds.values()):
            self.fill()._apply(function)
            self._compare()
        else:
            with self._as_it_is():
                for entry in members_of(self.shell):
                    if entry.name not in self.members:
                        entry.tensor.data = function(entry.tensor.data)
        for key, kind in kinds.items():
            self.members[key].kind = kind
            self.average.widen(kind.dtype)
        self._place()

    def move(self, device: Any, dtype: torch.dtype | None = None) -> None:
        if device is not None or dtype is not None:
            self.convert(lambda t: t.to(device, dtype if t.is_floating_point() else None))

    @contextlib.contextmanager
    def on_host(self, values: Mapping[str, Tensor] | None = None) -> Iterator[nn.Module]:
        """Yields the module around host tensors in the shadow's dtype, by default the average."""
        values = self.read() if values is None else values
        with self._as_it_is():
            own = {key: (t, t.data) for key, t in self._tensors().items() if is_plain(t)}
            try:
                for key, (tensor, _) in own.items():
                    tensor.data = values[key]
                yield self.shell
            finally:
                for tensor, data in own.values():
                    tensor.data = data

    def load(self, state: Mapping[str, Any], assign: bool = False) -> tuple[list[str], list[str]]:
        """Returns the missing and the unexpected keys. On an error nothing plain has changed."""
        self.take_writes()
        if not all(map(is_plain, self._present().values())):
            missing, unexpected = self.fill().load_state_dict(state, strict=False, assign=assign)
            self._compare()
            self.average.load(None)
            return missing, unexpected
        try:
            current = self.average.read()
        except Error:
            # A whole checkpoint needs nothing from a daemon that has died.
            if any(member.path not in state for member in self.members.values()):
                raise
            current = {k: torch.zeros_like(v, device="cpu") for k, v in self.average.like.items()}
        values = host_copy({key: value.to(widened(value)) for key, value in current.items()})
        del current
        try:
            with self.on_host(values):
                missing, unexpected = self.shell.load_state_dict(state, strict=False)
        finally:
            self._views.stamp(self._present())
        self.average.load(values)
        self.settle()
        self._refresh()
        return missing, unexpected

    @property
    def _is_teacher(self) -> bool:
        return self._was_in_use and self._uses_in_a_row + 1 >= _USES_OF_A_TEACHER

    def _is_wanted(self) -> bool:
        """Whether it was asked for since the last update, or one of its modules is held."""
        if self._was_asked_for or self._is_supplied:
            return True
        return bool(self._holders.alone and self._holders.parts({}, ()))

    def _has_statistics_in_training(self) -> bool:
        with self._as_it_is():
            is_training = any(m.training and len(m._buffers) > 0 for m in self.shell.modules())
        return is_training and bool(self.keys(is_buffer))

    def _can_teach(self, key: str, tensor: Tensor) -> bool:
        return key not in self.average.in_trainer.values and is_plain(tensor)

    def _choose(self, model: nn.Module) -> list[Entry]:
        """Notes the names of all its tensors, and returns those that have an average."""
        entries = members_of(model)
        self._names = [entry.name for entry in entries]
        if not self._saved_only:
            return entries
        saved = {id(entry.tensor) for entry in entries_of(model)}
        return [entry for entry in entries if id(entry.tensor) in saved]

    def _watch(self) -> None:
        """Starts to watch a module that has its values."""
        self._absence: Absence | None = None
        self._structure = Structure(self.shell)
        self._rules: dict[object, Rules] = {}
        self._was_given = self._was_walked = False
        self._staying = frozenset()
        self._holders = Holders(self.shell)
        self._place()

    def _place(self) -> None:
        self.average.in_trainer.place({key: m.kind.device for key, m in self.members.items()})

    def _describe(self, entries: list[Entry]) -> None:
        for entry in entries:
            form, member = Form.of(entry.tensor), self.members[entry.name]
            member.layout, member.kind = form.layout, form.kind
        self._place()

    def _hand_out(self, *, is_walked: bool) -> nn.Module:
        if not self._holders.alone:
            torch.compiler.disable(self._count_alone)()
        if self._absence is not None:
            self._absence.is_walked = is_walked
            # Neither kind of compiled code reaches its tensors in a way that can be seen.
            if self._structure.is_scripted or torch.compiler.is_compiling():
                self._absence.end()
        return self.shell

    def _as_it_is(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._absence is None else self._absence.suspended()

    def _entries(self) -> list[Entry]:
        with self._as_it_is():
            return [entry for entry in members_of(self.shell) if entry.name in self.members]

    def _tensors(self) -> dict[str, Tensor]:
        return {entry.name: entry.tensor for entry in self._entries()}

    def _present(self) -> dict[str, Tensor]:
        stamps = self._views.stamps
        return {key: t for key, t in self._tensors().items() if key in stamps} if stamps else {}

    def _compare(self) -> None:
        """Gives the average whatever is new in the module."""
        with self._as_it_is():
            entries = members_of(self.shell)
        if [entry.name for entry in entries] == self._names and not self._structure.has_changed():
            absent = () if self._absence is None else self._absence.forms
            there = (e for e in entries if e.name in self.members and e.name not in absent)
            self._views.take_writes({entry.name: entry.tensor for entry in there})
            return
        entries = self._choose(self.fill())
        others = [key for key in self.average.like if key not in self.members]
        tensors = {entry.name: entry.tensor for entry in entries}
        keys = list(dict.fromkeys([*tensors, *others]))
        self._views.take_writes(tensors, None if keys == list(self.average.like) else keys)
        self.average.naming = name_members(self.shell, tensors)
        self.members = {e.name: self.members.get(e.name) or member_of(e) for e in entries}
        self._structure, self._rules = Structure(self.shell), {}
        self._describe(entries)
        del entries, tensors
        self._count_alone()

    def _count_alone(self) -> None:
        self.average.pusher.teach({})  # It holds the tensors too.
        with self._as_it_is():
            self._holders.count_alone(self._tensors())

    def _held(self) -> frozenset[str]:
        """The parts that would be wrong for whoever holds them, if the module were emptied."""
        if not self.is_filled:
            return frozenset()
        if not self._holders.alone:
            self._count_alone()
        tensors, stamps = self._tensors(), self._views.stamps
        listed = {k for k, t in tensors.items() if self._was_walked and can_be_absent_in_sight(t)}
        # An alias of the memory that the trainer averages in follows it in any case.
        aliased = {
            k for k, t in tensors.items() if stamps.get(k) and is_plain(t) and has_aliases(t)
        }
        return frozenset((self._holders.parts(tensors, listed) | aliased) - self._staying)

    def _refresh(self) -> None:
        if self._views.stamps:
            present = self._present()
            if is_resident := any(map(is_sharded, present.values())):
                self.average.advice.of_sharded_module()
            what = None if self._is_supplied or is_resident else "the averaged module"
            self._views.refresh(present, what)

    def _empty(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            forms: dict[str, Form] = {key: self.members[key] for key in tensors}
            self._absence = Absence(self._views, self.shell, tensors, forms)
