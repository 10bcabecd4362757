"""Deltas from nothing but generated stubs, as docs/reference/protocol.md specifies them."""

import pytest
import xxhash


def push(raw, weights, step, base, *changes):
    """`weights` are what the changes should lead to."""
    checksum = {"checksum": xxhash.xxh3_64_intdigest(raw.floats(*weights))}
    rest = [raw.api.PushRequest(changes=one) for one in (*changes, checksum)]
    header = raw.header(step, delta={} if base is None else {"base_step": base})
    return raw.api.PushOutcome.Name(raw.stub.Push(iter([header, *rest])).outcome)[13:]


def add(raw, tensor, *values, **place):
    addition = {"tensor": tensor, "dtype": "DTYPE_FLOAT32", "values": raw.floats(*values)}
    return {"additions": [addition | place]}


def test_patches_and_additions_build_on_the_registration_and_on_each_other(raw):
    assert push(raw, (2, 4, 0, 0), 1, 0, add(raw, 0, 2, 4)) == "APPLIED"
    assert push(raw, (2, 4, 0, 8), 2, 1, add(raw, 1, 3, 5, rows=[1, 1])) == "APPLIED"
    assert raw.pull() == (2, (1.5, 3, 0, 4))
    runs = b"\x00" + raw.floats(0.5) + b"\x03\x02" + raw.floats(6, 0)
    assert push(raw, (0.5, 4, 6, 0), 3, 2, {"patches": [{"unit": 4, "data": runs}]}) == "APPLIED"
    assert raw.pull() == (3, (1, 3.5, 3, 2))


@pytest.mark.parametrize(("base", "weights"), [(7, (3, 0, 0, 0)), (1, (3, 0, 0, 1))])
def test_a_wrong_base_or_checksum_applies_nothing_and_asks_for_the_weights(raw, base, weights):
    push(raw, (2, 0, 0, 0), 1, 0, add(raw, 0, 2))
    assert push(raw, weights, 2, base, add(raw, 0, 1)) == "NEEDS_WEIGHTS"
    assert raw.pull() == (1, (1, 0, 0, 0))
    whole = {"patches": [{"data": raw.floats(3, 0, 0, 1)}]}
    assert push(raw, (3, 0, 0, 1), 2, None, whole) == "APPLIED"
    assert raw.pull() == (2, (2, 0, 0, 0.5))


def test_what_is_out_of_range_is_refused_and_changes_nothing(raw):
    push(raw, (2, 0, 0, 0), 1, 0, add(raw, 0, 2))
    good = add(raw, 0, 1)["additions"]
    for changes, words in [
        ({"additions": good + add(raw, 1, 1, rows=[2])["additions"]}, '"b": row 2 is out of range'),
        (add(raw, 1, 1, first=2), "from element 2 on are out of range"),
        (add(raw, 2, 1), "names tensor 2 of 2"),
        ({"patches": [{"offset": 13, "data": bytes(4)}]}, "reaches past the 16 bytes"),
    ]:
        raw.refused(lambda c=changes: push(raw, (), 2, 1, c), "INVALID_ARGUMENT", words)
    assert push(raw, (2, 0, 0, 0), 2, 1) == "APPLIED"
    assert raw.pull() == (2, (1.5, 0, 0, 0))
    unsummed = [raw.header(3, delta={"base_step": 2})]
    raw.refused(lambda: raw.stub.Push(iter(unsummed)), "INVALID_ARGUMENT", "no checksum")


def test_a_step_that_is_not_due_still_moves_the_base(connect, daemon):
    raw = connect(daemon)
    raw.register(tracks=[{"name": "t", "schedule": {"constant": {"decay": 0}, "every": 2}}])
    assert push(raw, (1, 0, 0, 0), 1, 0, add(raw, 0, 1)) == "NOT_DUE"
    assert push(raw, (2, 0, 0, 0), 2, 1, add(raw, 0, 1)) == "APPLIED"
    assert raw.pull() == (2, (2, 0, 0, 0))
