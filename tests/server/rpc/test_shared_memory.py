"""The fd socket, and pushes that point into shared memory."""

import fcntl
import os
import queue
import socket
import struct
import tempfile

import grpc
import pytest
import torch

import ema_sidecar as es

INVALID = "INVALID_ARGUMENT"
CONFIRMED, COMMITTED, REVOKED = 3, 4, 5


@pytest.fixture
def link(new_link, daemon):
    return new_link(daemon)


def memfd(content=bytes(64), seals=fcntl.F_SEAL_SHRINK):
    file = os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b", buffering=0)
    file.write(content)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


def shared(link, first=None, **fields):
    tensors = [{"region_id": 1, "offset": 8, **(first or {})}, {"region_id": 1, "offset": 16}]
    return {"connection_id": link.id, "tensors": tensors, **fields}


@pytest.mark.parametrize(
    ("files", "offer", "words"),
    [
        (lambda: [memfd(seals=0)], {}, "not sealed"),
        (lambda: [memfd(bytes(63))], {}, "short: it holds 63 bytes, not 64"),
        (lambda: [memfd()], {"size": 2**64 - 1}, "short"),
        (lambda: [memfd()], {"size": 0}, "8 bytes or more"),
        (lambda: [tempfile.TemporaryFile(dir="/var/tmp")], {}, "memfd"),  # noqa: SIM115
        (lambda: [], {}, "one descriptor, not 0"),
        (lambda: [memfd(), memfd()], {}, "one descriptor, not 2"),
        (lambda: [memfd(seals=fcntl.F_SEAL_SHRINK | 8)], {"writable": True}, "cannot map"),
    ],
)
def test_a_bad_offer_is_refused_and_the_connection_goes_on(link, files, offer, words):
    refused = link.offer(files(), **offer).refused
    assert refused.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert words in refused.message
    assert link.offer([memfd(b"\x07" + bytes(63))]).offered.first_word == 7


def test_a_packet_that_is_no_request_is_refused(link):
    for packet in (b"\xff\xff\xff", bytes(5000)):
        link.socket.send(packet)
        assert link.receive().refused.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]


@pytest.mark.parametrize(
    ("first", "fields", "words"),
    [
        ({"offset": 60}, {}, 'tensor "a": 8 bytes at offset 60 run past the region\'s 64'),
        ({"offset": 2**64 - 4}, {}, "run past"),
        ({"offset": 2}, {}, "not a multiple of 4"),
        ({"region_id": 2}, {}, "region 2 has not been offered"),
        ({"strides": [14]}, {}, "run past"),
        ({"strides": [-1]}, {}, "negative or overflow"),
        ({"strides": [2**62]}, {}, "negative or overflow"),
        ({"strides": [1, 1]}, {}, "2 strides for the shape [2]"),
        ({}, {"tensors": []}, "locates 0 tensors, but must carry 2"),
        ({}, {"connection_id": 3}, "not open on the fd socket"),
        ({}, {"commit": {"region_id": 1}}, "not writable"),
    ],
)
def test_a_push_that_points_outside_its_memory_changes_nothing(raw, link, first, fields, words):
    link.offer([memfd(raw.floats(*[9] * 16))])
    raw.refused(lambda: raw.push(shared=shared(link, first, **fields)), INVALID, words)
    raw.check_untouched()


def test_a_region_is_read_with_its_strides_until_it_is_withdrawn(raw, link, api):
    link.offer([memfd(raw.floats(*range(16)))])
    raw.push(shared=shared(link, {"strides": [13]}))
    assert raw.pull() == (1, (1, 7.5, 2, 2.5))
    link.socket.send(api.FdRequest(withdraw={"region_id": 1}).SerializeToString())
    link.offer([memfd()], region_id=2)
    raw.refused(lambda: raw.push(step=2, shared=shared(link)), INVALID, "has not been offered")


@pytest.mark.parametrize(
    ("ticket", "state", "commits"),
    [(7, CONFIRMED, True), (7, REVOKED, False), (8, CONFIRMED, False)],
)
def test_the_commit_word_decides_whether_a_step_is_published(raw, link, ticket, state, commits):
    file = memfd(struct.pack("<II", ticket << 4 | state, 0) + raw.floats(*[2] * 14))
    link.offer([file], writable=True)
    past_the_end = shared(link, commit={"region_id": 1, "offset": 64})
    raw.refused(lambda: raw.push(shared=past_the_end), INVALID, "the commit word")
    raw.push(shared=shared(link, commit={"region_id": 1, "ticket": 7}))
    assert raw.pull() == ((1, (1, 1, 1, 1)) if commits else (0, (0, 0, 0, 0)))
    (word,) = struct.unpack("<I", os.pread(file.fileno(), 4, 0))
    assert word == ticket << 4 | (COMMITTED if commits else state)


def cast(tensor=None, **fields):
    tensors = [{"tensor": 1, "dtype": "DTYPE_FLOAT16", "offset": 64, **(tensor or {})}]
    return [{"region_id": 2, "tensors": tensors, **fields}]


