"""A counter orders a model's trainers.

A trainer that a daemon let in before its clock was set back has a number in the future.
"""

import time

import pytest

from harness import wait_until

HOUR = 3600 * 10**9
STATE = {"tracks": [{}]}


@pytest.fixture
def early():
    return {"run_id": "early", "tracker_id": 7, "since": time.time_ns() + HOUR}


def identity(response):
    return {"run_id": response.run_id, "tracker_id": response.tracker_id, "since": response.since}


def is_refused(raw, run):
    for state in (STATE, None):
        kept = raw.tracker_id
        raw.refused(
            lambda state=state: raw.register(recovery=run, state=state),
            "PERMISSION_DENIED",
            "taken it over",
        )
        raw.tracker_id = kept


def restart(daemon, connect):
    daemon.restart(elsewhere=True)
    return connect(daemon)


@pytest.mark.parametrize("how", ["IF_EXISTS_RESUME", "IF_EXISTS_REPLACE"])
@pytest.mark.parametrize("first_back", ["early", "late"])
def test_the_later_trainer_wins_at_its_daemon_and_at_the_next(
    how, first_back, early, new_daemon, connect
):
    daemon = new_daemon("--no-checkpoints").start()
    raw = connect(daemon)
    raw.register(recovery=early, state=STATE)
    late = identity(raw.register(if_exists=how))
    assert late["since"] > early["since"]
    is_refused(raw, early)

    raw = restart(daemon, connect)
    if first_back == "early":
        raw.register(recovery=early, state=STATE)
    raw.register(recovery=late, state=STATE)
    is_refused(raw, early)
    raw.check_untouched()


def test_a_daemon_keeps_its_own_trainer_against_one_that_it_never_knew(early, new_daemon, connect):
    raw = connect(new_daemon("--no-checkpoints").start())
    own = identity(raw.register())
    is_refused(raw, early)
    raw.register(recovery=own)
    raw.check_untouched()


def test_the_counter_outlives_a_daemon_that_wrote_no_checkpoint(early, new_daemon, connect):
    daemon = new_daemon().start()
    connect(daemon).register(recovery=early, state=STATE, transient=True)
    wait_until((daemon.state / "order").exists)
    assert restart(daemon, connect).register().since > early["since"]


def test_a_damaged_counter_is_logged_and_the_checkpoints_stand_in(early, new_daemon, connect):
    daemon = new_daemon().start()
    connect(daemon).register(recovery=early, state=STATE)
    daemon.client.checkpoint()
    wait_until((daemon.state / "order").exists)
    (daemon.state / "order").write_text("soon")
    assert restart(daemon, connect).register(name="other").since > early["since"]
    assert "order holds no number" in daemon.log


def test_no_claim_makes_the_counter_overflow(early, new_daemon, connect):
    raw = connect(new_daemon("--no-checkpoints").start())
    raw.register(recovery=early | {"since": 2**63 - 1}, state=STATE, name="other")
    first = raw.register().since
    assert raw.register(if_exists="IF_EXISTS_REPLACE").since > first > early["since"]
