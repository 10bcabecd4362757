"""Groups, tokens and TLS. Every daemon here listens on a Unix socket or on loopback."""

import os
import queue
import re
import stat
import subprocess
import time
from pathlib import Path

import grpc
import pytest
import torch

import ema_sidecar as es
from harness import BIN, ROOT, Daemon, emactl, emad, wait_until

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

    def certify(holder, signer=None, names="IP:127.0.0.1", days=30):
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        command += f" -subj /CN={holder} -keyout {holder}.key -out {holder}.pem -days {days}"
        if signer:
            command += f" -CA {signer}.pem -CAkey {signer}.key -addext subjectAltName={names}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)

    certify("ca")
    certify("other-ca")
    certify("daemon", "ca")
    certify("client", "ca", "DNS:client")
    certify("stranger", "other-ca")
    certify("ending", "ca", days=5)
    certify("ending-ca", days=5)
    made = int(time.time())
    # Only `openssl ca` takes dates in the past.
    (folder / "issued").touch()
    settings = "[own]\ndatabase=issued\nserial=serial\npolicy=any\n[any]\nCN=supplied\n"
    (folder / "ca.cnf").write_text(settings)
    command = """openssl ca -batch -config ca.cnf -name own -cert ca.pem -keyfile ca.key -md sha256
        -rand_serial -outdir . -ss_cert other-ca.pem -notext -out expired.pem
        -startdate 20200101000000Z -enddate 20200102030400Z"""
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    # Only from the next second on do those two have 4 whole days left, and not 5.
    wait_until(lambda: time.time() > made + 1.1)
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


def test_a_reader_may_ask_about_its_own_call_and_may_end_none(guarded, connect, api):
    stub, reader = connect(guarded).stub, [("authorization", f"Bearer {READ}")]
    watch = stub.Watch(api.WatchRequest(name="any"), metadata=[*reader, ("ema-call", "7")])
    next(watch)
    assert stub.Inquire(api.InquireRequest(call_id=7), metadata=reader).under_way
    ending = api.InquireRequest(call_id=7, give_up=True)
    with pytest.raises(grpc.RpcError, match=DENIED):
        stub.Inquire(ending, metadata=reader)
    stub.Inquire(ending, metadata=[("authorization", f"Bearer {FULL}")])
    with pytest.raises((grpc.RpcError, StopIteration)):
        next(watch)


def test_a_refusal_lists_its_reasons(guarded, connect, api):
    def reasons(rpc, request):
        with pytest.raises(grpc.RpcError) as caught:
            rpc(request, metadata=[("authorization", f"Bearer {READ}")])
        return dict(caught.value.trailing_metadata())["ema-reasons"]

    stub = connect(guarded).stub
    assert reasons(stub.Delete, api.DeleteRequest(name="any")) == "read-only"
    assert reasons(stub.Stats, api.StatsRequest(name="absent")) == "about-model"


def test_every_rpc_needs_a_token_and_only_readers_take_the_read_only_one(guarded, connect, api):
    channel = connect(guarded).channel
    rpcs = re.findall(r"rpc (\w+)\(", (ROOT / "proto/ema/v1/service.proto").read_text())

    def allowed(token):
        names = set()
        for rpc in set(rpcs) - ({"Stop"} if token == FULL else set()):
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
    readers |= {"Describe", "ListStored"}
    assert allowed(READ) == readers
    assert allowed(FULL) >= allowed(READ) | {"Register", "Push", "Finish", "Delete"}
    reflect = channel.stream_stream(
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    )
    assert reflect(iter([])).code().name == "UNIMPLEMENTED"
    assert guarded.client.health()


