"""A short chaos run. `python tests/support/chaos.py` makes a long one."""

import pytest

from chaos import Rig, draw
from chaos_history import check


@pytest.mark.parametrize("local", [True, False], ids=["local", "tcp"])
def test_every_kind_of_fault_leaves_a_history_that_keeps_the_promises(local):
    events = Rig(1, local=local, timeout=3).run(draw(12, 1, local=local))
    assert check(events, local=local, timeout=3) == []
    assert {"snapshot", "outage", "outage over", "job killed"} <= {e["event"] for e in events}


@pytest.mark.parametrize(
    ("plant", "faults", "complaint"),
    [
        ("drop a step", [], "lacks steps that nobody reported: [5"),
        ("wrong decay", [], "and not"),
        ("keep no version", ["kill"] * 4, "a local trainer went back to a checkpoint"),
    ],
)
def test_the_check_finds_a_fault_that_is_planted(plant, faults, complaint):
    events = Rig(0, local=True, timeout=30, plant=plant).run(faults)
    assert any(complaint in problem for problem in check(events, local=True, timeout=30))
