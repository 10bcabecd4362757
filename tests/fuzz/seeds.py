"""Writes a fuzz target's first inputs: seeds.py TARGET FOLDER."""

import importlib
import json
import struct
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parents[2]


def messages(module):
    with tempfile.TemporaryDirectory() as folder:
        sources = map(str, (ROOT / "proto").rglob("*.proto"))
        assert protoc.main(["", f"-I{ROOT / 'proto'}", f"--python_out={folder}", *sources]) == 0
        sys.path.insert(0, folder)
        return importlib.import_module(f"ema.v1.{module}_pb2")


def records(kind, message, *parts):
    """As RecordsOf in fuzz.h reads them."""
    packed = (message(**part).SerializeToString() for part in parts)
    return b"".join(bytes([kind, len(one)]) + one for one in packed)


def safetensors():
    def tensor(dtype, shape, *offsets):
        return {"dtype": dtype, "shape": shape, "data_offsets": offsets}

    for header in (
        {"a": tensor("F32", [2], 0, 8), "b": tensor("BF16", [2, 2], 8, 16)},
        {"empty": tensor("BOOL", [0, 3], 0, 0), "ü": tensor("F8_E4M3", [16], 0, 16)},
        {"__metadata__": {"ema.dtype.z": "complex128"}, "z": tensor("F64", [2], 0, 16)},
        {"__metadata__": {"ema.dtype.o": "bits16"}, "o": tensor("U8", [8, 2], 0, 16)},
    ):
        text = json.dumps(header).encode()
        yield text
        yield struct.pack("<Q", len(text)) + text + bytes(16)
    yield json.dumps({"metadata": {}, "weight_map": {"a": "x.safetensors", "b": "y/z"}}).encode()


def delta():
    runs = bytes([4, 1, 2, 3, 2, 5, 6, 7, 8])
    yield b"".join(bytes([unit, len(runs)]) + runs for unit in (0, 1, 2, 4, 8))


def manifest():
    for path in (ROOT / "tests" / "server" / "storage").glob("format-*/models/*/*/manifest.json"):
        yield path.read_bytes()


def fd_socket():
    request = messages("fd_socket").FdRequest
    session = records(1, request, {"offer": {"region_id": 1, "size": 64, "writable": True}})
    session += records(
        0,
        request,
        {"hold": {"name": "model"}},
        {"offer_gpu": {"region_id": 2, "size": 8, "ipc_handle": bytes(64), "shadow_device": "cpu"}},
        {"withdraw": {"region_id": 1, "confirm": True}},
    )
    yield session
    for token in ("the-full-token-for-fuzzing", "the-read-token-for-fuzzing", "wrong"):
        yield records(0x80, request, {"authenticate": {"token": token}}) + session


def requests():
    api = messages("service")

    def register(tensors, size, curve, **fields):
        tracks = [{"name": "t", "schedule": curve}]
        header = {"name": "m", "tracks": tracks, "tensor_count": len(tensors), **fields}
        parts = {"header": header}, {"manifest": {"tensors": tensors}}, {"data": bytes(size)}
        return records(0, api.RegisterRequest, *parts)

    def push(step, size, **fields):
        header = {"name": "m", "step": step, "samples": 8 * step, **fields}
        return records(1, api.PushRequest, {"header": header}, {"data": b"\x3c" * size})

    def snapshot(**fields):
        return records(2, api.SnapshotRequest, {"name": "m", **fields})

    weight = {"name": "w", "dtype": "DTYPE_FLOAT32", "shape": [2, 2], "aliases": ["tied"]}
    frozen = {"name": "f", "dtype": "DTYPE_BFLOAT16", "shape": [4], "rule": "RULE_ONCE"}
    opaque = {"name": "o", "dtype": "DTYPE_OPAQUE", "opaque_name": "bits", "opaque_size": 2}
    for curve in (
        {"constant": {"decay": 0.5, "debias": True}},
        {"ramp": {"decay": 0.9}, "start": 1},
        {"inverse_power": {"decay": 0.9, "inv_gamma": 1, "power": 0.7}, "every": 2},
        {"half_life": {"samples": 100, "rampup": 0.05}, "start": 2},
        {"exponential_warmup": {"decay": 0.9, "tau": 10}},
        {"cosine": {"base": 0.9, "total_steps": 10}},
        {"power_function": {"sigma_rel": 0.1}},
    ):
        first = register([weight, frozen, opaque], 26, curve) + push(3, 18) + snapshot(names=["*"])
        thaw = push(6, 26, rule_changes=[{"tensor": 1, "rule": "RULE_AVERAGE"}], decays={"t": 0.5})
        yield first + thaw + snapshot(dtype="DTYPE_FLOAT16", connection_id=1)

    mean = {"uniform": {}}
    state = {"step": 5, "samples": 40, "tracks": [{"step": 5, "samples": 40}]}
    located = {"tensors": [{"region_id": 1, "offset": 64, "strides": [1, 2]}]}
    commit = {"commit": {"region_id": 1, "ticket": 1}, "send_version": True}
    run = {"run_id": "r", "tracker_id": 7, "since": 1}
    local = register([weight], 16, mean, connection_id=1, send_version=True, transient=True)
    yield local + push(1, 0, shared=located) + snapshot() + push(2, 0, shared=located | commit)
    recovered = register([weight], 16, mean, state=state, recovery=run) + push(6, 16)
    yield recovered + register([weight], 0, mean, recovery=run) + snapshot(tracker_id=1)
    patches = [{"offset": 4, "unit": 4, "data": b"\x02abcd"}, {"data": b"ab"}]
    additions = [{"dtype": "DTYPE_FLOAT16", "rows": [1], "values": b"abcd"}]
    changes = {"changes": {"patches": patches, "additions": additions, "checksum": 1}}
    header = {"header": {"name": "m", "step": 1, "delta": {"base_step": 0}}}
    yield register([weight], 16, mean) + records(1, api.PushRequest, header, changes)
    part = weight | {"part": {"whole_shape": [4, 2], "start": [2, 0]}}
    yield register([part], 16, mean, name="m[1/2]", run_id="r") + local + snapshot(positions=[0])
    imported = register([frozen], 8, mean, state=state | {"imported": True}) + snapshot()
    trained = frozen | {"rule": "RULE_AVERAGE"}
    yield imported + register([trained], 0, mean, if_exists="IF_EXISTS_RESUME") + push(6, 8)


if __name__ == "__main__":
    target, folder = sys.argv[1:]
    seeds = {make.__name__: make for make in (delta, fd_socket, manifest, requests, safetensors)}
    for number, seed in enumerate(seeds[target]()):
        Path(folder, f"seed-{number}").write_bytes(seed)