@pytest.mark.parametrize(
    ("weight", "made"), [(6, struct.pack("<2e", 3, 3)), (torch.nan, bytes(4)), (1e6, None)]
)
def test_a_cast_has_the_track_as_the_push_leaves_it_unless_it_overflows(raw, link, weight, made):
    link.offer([memfd(raw.floats(*[weight] * 16))])
    link.offer([file := memfd(b"\xff" * 128)], region_id=2, size=128, writable=True)
    assert raw.push(shared=shared(link, casts=cast())).made_casts == (made is not None)
    written = os.pread(file.fileno(), 128, 0)
    assert written == b"\xff" * 64 + (made or written[64:68]) + b"\xff" * 60


@pytest.mark.parametrize(
    ("casts", "code", "words"),
    [
        (cast({"offset": 128}), INVALID, "4 bytes at offset 128 run past"),
        (cast({"offset": 2}), INVALID, "not a multiple of 64"),
        (cast({"tensor": 2}), INVALID, "tensor 2 is none that a push carries"),
        (cast({"tensor": -1}), INVALID, "tensor -1 is none that a push carries"),
        (cast({"dtype": "DTYPE_COMPLEX64"}), INVALID, "cannot become complex64"),
        (cast({"dtype": "DTYPE_INT8"}), INVALID, "cannot become int8"),
        (cast(region_id=1), INVALID, "not writable"),
        (cast(track="other"), "NOT_FOUND", 'no track "other"'),
    ],
)
def test_a_push_with_a_bad_cast_changes_nothing(raw, link, casts, code, words):
    link.offer([memfd(raw.floats(*[9] * 16))])
    link.offer([memfd(bytes(128))], region_id=2, size=128, writable=True)
    raw.refused(lambda: raw.push(shared=shared(link, casts=casts)), code, words)
    raw.check_untouched()


def test_shared_memory_is_refused_over_tcp(connect, tcp_daemon):
    raw = connect(tcp_daemon)
    raw.register()
    requests = queue.Queue()
    attached = raw.stub.Attach(iter(requests.get, None))
    weights = {"connection_id": next(attached).connection_id}
    raw.refused(lambda: raw.push(shared=weights), INVALID, "refused over TCP")
    requests.put(None)
    raw.check_untouched()


def test_a_trainer_that_allows_no_update_in_place_finds_a_track_that_has_slid_at_its_start(
    connect, daemon, new_link, track
):
    weights = {"a": torch.zeros(2), "b": torch.zeros(2)}
    tracker = track(weights, es.Constant(0.5))
    weights["b"] += 2
    tracker.push()
    tracker.close()
    raw, link = connect(daemon), new_link(daemon)
    raw.register(if_exists="IF_EXISTS_RESUME", connection_id=link.id, send_version=True)
    _, (constants, buffer), *_ = socket.recv_fds(link.socket, 4096, 2)
    assert os.pread(buffer, 8, 64) == raw.floats(1, 1)
    os.close(constants)
    os.close(buffer)


@pytest.mark.parametrize(
    ("fields", "size", "words"),
    [
        ({"track": 1}, 1 << 14, "not as a daemon leaves one"),
        ({"offset": 64}, 1 << 14, "not as a daemon leaves one"),
        ({"rate": float("nan")}, 1 << 14, "not as a daemon leaves one"),
        ({}, 4096, "not as a daemon leaves one"),
        ({"region_id": 2}, 1 << 14, "has not been offered"),
    ],
)
def test_an_unfinished_step_is_checked(fields, size, words, connect, daemon, new_link):
    raw, link = connect(daemon), new_link(daemon)
    with os.fdopen(os.memfd_create("track", os.MFD_ALLOW_SEALING), "wb") as file:
        file.truncate(size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        link.offer([file], size=size)
    step = {
        "tracks": [{"region_id": 1, "rate": 0.5, **fields}],
        "weights": {"connection_id": link.id, "tensors": [{"region_id": 1}] * 2},
    }
    header = {"state": {"tracks": [{}]}, "recovery": {"run_id": "run", "unfinished": step}}
    raw.refused(lambda: raw.register(data=b"", **header), "INVALID_ARGUMENT", words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"offset": 64}, "does not lie in region 1"),
        ({"offset": 2**64 - 64}, "does not lie in region 1"),
        ({"track_region_id": 2}, "has not been offered"),
        ({"rules": b"\1"}, "not as a daemon sends one"),
        ({"progress": {"step": 2, "window_steps": 3}}, "cannot be the mean of 3 steps"),
    ],
)
def test_a_kept_block_is_checked(fields, words, connect, archiving, new_link):
    raw, link = connect(archiving), new_link(archiving)
    with os.fdopen(os.memfd_create("track", os.MFD_ALLOW_SEALING), "wb") as file:
        file.truncate(128)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        link.offer([file], size=128)
    block = {"progress": {"step": 2, "window_steps": 2}, "rules": b"\1\1"}
    block |= {"constants_region_id": 1, "track_region_id": 1, **fields}
    header = {
        "tracks": [{"name": "window", "schedule": {"windows": {"block": 2}, "archive": {}}}],
        "state": {"step": 3, "tracks": [{"step": 3, "window_steps": 1}]},
        "recovery": {"run_id": "run", "blocks": [block]},
        "connection_id": link.id,
    }
    raw.refused(lambda: raw.register(**header), "INVALID_ARGUMENT", words)
