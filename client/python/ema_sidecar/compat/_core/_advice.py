"""Tells a drop-in's user what makes it slower than its original, or unlike that."""

import warnings
from collections.abc import Collection

from ema_sidecar._errors import AverageWarning, logger
from ema_sidecar._torch._differences import names_text


class Advice:
    """Says each thing once. Sizes are in bytes.

    Attributes:
        name: Of the model.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._said: set[str] = set()

    def warn(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(f'model "{self.name}": {text}', AverageWarning, stacklevel=3)

    def of_lacking(self, keys: Collection[str]) -> None:
        names = names_text(sorted(keys))
        self.warn("lacking", f"the model has no {names}, so that average stays as it is")

    def of_whole_in_trainer(self, why: str, size: int, is_served: bool) -> None:
        readers = "each update copies it to the daemon" if is_served else "no Client can read it"
        self.warn(
            "whole",
            f"{why}, so the average is kept in the trainer: it takes {size / 2**20:.1f} MiB there, "
            f"each update waits for the arithmetic as the original's does, and {readers}",
        )

    def of_part_in_trainer(self, why: str, size: int, count: int) -> None:
        self._log(
            "part",
            f"{why}, so the trainer averages {count} tensors itself: they take "
            f"{size / 2**20:.1f} MiB there, and each update waits for their arithmetic",
        )

    def of_fetches(self, size: int) -> None:
        self._log(
            "fetches",
            f"the whole average ({size / 2**20:.1f} MiB) is fetched from the daemon after each "
            "update, which is slower than the original; use its tensors less often",
        )

    def of_holder(self, what: str) -> None:
        self._log(
            "fetches",
            f"something holds {what}, so each update waits for the daemon and refreshes it; to "
            "avoid that, ask for it each time it is needed",
        )

    def of_teacher(self) -> None:
        self._log(
            "fetches",
            "the averaged module is in use after each update, so it keeps its memory, and each "
            "update waits for the daemon; Tracker.teach() with lag=1 overlaps the two",
        )

    def of_sharded_module(self) -> None:
        self._log(
            "fetches",
            "the averaged module is sharded, so it keeps its memory, and each update waits for the "
            "daemon and refreshes it; a Tracker with use_average() has neither cost",
        )

    def _log(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning('model "%s": %s', self.name, text)
