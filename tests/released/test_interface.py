"""Programs that were written against a release keep working."""

import pytest

import interface

# The second argument takes a path still, and a flag too. test_fme.py holds that.
WIDENED = {"ema_sidecar.compat.fme.EMAConfig.__init__(#2 is resume_ema_ckpt_path)"}


@pytest.mark.parametrize("part", interface.FACTS)
def test_all_that_was_released_is_still_there(part):
    released = set((interface.HERE / f"{part}.txt").read_text().splitlines())
    assert released
    assert sorted(released - WIDENED - set(interface.FACTS[part]())) == []
