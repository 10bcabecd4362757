"""The shadow is fp32 or fp64, whatever the weights are."""

import pytest
import torch

import ema_sidecar as es
from oracle import Oracle
from training import value_of


def test_bf16_weights_do_not_stall_the_average(track):
    weights = {"w": torch.ones(4, dtype=torch.bfloat16)}
    tracker = track(weights, es.Constant(0.9999))
    weights["w"].fill_(2)
    for _ in range(1000):
        tracker.push()
    assert tracker.snapshot().state_dict()["w"].dtype == torch.float32
    assert value_of(tracker.snapshot()) == pytest.approx(1.095167, abs=2e-6)


def test_an_fp64_shadow_moves_where_an_fp32_one_stalls(track, name):
    weights = {"w": torch.ones(4)}
    wide = track(weights, es.Constant(0.9999), shadow_dtype=torch.float64)
    narrow = track(weights, es.Constant(0.9999), name=f"{name}-fp32")
    weights["w"].fill_(1.0005)
    for step in range(10_000):
        wide.push()
        if step < 100:
            narrow.push()
    assert value_of(wide.snapshot()) == pytest.approx(1.000316, abs=1e-6)
    assert value_of(narrow.snapshot()) == 1


def test_decay_zero_copies_exactly(track):
    weights = {"w": torch.full((100,), 1e8)}
    tracker = track(weights)
    weights["w"].uniform_(-1e-3, 1e-3)
    tracker.push(decay=0)
    assert torch.equal(tracker.snapshot().state_dict()["w"], weights["w"])


def test_a_decay_that_needs_fp64_is_warned_of_once_and_only_in_fp32(track, name):
    track({"w": torch.ones(1)}, es.Constant(0.99999), name=f"{name}-a", shadow_dtype=torch.float64)
    track({"w": torch.ones(1)}, es.Constant(0.99999, every=10), name=f"{name}-b")
    tracker = track({"w": torch.ones(1)}, es.Uniform())
    tracker.push()
    with pytest.warns(es.AverageWarning, match="shadow_dtype=torch.float64") as caught:  # noqa: PT031
        for step in range(50_000, 50_004):
            tracker.push(step)
        tracker.wait()
    assert len(caught) == 1


@pytest.mark.parametrize("shadow", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("route", ["shm", "stream", "tcp"])
def test_every_dtype_shape_and_stride_follows_the_oracle(track, tcp_daemon, route, shadow):
    torch.manual_seed(0)
    floats = torch.float32, torch.bfloat16, torch.float16, torch.float64
    others = torch.complex64, torch.complex128, torch.int8, torch.int64, torch.uint8, torch.bool
    weights = {}
    for dtype in (*floats, *others):
        weights |= {
            f"{dtype} scalar": torch.zeros((), dtype=dtype),
            f"{dtype} empty": torch.zeros(0, 3, dtype=dtype),
            f"{dtype} long": torch.zeros(300_007, dtype=dtype)[1:],
            f"{dtype} transposed": torch.zeros(301, 503, dtype=dtype).t(),
            f"{dtype} sliced": torch.zeros(9, 10, 11, dtype=dtype)[1::2, :, 3:9],
        }
    weights["conjugate"] = torch.zeros(5, dtype=torch.complex64).conj()
    options = {"address": tcp_daemon.address} if route == "tcp" else {"transport": route}
    oracle = Oracle(weights)
    tracker = track(weights, shadow_dtype=shadow, **options)
    for _ in range(3):
        for tensor in weights.values():
            kind = torch.complex128 if tensor.is_complex() else torch.float64
            tensor.copy_((3 * torch.rand(tensor.shape, dtype=kind)).to(tensor.dtype))
        tracker.push()
        oracle.update()
    snapshot = tracker.snapshot()
    oracle.check(snapshot, tolerance=3e-7 if shadow == torch.float32 else 1e-15)
    served = snapshot.state_dict()
    assert served["torch.bfloat16 long"].dtype == shadow
    assert served["torch.complex64 long"].dtype == shadow.to_complex()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex32, torch.uint16], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_other_dtypes_are_copied_as_bytes(track, dtype):
    raw = torch.zeros(256, dtype=torch.uint8)
    tracker = track({"w": raw.view(dtype)})
    raw.copy_(torch.arange(256))
    tracker.push()
    served = tracker.snapshot().state_dict()["w"]
    assert served.dtype == dtype
    assert torch.equal(served.view(torch.uint8), raw)