def test_a_reader_that_may_not_write_gets_no_descriptor_of_a_checkpoint(guarded, track, name):
    track(WEIGHTS, address=guarded.address, credentials=es.Credentials(token=FULL)).close()
    for token, maps_the_file in (READ, False), (FULL, True):
        wait_until(lambda: client(guarded, token=READ).stats(name).shelved)
        with client(guarded, token=token).snapshot(name) as snapshot:
            assert snapshot.state_dict()["w"].tolist() == [1, 1]
            assert (str(guarded.state) in Path("/proc/self/maps").read_text()) == maps_the_file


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
    with pytest.warns(es.AverageWarning, match="ignore_finished"):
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


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n  " + text.replace("\n", " \n  "),
    ],
    ids=["mark", "mark and CRLF", "CR", "indented"],
)
def test_tokens_and_certificates_read_the_same_however_they_were_saved(
    save, files, new_daemon, tmp_path, monkeypatch
):
    for file in files.iterdir():
        (tmp_path / file.name).write_bytes(save(file.read_text()).encode())
    both = [(tmp_path / file).read_bytes() for file in ("other-ca.pem", "ca.pem")]
    (tmp_path / "both.pem").write_bytes(b"".join(both))
    monkeypatch.chdir(tmp_path)
    daemon = new_daemon(*TLS, *TOKENS, "--tls-client-ca", "both.pem", address=LOOPBACK).start()
    own = {"tls_ca": "both.pem", "tls_cert": "client.pem", "tls_key": "client.key"}
    for token in {"token": READ}, {"token": save(FULL + "\n")}, {"token_file": "full"}:
        assert client(daemon, **own, **token).models() == []

    monkeypatch.setenv("HOME", str(tmp_path))
    for key, file in (own | {"token_file": "read"}).items():
        monkeypatch.setenv(f"EMA_SIDECAR_{key.upper()}", f"~/{file} \r")
    assert es.Client(daemon.address).models() == []
    with pytest.raises(es.AccessDenied, match="not trusted"):
        client(daemon, tls_ca="System").models()


def test_a_certificate_that_is_about_to_expire_brings_warnings(new_daemon, script):
    flags = "--tls-cert", "ending.pem", "--tls-key", "ending.key"
    daemon = new_daemon(*flags, address=LOOPBACK).start()
    assert re.search("event=certificate_expiry .*--tls-cert expires in 4 days, on 2", daemon.log)
    warning = f"warning: the TLS certificate of the daemon at {daemon.address} expires in 4 days"
    listed = emactl("--address", daemon.address, "--tls-ca", "ca.pem", "list")
    assert (listed.returncode, listed.stderr.count(warning)) == (0, 1)
    code = """
        with es.Tracker({"w": torch.ones(1)}, name=NAME, schedule=es.Uniform()) as tracker:
            tracker.push()
        es.Client().snapshot(NAME)
    """
    trainer = script(code, EMA_SIDECAR_ADDRESS=daemon.address, EMA_SIDECAR_TLS_CA="ca.pem")
    assert trainer.succeed()[1].count(warning) == 1


def test_a_certificate_that_has_expired_is_named_on_its_own_side(new_daemon):
    flags = "--tls-cert", "expired.pem", "--tls-key", "other-ca.key"
    checked = emad("--listen", LOOPBACK, *flags, "--print-config")
    assert (
        "warning: the certificate in --tls-cert expired on 2020-01-02 03:04 UTC" in checked.stderr
    )
    daemon = new_daemon(*flags, address=LOOPBACK).start()
    assert re.search("event=certificate_expiry .*--tls-cert expired on 2", daemon.log)
    with pytest.raises(es.AccessDenied, match="has expired"):
        client(daemon, tls_ca="ca.pem").models()

    daemon = new_daemon(*TLS, "--tls-client-ca", "ca.pem", address=LOOPBACK).start()
    refused = emactl("--address", daemon.address, "--tls-ca", "ca.pem", *flags, "list")
    assert refused.returncode == 1
    assert "warning: this client's TLS certificate expired on 2" in refused.stderr


def test_authorities_bring_a_warning_only_if_none_of_them_lasts(new_daemon, files, tmp_path):
    both = tmp_path / "both.pem"
    both.write_text((files / "ending-ca.pem").read_text() + (files / "ca.pem").read_text())
    for authorities, warns in (both, False), ("ending-ca.pem", True):
        daemon = new_daemon(*TLS, "--tls-client-ca", authorities, address=LOOPBACK).start()
        assert ("--tls-client-ca expires in 4 days" in daemon.log) == warns
        assert daemon.log.count("certificate_expiry") == warns
        errors = emactl("--address", daemon.address, "--tls-ca", authorities, "health").stderr
        assert "this client trusts expires in 4 days" in errors if warns else errors == ""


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
