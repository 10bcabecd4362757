"""A short soak. `python tests/support/soak.py` makes a long one."""

import contextlib
import os

from soak import leaks, soak


def test_nothing_piles_up_but_a_leak_that_is_planted():
    with contextlib.ExitStack() as planted:
        samples = soak(3000, lambda: planted.enter_context(open(os.devnull)))
    assert leaks(samples) == [("trainer", "descriptors")]
