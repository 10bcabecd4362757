"""A client made of nothing but the stubs that grpcio-tools generates."""

import contextlib
import importlib
import socket
import struct
import sys

import grpc
import pytest
from grpc_tools import protoc

from harness import ROOT


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """Every message and enum value of ema.v1, and the stub, as attributes."""
    folder = tmp_path_factory.mktemp("stubs")
    sources = [str(path) for path in (ROOT / "proto").rglob("*.proto")]
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", *outputs, *sources]) == 0
    sys.path.insert(0, str(folder))
    names = {}
    for module in ("types_pb2", "service_pb2", "fd_socket_pb2", "service_pb2_grpc"):
        names |= vars(importlib.import_module(f"ema.v1.{module}"))
    return type("Api", (), {key: value for key, value in names.items() if key[0].isupper()})


class Raw:
    """One model, of the float32 tensors "a" [2] and "b" [2], at decay 0.5."""

    def __init__(self, api, channel, name):
        self.api, self.channel, self.name = api, channel, name
        self.stub = api.EmaServiceStub(channel)
        self.tracker_id = 0

    @staticmethod
    def floats(*values):
        return struct.pack(f"<{len(values)}f", *values)

    def register(self, tensors=None, data=bytes(16), **header):
        tensors = tensors or [{"name": "a"}, {"name": "b"}]
        tensors = [{"dtype": "DTYPE_FLOAT32", "shape": [2], **tensor} for tensor in tensors]
        tracks = [{"name": "default", "schedule": {"constant": {"decay": 0.5}}}]
        header = {"name": self.name, "tracks": tracks, "tensor_count": len(tensors), **header}
        parts = [{"header": header}, {"manifest": {"tensors": tensors}}, {"data": data}]
        response = self.stub.Register(self.api.RegisterRequest(**part) for part in parts)
        self.tracker_id = response.tracker_id
        return response

    def header(self, step=1, **fields):
        fields = {"name": self.name, "tracker_id": self.tracker_id, "step": step, **fields}
        return self.api.PushRequest(header=fields)

    def push(self, *pieces, **header):
        data = [self.api.PushRequest(data=piece) for piece in pieces]
        return self.stub.Push(iter([self.header(**header), *data]))

    def pull(self):
        """Returns the step and the values."""
        parts = list(self.stub.Snapshot(self.api.SnapshotRequest(name=self.name)))
        return parts[0].header.progress.step, struct.unpack("<4f", b"".join(p.data for p in parts))

    def check_untouched(self):
        """The model is as it was registered, and still takes its first step."""
        assert self.pull() == (0, (0, 0, 0, 0))
        assert self.push(self.floats(2, 2, 2, 2)).outcome == self.api.PUSH_OUTCOME_APPLIED
        assert self.pull() == (1, (1, 1, 1, 1))

    @staticmethod
    def refused(call, code, words):
        with pytest.raises(grpc.RpcError) as caught:
            call()
        assert (caught.value.code().name, words in caught.value.details()) == (code, True), (
            caught.value.details()
        )


class Link:
    """A client of the fd socket."""

    def __init__(self, api, daemon):
        self.api = api
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.connect(daemon.address.removeprefix("unix:") + ".fd")
        self.id = self.receive().hello.connection_id

    def receive(self):
        return self.api.FdResponse.FromString(self.socket.recv(4096))

    def ask(self, files=(), **request):
        packet = self.api.FdRequest(**request).SerializeToString()
        socket.send_fds(self.socket, [packet], [file.fileno() for file in files])
        return self.receive()

    def offer(self, files, **offer):
        return self.ask(files, offer={"region_id": 1, "size": 64, **offer})


@pytest.fixture
def new_link(api):
    with contextlib.ExitStack() as stack:

        def make(daemon):
            link = Link(api, daemon)
            stack.enter_context(link.socket)
            return link

        yield make


@pytest.fixture
def connect(api, name):
    channels = []

    def make(daemon, *more):
        options = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0), *more]
        channels.append(grpc.insecure_channel(daemon.address, options))
        return Raw(api, channels[-1], name)

    yield make
    for channel in channels:
        channel.close()


@pytest.fixture
def raw(connect, daemon):
    raw = connect(daemon)
    raw.register()
    return raw
