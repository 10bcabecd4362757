"""Keeps the average behind a drop-in, wherever its values are."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar import _native, _open_trackers
from ema_sidecar._distributed._following import Leader
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._distributed._seat import Seat
from ema_sidecar._errors import Error, InvalidArgument, Mismatch, logger
from ema_sidecar._schedules import Constant, Schedule
from ema_sidecar._snapshot import Snapshot
from ema_sidecar._torch import _fsdp1, _loading
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._entries import Entry, Source, is_dtensor
from ema_sidecar._torch._saved_shards import laid_out_as
from ema_sidecar._torch._swap import Kept
from ema_sidecar._torch._values import can_average, is_finite, overflows
from ema_sidecar.compat._core import _sharding
from ema_sidecar.compat._core._advice import Advice
from ema_sidecar.compat._core._in_trainer import Blend, InTrainer
from ema_sidecar.compat._core._live import Rules, check_shape, find, lacking, parts_in
from ema_sidecar.compat._core._naming import Naming, name_members
from ema_sidecar.compat._core._pusher import Pusher
from ema_sidecar.compat._core._tensors import (
    check_has_memory,
    host_copy,
    is_integral,
    is_plain,
    is_same,
    outline,
    overwrite,
    widened,
)
from ema_sidecar.compat._options import Options, checked

_WIDE = torch.float64, torch.complex128
_FETCHES_BEFORE_ADVICE = 3
# The default of emad --max-step-gap.
_LONGEST_GAP = 10**9


class Averager:
    """Tensors by key, which move towards the weights of each update.

    The values wait in host memory from when they are set until the next update. From then on they
    are the daemon's, apart from those that it cannot average.

    Attributes:
        like: For each key, a meta tensor with the shape and the kind of dtype of its value.
        naming: Takes effect when the values next go to the daemon.
        in_trainer: Has the values that the daemon cannot average. The daemon gets copies.
        swaps: Those that are under way.
    """

    # Why the ranks' sharded weights are not those of one model, if they are not.
    _discord = ""
    _has_dtensors = False

    def __init__(self, options: Options) -> None:
        self.like: dict[str, Tensor] = {}
        self.naming = Naming()
        self.in_trainer = InTrainer()
        self.swaps: list[Kept] = []
        self._given_name, self._settings = checked(options)
        self.pusher = Pusher(self._given_name, self._settings, self.in_trainer.values)
        self.advice = Advice(self.pusher.name)
        self._leader: Leader | None = None
        self._waiting: dict[str, Tensor] | None = {}
        self._was_loaded = False
        # Whether the next update takes its step from the drop-in, and looks for a leader.
        self._starts_anew = True
        self._step = 0
        self._every = 1
        # As the drop-in gave them, and as they apply to its weights.
        self._given = self._rules = Rules()
        # The keys that were asked to be in the trainer, and a lasting reason for all to be.
        self._kept_here: frozenset[str] = frozenset()
        self._obstacle = ""
        self._weights: dict[str, Tensor] = {}
        # The last update before which the average was fetched, and how many in a row were so.
        self._updates = self._fetched_at = self._fetches = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy is independent: it has no optimizer, and no name that is in use."""
        keys = Options.__optional_keys__ - {"name", "optimizer"}
        options = {key: getattr(self._settings, key) for key in keys}
        if self.pusher.tracker is None and self._leader is None:
            options["name"] = self._given_name
        return {"options": options, "values": self.read(), "naming": self.naming}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Averager.__init__(self, state["options"])
        self.begin(state["values"], state["naming"])

    @property
    def is_waiting(self) -> bool:
        return self._waiting is not None

    @property
    def only_follows(self) -> bool:
        """Whether the next update will read no value of the weights."""
        return self._leader is not None and not self._starts_anew and not self.in_trainer.values

    def listed(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """For a sharded average, with a module's own in the place of those that FSDP2 gathered."""
        return _sharding.ungathered(parameters, self._has_dtensors)

    def end_loans(self, tensors: list[Tensor]) -> None:
        self.pusher.end_loans(list(filter(is_plain, map(_sharding.memory_of, tensors))))

    def widen(self, dtype: torch.dtype | None) -> None:
        """Makes the shadow float64 if `dtype` is. Nothing makes it narrower."""
        if dtype in _WIDE and self._settings.shadow_dtype != torch.float64:
            self._waiting = self.read()
            self._settings.shadow_dtype = torch.float64

    def keep_in_trainer(self, keys: frozenset[str], why: str) -> None:
        """Has the trainer average these from the next update on."""
        self._kept_here |= keys
        if not keys <= self.in_trainer.values.keys():
            self._waiting = self.read()
            self.advice.of_part_in_trainer(why, self._size_of(keys), len(keys))

    def read(self) -> dict[str, Tensor]:
        """Host tensors, with every earlier update in them. Later updates leave them as they are."""
        return self.peek(self.like.keys()) | host_copy(self.in_trainer.values)

    def peek(self, keys: Collection[str]) -> dict[str, Tensor]:
        """As `read`, but what the trainer averages is not copied, and changes with an update."""
        own = self.in_trainer.values
        others = self._fetch() if any(key not in own for key in keys) else {}
        return {key: own[key] if key in own else others[key] for key in keys}

    def begin(self, values: Mapping[str, Tensor], naming: Naming) -> None:
        """Sets the initial values."""
        self._wait_with(host_copy(values))
        self.naming, self._starts_anew = naming, True

    def load(self, values: Mapping[str, Tensor] | None) -> None:
        """Takes a checkpoint's values, as every rank does. With None, only the step is new."""
        self._wait_with(self.read() if values is None else host_copy(values))
        self._starts_anew = self._was_loaded = True

    def reshape(self, values: Mapping[str, Tensor]) -> None:
        """Takes the same average in other tensors, which the next update names anew."""
        self._wait_with(dict(values))
        self.naming = Naming()

    def amend(self, values: Mapping[str, Tensor], keys: list[str] | None = None) -> None:
        """Overwrites or adds values. With `keys`, it has just those afterwards, in that order.

        On a rank that follows, what the leader pushes lasts only until the next update.
        """
        if keys is None and all(self.in_trainer.can_set(*item) for item in values.items()):
            self.in_trainer.set(values)
            return
        keys = list(self.like | dict(values)) if keys is None else keys
        merged = self.peek([key for key in keys if key not in values]) | host_copy(values)
        self._wait_with({key: merged[key] for key in keys})
        self._was_loaded = True

    def write(self, targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
        """Copies a value into each target. On an error or an interrupt, none or all are written."""
        for key, target in targets.items():
            name = self.naming.of(key)[0]
            check_has_memory(name, target)
            check_shape(name, target, values[key])
            value = _sharding.memory_of(values[key])
            can_overflow = is_plain(value) and can_average(value)
            if can_overflow and not is_integral(target) and overflows(value, target.dtype):
                raise InvalidArgument(f'tensor "{name}": a value overflows {target.dtype}')
        self.end_loans(list(targets.values()))
        pairs = [(t, values[key]) for key, t in targets.items() if not is_same(t, values[key])]
        _loading.write_each(pairs[::-1], overwrite)
        _native.complete(lambda: _sharding.drop_gathered(targets.values()))

    def update(
        self,
        source: Source,
        decay: float,
        schedule: Callable[[], Schedule],
        rules: Rules,
        step: int | None = None,
        blend: Blend | None = None,
    ) -> None:
        """Moves the average towards `source`, with exactly `decay` however far `step` is ahead.

        Args:
            schedule: Gives the nearest to the drop-in's own decays. It is shown in the stats, and
                its ``every`` says which steps to expect.
            step: The drop-in's counter, which readers see unless it stands still or goes back.
            blend: Moves the keys that are `Rules.custom`, unless the decay is 0.
        """
        decay, step = float(decay), None if step is None else int(step)
        if not math.isfinite(decay):
            raise InvalidArgument(f"the decay must be a finite number, not {decay}")
        _open_trackers.close_abandoned()
        if not self.like:
            return
        if isinstance(source, dict):
            # The same dict each time lets the tracker see at a glance that nothing has changed.
            self._weights = self._weights if self._waiting is None else {}
            self._weights.update(source)
            source = self._weights
        if not 0 <= decay <= 1 and not self._obstacle:
            self._waiting = self.read()
            self._obstacle = f"the decay {decay} is not between 0 and 1"
        self._updates += 1
        own, has_moved = self.in_trainer, False
        if self._waiting is None and (rules is self._given or rules == self._given):
            # A change of dtype or of ties needs a new registration. Any other raises again there.
            with contextlib.suppress(Mismatch):
                if own.values:
                    has_moved = own.update(source, self.like, decay, self._rules, blend)
                self._push(source, decay, step)
                return
        try:
            nearest = schedule()
        except (InvalidArgument, TypeError):
            nearest = Constant(min(max(decay, 0), 1))
        is_due = self._start(source, decay, nearest, self._for_weights(source, rules), step)
        self._given = rules
        if is_due:
            if own.values and not has_moved:
                own.update(source, self.like, decay, self._rules, blend)
            self._push(source, decay, step)

    def _fetch(self) -> Mapping[str, Tensor]:
        if self._waiting is not None:
            return self._waiting
        others = self.like.keys() - self.in_trainer.values.keys()
        if self._leader is None:
            values = self.pusher.values(others)
        else:
            with Snapshot(self._leader.snapshot(self._step)) as snapshot:
                self._leader.hold()  # The daemon may be a new one.
                with torch.inference_mode(False):
                    served = snapshot.state_dict()
            values = {key: served[self.naming.of(key)[0]] for key in others}
        if self._fetched_at != self._updates:
            self._fetches = self._fetches + 1 if self._fetched_at == self._updates - 1 else 1
            self._fetched_at = self._updates
        if self._fetches == _FETCHES_BEFORE_ADVICE:
            self.advice.of_fetches(self._size_of(self.like))
        return values

    def _wait_with(self, values: dict[str, Tensor]) -> None:
        for key in self.in_trainer.values.keys() - values.keys():
            del self.in_trainer.values[key]
        self.in_trainer.set(values)
        self._waiting, self._has_dtensors = values, any(map(is_dtensor, values.values()))
        self.like = {key: outline(value) for key, value in values.items()}

    def _push(self, source: Source, decay: float, step: int | None) -> None:
        if step is None or step - self._step > _LONGEST_GAP:
            step = 0
        step = max(step, (self._step // self._every + 1) * self._every)
        if (tracker := self.pusher.tracker) is not None:
            each = 0 if self._obstacle else decay ** (1 / (step - self._step))
            try:
                self.pusher.push(source, step, each)
            finally:
                self._step = tracker.step
        self._step = step

    def _for_weights(self, source: Source, rules: Rules) -> Rules:
        if not (lost := lacking(source, self.like.keys()) - rules.kept):
            return rules
        self.advice.of_lacking(lost)
        return dataclasses.replace(rules, kept=rules.kept | lost, lacking=lost)

    def _start(
        self, source: Source, decay: float, schedule: Schedule, rules: Rules, step: int | None
    ) -> bool:
        """Gives each value to the daemon, to another rank's model, or to the trainer.

        Returns whether the update is still to be made.
        """
        found = find(source, self.like, rules.kept)
        weights = {key: entry.tensor for key, entry in found.items()}
        if not self.naming.names and (root := _fsdp1.outermost(weights.values())) is not None:
            self.naming = name_members(root, weights)
        parts = parts_in(source, found, self.like, self.naming)
        self._shard_values(parts, weights)
        if decay == 0 and self._waiting is not None:
            # What `to_empty` has left would pass for a mask, which is copied for good.
            unset = (k for k, v in self._waiting.items() if is_plain(v) and not is_finite(v))
            sound = (k for k in unset if k in weights and is_plain(weights[k]))
            self.amend({k: weights[k] for k in sound if is_finite(weights[k].detach())})
        for tensor in (*weights.values(), *self.like.values()):
            self.widen(tensor.dtype)
        tensors = *weights.items(), *self.in_trainer.values.items(), *(self._waiting or {}).items()
        problems = ((key, _sharding.problem_of(one, parts.get(key, ()))) for key, one in tensors)
        unreadable = next(
            (f'the daemon cannot read "{self.naming.of(k)[0]}": {p}' for k, p in problems if p), ""
        )
        is_unserved = (rules.obstacle or self._obstacle) and self._given_name is None
        if parts and not unreadable and not is_unserved:
            unreadable = self._meet_shards(parts)
        here = set(rules.custom | self._kept_here)
        if obstacle := unreadable or rules.obstacle or self._obstacle:
            here = set(self.like)
            is_served = self._given_name is not None and not unreadable
            self.advice.of_whole_in_trainer(obstacle, self._size_of(here), is_served)
            if not is_served:
                self._take(here, weights)
                self.pusher.close()
                self._follow(None)
                self._waiting, self._starts_anew, self._rules = None, True, rules
                return True

        if cast := {key for key, weight in weights.items() if difference(self.like[key], weight)}:
            here |= cast
            why = "the model's dtypes are of another kind"
            self.advice.of_part_in_trainer(why, self._size_of(cast), len(cast))
        is_due = self._take_first_copy(weights, decay, schedule, step)
        # Buffers differ between replicas.
        shared = [k for k, w in weights.items() if isinstance(w, nn.Parameter) or w.requires_grad]
        shared = shared or list(weights)
        replicas = {key: _sharding.memory_of(weights[key]) for key in shared}
        seat = None if parts else self._take_seat(replicas, decay, schedule, step)
        if self._starts_anew:
            leader = None if seat is None or seat.leads else self._leader_of(seat, schedule.every)
        else:
            leader = self._leader
        if leader is None:
            with contextlib.nullcontext() if seat is None else seat.announcing():
                if not self._was_loaded and not parts:
                    self.pusher.check_name_is_free()
                self._waiting = self.read()
                self._follow(None)
                self._take(here, weights)
                run = self._step, schedule, rules, self.naming, Ranks.of_job() if parts else Ranks()
                self.pusher.load(source, self._waiting, *run)
        else:
            buffers = weights.keys() - shared
            self._take(here | buffers | self.in_trainer.values.keys(), weights)
            self.pusher.close()
            self._follow(leader)
            if buffers - here:
                why = "another rank pushes the weights"
                self.advice.of_part_in_trainer(why, self._size_of(buffers), len(buffers))
        self._waiting, self._starts_anew = None, False
        self._rules, self._every = rules, schedule.every
        return is_due

    def _shard_values(
        self, parts: Mapping[str, list[Entry]], weights: Mapping[str, Tensor]
    ) -> None:
        """Cuts those that were set before the model was sharded, or from a whole checkpoint."""
        waiting = self._waiting or {}
        cut = {
            key: laid_out_as(weights[key], _sharding.cut(waiting[key], parts[key][0]))
            for key in waiting.keys() & weights.keys()
            if is_dtensor(weights[key]) and is_plain(waiting[key]) and not parts[key][0].problem
        }
        if cut:
            self._wait_with(host_copy(waiting | cut))

    def _meet_shards(self, parts: Mapping[str, list[Entry]]) -> str:
        """Before a new run, the ranks agree on its name. Returns why they cannot share one."""
        if self._discord or not self._starts_anew:
            return self._discord
        check = (lambda: None) if self._was_loaded else self.pusher.check_name_is_free
        name = _sharding.common_name(parts, self.pusher.name, check, self._settings.timeout)
        if name is None:
            self._discord = "the ranks have different models, as in pipeline parallelism"
        elif self._given_name is None:
            self.pusher.name = name
        return self._discord

    def _take_first_copy(
        self, weights: Mapping[str, Tensor], decay: float, schedule: Schedule, step: int | None
    ) -> bool:
        """Sets the step that a new run starts from. Returns whether the update is still due."""
        if self._starts_anew and step is not None:
            self._step = max(step - schedule.every, 0)
            # A copy that comes before the schedule's first step is the registration itself.
            is_early = 0 < step < schedule.every and decay == 0
            memories = map(_sharding.memory_of, weights.values())
            if is_early and all(is_finite(memory.detach()) for memory in memories):
                self._wait_with(self.read() | host_copy(weights))
                self._step = step
                return False
        return True

    def _take(self, keys: set[str], weights: Mapping[str, Tensor]) -> None:
        values = self.peek([key for key in self.like if key in keys])
        self.in_trainer.take(values, weights, self._settings.shadow_dtype)

    def _take_seat(
        self, shared: Mapping[str, Tensor], decay: float, schedule: Schedule, step: int | None
    ) -> Seat | None:
        """For a new run, among the ranks that have the same weights."""
        if not self._starts_anew or (ranks := Ranks.of_job()).count == 1:
            return None
        name = self._given_name
        description = name, schedule, step, [(key, like.shape) for key, like in self.like.items()]
        compared = list(shared.values())
        # Averages that start apart stay apart. One name can stand for only one of them.
        if decay != 0 and name is None:
            compared += self.peek(shared.keys()).values()
        client, own = self._settings.client(), self.pusher.name
        if (seat := ranks.take_seat_by_description(client, own, description, compared)) is None:
            logger.info('model "%s": another rank has other weights, so this one has its own', own)
        return seat

    def _leader_of(self, seat: Seat, every: int) -> Leader:
        try:
            seat.hear()
        except Error as error:
            problem = f"rank {seat.leader} could not register it; see its error"
            raise Error(f'model "{seat.name}": {problem}') from error
        leader = Leader(seat, self._settings.client(), [every])
        leader.hold()
        return leader

    def _follow(self, leader: Leader | None) -> None:
        self._leader = leader
        self.advice.name = (leader or self.pusher).name

    def _size_of(self, keys: Collection[str]) -> int:
        least = self._settings.shadow_dtype
        return sum(self.like[k].numel() * widened(self.like[k], least).itemsize for k in keys)
