"""Programs that were written against a release keep working."""

import re

import pytest

import interface

# The second argument takes a path still, and a flag too. test_fme.py holds that.
WIDENED = {"ema_sidecar.compat.fme.EMAConfig.__init__(#2 is resume_ema_ckpt_path)"}


def required(fact):
    function, _, names = fact.partition(" requires ")
    return function, set(re.findall(r"\w+", names)) if names else None


def requires_less(fact, needed):
    function, names = required(fact)
    return names is not None and function in needed and needed[function] <= names


@pytest.mark.parametrize("part", interface.FACTS)
def test_all_that_was_released_is_still_there(part):
    released = set((interface.HERE / f"{part}.txt").read_text().splitlines())
    assert released
    present = set(interface.FACTS[part]())
    needed = dict(required(fact) for fact in present if " requires " in fact)
    gone = [fact for fact in released - WIDENED - present if not requires_less(fact, needed)]
    assert sorted(gone) == []
