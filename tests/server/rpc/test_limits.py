"""Each limit refuses by name, and readers that stall or die cost a trainer nothing."""

import contextlib
import json
import os
import queue
import re
import signal
import subprocess

import grpc
import pytest
import torch

import ema_sidecar as es
from harness import BIN, SANITIZED, emactl, memory_files, wait_until

MIB = 1 << 20
INVALID, EXHAUSTED = "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"
TRACK = {"name": "t", "schedule": {"uniform": {}}}


def mebibytes(count):
    return {"w": torch.zeros(count * MIB // 4)}


def push(tracker, weights):
    """With a decay of 0, the average of each step is that step's number."""
    weights["w"].fill_(tracker.step + 1)
    tracker.push(decay=0)
    tracker.wait()


def holds_its_step(snapshot):
    return bool((snapshot.state_dict()["w"] == snapshot.step).all())


def unless_limited(call):
    with contextlib.suppress(es.LimitReached):
        return call()


def buffer_bytes(daemon):
    """The tracks that the daemon still has open, without their room to slide."""
    return sum(size // MIB * MIB for size in memory_files("ema-shadow", daemon.process.pid))


def test_a_registration_past_a_limit_is_refused_before_the_rest_is_sent(new_daemon, connect, api):
    limits = {"models": 1, "tensors": 2, "tracks": 2, "name-bytes": 14, "rank": 3}
    limits |= {"tensor-name-bytes": 5, "memory": MIB}
    daemon = new_daemon(*(f"--max-{key}={value}" for key, value in limits.items())).start()
    raw = connect(daemon)
    raw.register()

    def refused(limit, code, tensor=None, **fields):
        header = {"name": raw.name, "tracks": [TRACK], "tensor_count": 1, **fields}
        requests = queue.Queue()  # The stream stays open, so the daemon cannot have read it all.
        requests.put(api.RegisterRequest(header=header | {"if_exists": "IF_EXISTS_REPLACE"}))
        if tensor:
            tensors = [{"name": "a", "dtype": "DTYPE_FLOAT32", **tensor}]
            requests.put(api.RegisterRequest(manifest={"tensors": tensors}))
        words = f"the limit is {limits[limit]} (emad --max-{limit})"
        raw.refused(lambda: raw.stub.Register(iter(requests.get, None), timeout=60), code, words)
        requests.put(None)

    refused("models", EXHAUSTED, name="second")
    refused("tensors", INVALID, tensor_count=3)
    refused("tensors", INVALID, {"aliases": ["b", "c"]})
    refused("tracks", INVALID, tracks=[TRACK] * 3)
    refused("name-bytes", INVALID, name="ü" * 8)
    refused("name-bytes", INVALID, tracks=[TRACK | {"name": "t" * 15}])
    refused("tensor-name-bytes", INVALID, {"name": "longer"}, tensor_count=2)
    refused("tensor-name-bytes", INVALID, {"aliases": ["longer"]})
    refused("rank", INVALID, {"shape": [1] * 4}, tensor_count=2)
    refused("memory", EXHAUSTED, {"shape": [MIB // 8]})
    raw.check_untouched()

    # Just at each limit, and in the place of the one model.
    tensors = [{"name": "fives", "shape": [1, 1, 2]}, {"name": "b"}]
    raw.register(tensors, tracks=[TRACK, TRACK | {"name": "u" * 14}], if_exists="IF_EXISTS_REPLACE")
    raw.push(raw.floats(2, 2, 2, 2))
    assert raw.pull() == (1, (2, 2, 2, 2))


def test_the_default_budget_is_most_of_the_machine_at_most(daemon):
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < int(re.search(r"max_memory=(\d+)", daemon.log)[1]) <= 0.8 * machine


@pytest.mark.parametrize("flag", ["--max-memory=8X", "--max-models=0", "--max-tracks=65"])
def test_a_limit_that_cannot_be_is_refused(flag):
    result = subprocess.run([BIN / "emad", flag, "--device=none"], capture_output=True, text=True)
    assert result.stderr.startswith(f"emad: {flag.split('=')[0]}: ")


def test_past_the_budget_readers_are_refused_and_never_the_trainer(new_daemon, track, name):
    daemon = new_daemon("--max-memory", "3.5MiB").start()
    weights = mebibytes(1)
    tracker = track(weights, address=daemon.address)
    held = []
    for _ in range(2):
        held.append(daemon.client.snapshot(name))
        push(tracker, weights)
    for _ in range(3):
        with pytest.raises(es.LimitReached, match=r"limit is 3670016 \(emad --max-memory\)"):
            daemon.client.snapshot(name)
        push(tracker, weights)
    with pytest.raises(es.LimitReached, match="--max-memory"):
        track(mebibytes(1), address=daemon.address, name="other")
    assert buffer_bytes(daemon) == 3 * MIB

    # The trainer's own snapshots overdraw it by one buffer, however many they are.
    for _ in range(3):
        held.append(tracker.snapshot())
        assert tracker.state_dict()["step"] == tracker.step
        assert unless_limited(lambda: daemon.client.snapshot(name)) is None
        push(tracker, weights)
    assert buffer_bytes(daemon) <= 4 * MIB
    assert [snapshot.step for snapshot in held] == [0, 1, 5, 6, 7]
    assert all(map(holds_its_step, held))
    held.clear()
    assert wait_until(lambda: unless_limited(lambda: daemon.client.snapshot(name))).step == 8


def test_casts_and_what_readers_keep_of_a_deleted_model_count(new_daemon, track, name):
    daemon = new_daemon("--max-memory", "5.5MiB", "--no-checkpoints").start()
    track(mebibytes(1), address=daemon.address).close()
    held = [daemon.client.snapshot(name, dtype=torch.float64), daemon.client.snapshot(name)]
    with pytest.raises(es.LimitReached, match="--max-memory"):
        held += [daemon.client.snapshot(name, dtype=torch.float64) for _ in range(2)]
    daemon.client.delete(name)
    with pytest.raises(es.LimitReached, match=f"{3 * MIB} bytes are in use"):
        track(mebibytes(3), address=daemon.address)
    assert all(map(holds_its_step, held))
    held.clear()
    wait_until(lambda: buffer_bytes(daemon) == 0)
    track(mebibytes(3), address=daemon.address)


def test_a_trainer_that_allows_no_update_in_place_needs_room_for_its_spare(
    new_daemon, connect, track
):
    daemon = new_daemon("--max-memory", "2.5MiB").start()
    raw, model = connect(daemon), ([{"name": "w", "shape": [MIB // 4]}], bytes(MIB))
    raw.register(*model)
    assert buffer_bytes(daemon) == 2 * MIB
    raw.stub.Finish(raw.api.FinishRequest(name=raw.name, tracker_id=raw.tracker_id))
    track(mebibytes(1), address=daemon.address, name="other")
    resume = {"if_exists": "IF_EXISTS_RESUME"}
    raw.refused(lambda: raw.register(*model, **resume), EXHAUSTED, "--max-memory")
    assert raw.register(*model, **resume, in_place=True).resumed


def test_readers_that_stall_count_as_holding_until_they_go(
    new_daemon, track, connect, new_link, api, name
):
    daemon = new_daemon("--max-snapshots", "3").start()
    weights = mebibytes(16)
    tracker = track(weights, address=daemon.address)
    raw = connect(daemon, ("grpc.http2.bdp_probe", 0))
    unread = raw.stub.Snapshot(api.SnapshotRequest(name=name))
    next(unread)
    push(tracker, weights)
    deaf = new_link(daemon)
    list(raw.stub.Snapshot(api.SnapshotRequest(name=name, connection_id=deaf.id)))
    # A process that has a snapshot mapped, and is stopped.
    mapped = daemon.client.snapshot(name)
    stopped = os.fork()
    if stopped == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)
    try:
        del mapped
        for _ in range(3):
            with pytest.raises(es.LimitReached, match=r"limit is 3 \(emad --max-snapshots\)"):
                daemon.client.snapshot(name)
            push(tracker, weights)
        assert holds_its_step(tracker.snapshot())
    finally:
        os.kill(stopped, signal.SIGKILL)
        os.waitpid(stopped, 0)
    held = [daemon.client.snapshot(name)]
    deaf.socket.close()
    held.append(daemon.client.snapshot(name))
    assert unless_limited(lambda: daemon.client.snapshot(name)) is None
    assert b"".join(part.data for part in unread) == bytes(16 * MIB)
    assert daemon.client.snapshot(name).step == 4


@pytest.mark.parametrize("address", [None, "127.0.0.1:0"])
def test_readers_connections_are_limited_and_a_trainer_still_gets_in(
    new_daemon, track, connect, api, name, address
):
    daemon = new_daemon("--max-connections", "2", address=address).start()
    raw = connect(daemon)
    watch = raw.stub.Watch(api.WatchRequest(name=name))
    next(watch)
    hold = es._native.Client(daemon.address, 30).hold(name)
    weights = mebibytes(1)
    tracker = track(weights, address=daemon.address)
    push(tracker, weights)
    assert holds_its_step(tracker.snapshot())
    for read in (
        lambda: daemon.client.snapshot(name),
        lambda: next(daemon.client.watch(name)),
        lambda: es._native.Client(daemon.address, 30).hold(name),
    ):
        with pytest.raises(es.LimitReached, match=r"limit is 2 \(emad --max-connections\)"):
            read()
    del hold
    assert wait_until(lambda: unless_limited(lambda: daemon.client.snapshot(name))).step == 1


@pytest.mark.skipif(SANITIZED, reason="the leak check cannot trace a process of two users")
@pytest.mark.skipif(os.getuid() != 0, reason="only root can become a user with no other threads")
def test_watches_leave_threads_for_trainers(new_daemon, track, connect, api, name):
    daemon = new_daemon("--threads=1", address="127.0.0.1:0")
    # Only the real user counts for the limit, and only without root's capabilities.
    user = ["setpriv", f"--ruid={2**30 + os.getpid()}", "--bounding-set=-all", "--inh-caps=-all"]
    daemon.command = ["prlimit", "--nproc=80", *user, *daemon.command]
    weights = mebibytes(1)
    tracker = track(weights, address=daemon.start().address)
    raw, watches = connect(daemon), []

    def trains(trainer):
        push(trainer, weights)
        return daemon.client.checkpoint(trainer.name) == trainer.step

    def watch_and_stay():
        for _ in range(80):
            watches.append(raw.stub.Watch(api.WatchRequest(name=name)))
            next(watches[-1])

    assert trains(tracker)
    words = "no room for a reader.*ulimit -u of emad is 80"
    with pytest.raises(grpc.RpcError, match=words) as caught:
        watch_and_stay()
    assert caught.value.code().name == EXHAUSTED
    assert len(watches) > 8
    assert trains(tracker)
    assert trains(track(weights, address=daemon.address, name="new"))


def test_connections_that_do_nothing_make_way(new_daemon, track, connect, new_link, name):
    daemon = new_daemon("--max-connections", "1").start()
    weights = mebibytes(1)
    tracker = track(weights, address=daemon.address)
    raw, requests = connect(daemon), queue.Queue()
    attached = raw.stub.Attach(iter(requests.get, None), timeout=60)
    next(attached)
    links = [new_link(daemon) for _ in range(66)]
    assert attached.code().name == "CANCELLED"
    requests.put(None)
    assert links[0].socket.recv(1) == b""
    assert "--max-connections" in daemon.log
    push(tracker, weights)
    assert daemon.client.snapshot(name).step == 1
    track(weights, address=daemon.address, name="other")


def test_a_gap_that_is_refused_changes_nothing(new_daemon, track, connect):
    daemon = new_daemon("--max-step-gap", "10").start()
    raw = connect(daemon)
    raw.register()
    words = "step 11 is 11 ahead of step 0; the limit is 10 (emad --max-step-gap)"
    raw.refused(lambda: raw.push(bytes(16), step=11), "OUT_OF_RANGE", words)
    raw.check_untouched()

    # Steps that are not due are never sent, and are no gap.
    weights = {"w": torch.zeros(1)}
    tracker = track(weights, es.Constant(0.9, every=30), address=daemon.address, name="other")
    with pytest.raises(es.StepError, match=re.escape(words)):
        tracker.push(step=11)
    weights["w"].fill_(1)
    for step in (10, 20, 30):
        tracker.push(step=step)
    assert tracker.snapshot().state_dict()["w"].item() == pytest.approx(1 - 0.9**30)


def test_names_stay_text(new_daemon, connect, tmp_path):
    daemon = new_daemon().start()
    raw = connect(daemon)
    odd = "ü\x9b2J\u202e\u2028\U000e0041"
    raw.name = "m" + odd
    tensor = {"name": "\x1b[2J\n" + odd, "dtype": "DTYPE_OPAQUE", "opaque_size": 8}
    tracks = [TRACK | {"name": odd}]
    run = {"run_id": odd, "tracker_id": 1}
    state = {"tracks": [{}]}
    raw.register([tensor | {"opaque_name": "\x1b"}], tracks=tracks, recovery=run, state=state)
    resume = {"tracks": tracks, "if_exists": "IF_EXISTS_RESUME"}
    words = r'"\033[2J\nü\u009b2J\u202e\u2028\U000e0041" has dtype \x07, registered as \x1b'
    other = [tensor | {"opaque_name": "\a"}]
    raw.refused(lambda: raw.register(other, **resume), "FAILED_PRECONDITION", words)

    def shown(*words):
        result = emactl("--address", daemon.address, *words)
        return result.stdout + result.stderr

    assert json.loads(shown("--json", "list"))[0]["name"] == raw.name
    assert r'name "\xff" is not UTF-8' in shown("stats", os.fsdecode(b"\xff"))
    texts = [shown("list"), shown("stats"), shown("--json", "stats"), shown("stats", odd)]
    texts += [shown("pull", raw.name, "-o", tmp_path / "file"), shown("delete", raw.name)]
    for text in (*texts, daemon.log):
        assert r"\u202e" in text
        assert text.replace("\n", "").isprintable(), ascii(text)
