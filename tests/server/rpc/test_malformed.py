"""A malformed request gets the fitting status and the cause, and changes nothing."""

import queue

import pytest

from harness import wait_until

INVALID = "INVALID_ARGUMENT"
IMPORTED = {"imported": True, "tracks": [{}]}


def one(**tensor):
    return {"tensors": [{"name": "a", **tensor}]}


def schedule(**curve):
    return {"tracks": [{"name": "t", "schedule": curve}]}


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        (one(shape=[2**62, 4]), INVALID, 'tensor "a": the size of shape [4611686018427387904,4]'),
        (one(shape=[0, 2**40, 2**40]), INVALID, "overflows"),
        (one(shape=[-1]), INVALID, "is negative"),
        (one(shape=[1] * 65), INVALID, "65 dimensions"),
        (one(shape=[2**44]), "RESOURCE_EXHAUSTED", "bytes of memory"),
        (one(dtype=0), INVALID, 'tensor "a": dtype 0'),
        (one(dtype=99), INVALID, "dtype 99"),
        (one(rule=99), INVALID, "rule 99"),
        (one(dtype="DTYPE_INT32", rule="RULE_AVERAGE"), INVALID, "cannot be averaged"),
        (one(dtype="DTYPE_OPAQUE"), INVALID, "an opaque element takes 1 to 256 bytes, not 0"),
        (one(name=""), INVALID, "a tensor's name"),
        (one(aliases=["a"]), INVALID, 'tensor "a" is listed twice'),
        ({"tensor_count": 3}, INVALID, "has 2 tensors, but tensor_count is 3"),
        ({"tensor_count": 1}, INVALID, "has 2 tensors, but tensor_count is 1"),
        ({"tensor_count": 2**60}, INVALID, "the limit is 4194304 (emad --max-tensors)"),
        ({"data": bytes(15)}, INVALID, 'ended in tensor "b", after 15 of 16 bytes'),
        ({"data": bytes(17)}, INVALID, "more than the 16 bytes"),
        (schedule(constant={"decay": 1.5}), INVALID, "decay must be between 0 and 1, not 1.5"),
        (schedule(ramp={"decay": float("nan")}), INVALID, "not nan"),
        (schedule(uniform={}, every=-1), INVALID, "every must be"),
        (schedule(), INVALID, 'track "t" has no schedule'),
        ({"tracks": []}, INVALID, "1 to 64 tracks"),
        ({"shadow_dtype": "DTYPE_BFLOAT16"}, INVALID, "float32 or float64, not bfloat16"),
        ({"connection_id": 5}, INVALID, "connection 5 is not open"),
        ({"state": {"step": 3}}, INVALID, "the state has 0 tracks"),
        ({"state": IMPORTED}, INVALID, 'tensor "a" is imported, so it takes the rule once'),
        ({"state": IMPORTED, **one(rule="RULE_ONCE", aliases=["b"])}, INVALID, "no alias"),
        ({"state": IMPORTED, "transient": True}, INVALID, "neither resume nor be transient"),
        ({"state": IMPORTED, **one(rule="RULE_ONCE")}, "ALREADY_EXISTS", "a trainer is running"),
        ({"if_exists": 9}, INVALID, "if_exists 9"),
        ({"if_exists": "IF_EXISTS_ERROR"}, "ALREADY_EXISTS", "another trainer"),
        ({"name": "ü" * 50_000}, INVALID, "100000 bytes; the limit is 255"),
    ],
)
def test_a_bad_registration_leaves_the_model_that_it_would_replace(raw, fields, code, words):
    raw.refused(lambda: raw.register(**{"if_exists": "IF_EXISTS_REPLACE", **fields}), code, words)
    raw.check_untouched()


@pytest.mark.parametrize(
    ("size", "header", "code", "words"),
    [
        (16, {"name": "absent"}, "NOT_FOUND", 'model "absent"'),
        (16, {"tracker_id": 1}, "PERMISSION_DENIED", "another trainer"),
        (16, {"step": -4}, "OUT_OF_RANGE", "step -4 is not ahead of step 0"),
        (16, {"decays": {"default": -0.1}}, INVALID, "between 0 and 1, not -0.1"),
        (16, {"decays": {"other": 0.5}}, "NOT_FOUND", 'track "other"'),
        (16, {"samples": -1}, INVALID, "samples fell"),
        (16, {"rule_changes": [{"tensor": 2, "rule": 1}]}, INVALID, "tensor 2 of 2"),
        (
            16,
            {"rule_changes": [{"tensor": 0, "rule": 4}]},
            INVALID,
            "from the rule average to once",
        ),
        (11, {}, INVALID, 'ended in tensor "b", after 11 of 16 bytes'),
        (20, {}, INVALID, "more than the 16 bytes"),
    ],
)
def test_a_bad_push_changes_nothing(raw, size, header, code, words):
    raw.refused(lambda: raw.push(b"\x40" * size, **header), code, words)
    raw.check_untouched()


def test_messages_out_of_order_are_refused(raw, api):
    data = api.PushRequest(data=bytes(16))
    raw.refused(lambda: raw.stub.Push(iter([])), INVALID, "no header")
    raw.refused(lambda: raw.stub.Push(iter([data])), INVALID, "no header")
    raw.refused(
        lambda: raw.stub.Push(iter([raw.header(), data, raw.header()])), INVALID, "not data"
    )
    raw.refused(lambda: raw.stub.Register(iter([api.RegisterRequest()])), INVALID, "no header")
    raw.check_untouched()


def test_a_stream_that_is_cancelled_in_the_middle_changes_nothing(connect, new_daemon, api):
    daemon = new_daemon().start()
    raw = connect(daemon)
    raw.register()
    requests = queue.Queue()
    call = raw.stub.Push.future(iter(requests.get, None))
    requests.put(raw.header())
    requests.put(api.PushRequest(data=raw.floats(9, 9, 9)))
    wait_until(requests.empty)
    raw.pull()
    call.cancel()
    requests.put(None)
    wait_until(lambda: "event=refused rpc=Push" in daemon.log)
    raw.check_untouched()


def test_a_bad_read_is_refused(raw, api):
    def snapshot(**fields):
        return lambda: list(raw.stub.Snapshot(api.SnapshotRequest(**{"name": raw.name, **fields})))

    raw.refused(snapshot(name="absent"), "NOT_FOUND", 'model "absent"')
    raw.refused(snapshot(dtype="DTYPE_INT8"), INVALID, "not int8")
    raw.refused(snapshot(connection_id=7), INVALID, "not open on the fd socket")
    raw.refused(lambda: raw.stub.Stats(api.StatsRequest(name="absent")), "NOT_FOUND", "absent")
    raw.refused(lambda: next(raw.stub.Watch(api.WatchRequest())), INVALID, "name takes")
    raw.check_untouched()
