"""Groups, tokens and TLS. Every daemon here listens on a Unix socket or on loopback."""

import os
import queue
import re
import stat
import subprocess

import grpc
import pytest
import torch

import ema_sidecar as es
from harness import BIN, ROOT, Daemon, emactl

FULL, READ, WRONG = "full-0123456789abcdef", "read-0123456789abcdef", "full-0123456789abcdeX"
DENIED = "UNAUTHENTICATED"
LOOPBACK = "127.0.0.1:0"
TLS = ["--tls-cert", "daemon.pem", "--tls-key", "daemon.key"]
TOKENS = ["--token-file", "full", "--read-token-file", "read"]
WEIGHTS = {"w": torch.ones(2)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Tokens, two authorities, and the certificates that they have signed."""
    folder = tmp_path_factory.mktemp("secrets")
    for file, text in {"full": FULL, "read": READ, "short": "short", "empty": ""}.items():
        (folder / file).write_text(text + "\n")

    def certify(holder, signer=None, names="IP:127.0.0.1"):
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        command += f" -subj /CN={holder} -keyout {holder}.key -out {holder}.pem"
        if signer:
            command += f" -CA {signer}.pem -CAkey {signer}.key -addext subjectAltName={names}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)

    certify("ca")
    certify("other-ca")
    certify("daemon", "ca")
    certify("client", "ca", "DNS:client")
    certify("stranger", "other-ca")
    return folder


@pytest.fixture(autouse=True)
def _among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.fixture(scope="module")
def guarded(files):
    daemon = Daemon("--log-level", "debug", "--read-token-file", files / "read")
    daemon.environment = {"EMA_SIDECAR_TOKEN": FULL}
    yield daemon.start()
    log = daemon.log
    daemon.close()
    assert "0123456789" not in log


def client(daemon, **credentials):
    return es.Client(daemon.address, credentials=es.Credentials(**credentials))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "pass --insecure"),
        (TLS, "pass --insecure"),
        (TOKENS, "plain text"),
        ([*TOKENS, "--insecure"], "plain text"),
        (["--insecure"], "is not available"),
        ([*TLS, *TOKENS], "is not available"),
        ([*TLS, "--tls-client-ca", "ca.pem"], "is not available"),
        (["--tls-client-ca", "ca.pem"], "needs --tls-cert"),
        (["--tls-cert", "daemon.pem"], "go together"),
        (["--tls-cert", "daemon.pem", "--tls-key", "client.key"], "is not the key of"),
        (["--tls-cert", "full", "--tls-key", "daemon.key"], "holds no certificate"),
        (["--token-file", FULL], "cannot open the token file"),
        (["--token-file", "empty"], "is empty"),
        (["--token-file", "short"], "16 characters or more"),
        (["--token-file", "full", "--read-token-file", "full"], "the same as the full one"),
        (["--read-token-file", "read"], "needs a full token"),
        (["--group", "no-such-group"], "there is no group"),
    ],
)
def test_what_it_takes_to_listen_beyond_loopback(flags, words):
    # The device stops a daemon that has passed the checks, before it opens a socket.
    command = [BIN / "emad", "--listen", "0.0.0.0:0", "--device", "none", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert FULL not in result.stderr


def test_a_client_keeps_its_token_to_itself():
    credentials = es.Credentials(token=FULL)
    with pytest.raises(es.AccessDenied, match="plain text") as caught:
        es.Client("0.0.0.0:1", credentials=credentials)  # Making a client connects to nothing.
    assert FULL not in f"{caught.value} {credentials} {es.Client(credentials=credentials)}"


def test_every_rpc_needs_a_token_and_only_readers_take_the_read_only_one(guarded, connect, api):
    channel = connect(guarded).channel
    rpcs = re.findall(r"rpc (\w+)\(", (ROOT / "proto/ema/v1/service.proto").read_text())

    def allowed(token):
        names = set()
        for rpc in rpcs:
            metadata = [("authorization", f"Bearer {token}")] if token else []
            method = channel.stream_stream(f"/ema.v1.EmaService/{rpc}")
            try:
                list(method(iter([b""]), metadata=metadata, timeout=60))
            except grpc.RpcError as error:
                if error.code().name in (DENIED, "UNIMPLEMENTED"):
                    continue
            names.add(rpc)
        return names

    assert allowed(None) == allowed(WRONG) == allowed(FULL[:-1]) == set()
    readers = {"Attach", "List", "Reserve", "Snapshot", "Stats", "Synthesize", "Watch"}
    assert allowed(READ) == readers
    assert allowed(FULL) >= allowed(READ) | {"Register", "Push", "Finish", "Delete"}
    reflect = channel.stream_stream(
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    )
    assert reflect(iter([])).code().name == "UNIMPLEMENTED"
    assert guarded.client.health()


def test_the_fd_socket_is_no_way_around_the_tokens(guarded, new_link):
    link = new_link(guarded)
    for request in ({"hold": {"name": "m"}}, {"offer": {}}, {"offer_gpu": {}}, {"withdraw": {}}):
        assert "needs a token" in link.ask(**request).refused.message
    assert link.ask(authenticate={"token": WRONG}).refused.code == 16
    assert link.ask(hold={"name": "m"}).refused.code == 16
    assert link.ask(authenticate={"token": READ}).HasField("authenticated")
    assert link.ask(hold={"name": "m"}).HasField("held")
    for request in ({"offer": {}}, {"offer_gpu": {}}):
        assert "read-only" in link.ask(**request).refused.message


def test_a_trainer_and_an_evaluator_with_their_tokens(guarded, track, name, monkeypatch):
    for token, words in ((None, "needs a token"), (WRONG, "not one of"), (READ, "read-only")):
        with pytest.raises(es.AccessDenied, match=words):
            track(WEIGHTS, address=guarded.address, credentials=es.Credentials(token=token))
    with pytest.raises(es.AccessDenied, match="needs a token"):
        next(guarded.client.watch(name))

    monkeypatch.setenv("EMA_SIDECAR_TOKEN_FILE", "full")
    with track(WEIGHTS, address=guarded.address, transport="shm") as tracker:
        tracker.push()
    evaluator = client(guarded, token_file="read")
    assert [snapshot.step for snapshot in evaluator.watch(name)] == [1]
    with pytest.raises(es.AccessDenied, match="read-only, and Delete needs the full token"):
        evaluator.delete(name)
    assert evaluator.stats(name).transport == "shm"


def test_tls_with_a_token(new_daemon, tcp_daemon, track, name, monkeypatch):
    daemon = new_daemon(*TLS, *TOKENS, address=LOOPBACK).start()
    for credentials, words in (
        ({"token": FULL}, "it needs TLS"),
        ({"token": FULL, "tls_ca": "other-ca.pem"}, "not trusted"),
        ({"token": FULL, "tls_ca": "system"}, "not trusted"),
        ({"tls_ca": "ca.pem"}, "needs a token"),
    ):
        with pytest.raises(es.AccessDenied, match=words):
            track(WEIGHTS, address=daemon.address, credentials=es.Credentials(**credentials))
    with pytest.raises(es.AccessDenied, match="does not use TLS"):
        client(tcp_daemon, tls_ca="ca.pem").models()

    monkeypatch.setenv("EMA_SIDECAR_TLS_CA", "ca.pem")
    monkeypatch.setenv("EMA_SIDECAR_TOKEN", FULL)
    with track(WEIGHTS, address=daemon.address) as tracker:
        tracker.push()
    assert client(daemon, token=READ).snapshot(name).step == 1
    refused = emactl("--address", daemon.address, "--token-file", "read", "delete", name)
    assert "read-only" in refused.stderr


def test_mutual_tls(new_daemon, track, name):
    daemon = new_daemon(*TLS, "--tls-client-ca", "ca.pem", address=LOOPBACK).start()
    with pytest.raises(es.AccessDenied, match="needs a client certificate"):
        client(daemon, tls_ca="ca.pem").models()
    with pytest.raises(es.AccessDenied, match="refuses this client's certificate"):
        client(daemon, tls_ca="ca.pem", tls_cert="stranger.pem", tls_key="stranger.key").models()
    own = {"tls_ca": "ca.pem", "tls_cert": "client.pem", "tls_key": "client.key"}
    track(WEIGHTS, address=daemon.address, credentials=es.Credentials(**own)).close()
    flags = [f"--{key.replace('_', '-')}={file}" for key, file in own.items()]
    assert name in emactl("--address", daemon.address, *flags, "list").stdout


def test_a_certificate_for_another_host_is_not_trusted(new_daemon):
    daemon = new_daemon("--tls-cert", "client.pem", "--tls-key", "client.key", address=LOOPBACK)
    with pytest.raises(es.AccessDenied, match=r"not for 127\.0\.0\.1"):
        client(daemon.start(), tls_ca="ca.pem").models()


def test_descriptors_are_refused_over_tcp(tcp_daemon, connect, api):
    raw, requests = connect(tcp_daemon), queue.Queue()
    raw.register()
    attached = raw.stub.Attach(iter(requests.get, None))
    request = api.SnapshotRequest(name=raw.name, connection_id=next(attached).connection_id)
    raw.refused(lambda: list(raw.stub.Snapshot(request)), "INVALID_ARGUMENT", "refused over TCP")
    requests.put(None)


def test_a_group_gets_the_sockets_and_the_state_folder_and_others_nothing(new_daemon):
    group = 54321 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    daemon = new_daemon()
    sockets, state = daemon.folder / "run", daemon.folder / "var" / "state"
    daemon.address = f"unix:{sockets}/s"
    daemon.flags, daemon.state = ("--group", str(group)), state
    assert daemon.start().client.health()
    modes = {sockets: 0o750, sockets / "s": 0o760, sockets / "s.fd": 0o760}
    for path, mode in (modes | {state.parent: 0o750, state: 0o2770}).items():
        assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (mode, group), path
    with open(f"/proc/{daemon.process.pid}/status") as status:
        assert "Umask:\t0007" in status.read()
