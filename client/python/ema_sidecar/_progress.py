"""A progress bar for calls that count bytes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

# A call that is over sooner shows no bar, unless one was asked for.
_DELAY_SECONDS = 0.5


@contextlib.contextmanager
def progress_bar(title: str, shown: bool | None) -> Iterator[Callable[[int, int], None]]:
    """Yields what to tell the bytes done and due. None shows it on a terminal or in a notebook."""
    if callable(shown):
        raise TypeError("progress is True, False or None, and not a function")
    delay = 0 if shown else _DELAY_SECONDS
    if shown is None:
        shown = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not shown:
        yield lambda _done, _total: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=title, unit="B", unit_scale=True, delay=delay) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
