"""Transient models, and the holds that keep them."""

import queue

import pytest

import ema_sidecar as es
from ema_sidecar import _native
from harness import process_state, wait_until


class Attached:
    """An Attach stream."""

    def __init__(self, raw, *holds):
        self.requests = queue.Queue()
        self.responses = raw.stub.Attach(iter(self.requests.get, None))
        self.id = next(self.responses).connection_id
        for name in holds:
            self.requests.put(raw.api.AttachRequest(hold=name))
            assert next(self.responses).held == name

    def end(self):
        """Returns when the daemon has dealt with the end."""
        self.requests.put(None)
        assert list(self.responses) == []


def finish(raw):
    raw.stub.Finish(raw.api.FinishRequest(name=raw.name, tracker_id=raw.tracker_id))


@pytest.mark.parametrize("crashes", [False, True])
def test_a_transient_model_goes_with_its_run(connect, daemon, crashes):
    raw = connect(daemon)
    trainer, other = Attached(raw), Attached(raw, "another name")
    raw.register(transient=True, connection_id=trainer.id)
    Attached(raw, raw.name).end()
    raw.check_untouched()
    trainer.end() if crashes else finish(raw)
    assert raw.name not in daemon.client.models()
    assert f"event=deleted model={raw.name} reason=transient" in daemon.log
    other.end()
    trainer.end()


def test_the_last_hold_takes_the_model_with_it(connect, daemon):
    raw = connect(daemon)
    early = Attached(raw, "another name", raw.name)
    raw.register(transient=True)
    finish(raw)
    late = Attached(raw, raw.name, raw.name)
    early.end()
    assert raw.pull() == (0, (0, 0, 0, 0))
    late.end()
    assert raw.name not in daemon.client.models()


@pytest.mark.parametrize("transient", [False, True])
def test_the_newest_run_says_whether_a_model_is_transient(connect, daemon, transient):
    raw = connect(daemon)
    raw.register(transient=not transient)
    assert raw.register(transient=transient, if_exists="IF_EXISTS_RESUME").resumed
    hold = Attached(raw, raw.name)
    finish(raw)
    hold.end()
    assert (raw.name in daemon.client.models()) != transient


def test_a_name_that_no_model_can_have_is_not_held(raw, daemon, new_link):
    responses = raw.stub.Attach(iter([raw.api.AttachRequest(hold="a\nb")]))
    raw.refused(lambda: list(responses), "INVALID_ARGUMENT", "control character")
    assert "1 to 255 bytes" in new_link(daemon).ask(hold={"name": ""}).refused.message


@pytest.mark.parametrize("server", ["daemon", "tcp_daemon"])
def test_dropping_the_clients_hold_ends_it(request, connect, server):
    daemon = request.getfixturevalue(server)
    raw = connect(daemon)
    hold = _native.Client(daemon.address, 30).hold(raw.name)
    raw.register(transient=True)
    finish(raw)
    assert raw.name in daemon.client.models()
    del hold
    wait_until(lambda: raw.name not in daemon.client.models())


def test_a_hold_gives_up_on_a_daemon_that_never_comes(new_daemon):
    with pytest.raises(es.Unavailable, match="cannot reach a daemon"):
        _native.Client(new_daemon().address, 0.1).hold("model")


def test_a_killed_holders_forked_child_keeps_nothing(connect, daemon, script):
    holder = script("""
        import signal
        hold = es._native.Client("", 30).hold(NAME)
        if os.fork() == 0:
            print(os.getpid())
        signal.pause()
    """)
    child = int(holder.stdout.readline())
    raw = connect(daemon)
    raw.register(transient=True)
    finish(raw)
    assert raw.name in daemon.client.models()
    holder.kill()
    wait_until(lambda: raw.name not in daemon.client.models())
    assert process_state(child) in ("R", "S")


def test_a_process_with_holds_exits_cleanly(tcp_daemon, script):
    code = f"""
        holds = [es._native.Client(at, 30).hold(NAME) for at in ("", "{tcp_daemon.address}")]
    """
    assert script(code).succeed() == ("", "")
