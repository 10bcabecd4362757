"""emad's options, as flags, as variables and in a file."""

import re
import shlex
import subprocess

import pytest
import tomllib
import torch

import ema_sidecar as es
from harness import BIN, ROOT, emad, wait_until

PAGE = (ROOT / "docs/reference/emad.md").read_text()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("EMA_SIDECAR_ADDRESS")
    return tmp_path / "emad.toml"


def options(*flags):
    """What they come to, even if they name files or devices that are not here."""
    result = emad(*flags, "--print-config")
    assert result.returncode == 0 or "would not start here" in result.stderr, result.stderr
    return tomllib.loads(result.stdout)


def refusal(*flags):
    result = emad(*flags, "--print-config")
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def another(key, default):
    """A valid value that is not the default."""
    if isinstance(default, bool):
        return True
    if isinstance(default, int):
        return 7 if default != 7 else 6
    words = {"log_level": "error", "log_format": "json", "checkpoint_keep_runs": "7"}
    return "127.0.0.1:7" if key.endswith("listen") else words.get(key, f"/{key}")


def test_every_option_is_a_flag_a_variable_and_a_key_and_is_documented(file, monkeypatch):
    wanted = {key: another(key, default) for key, default in options().items()}
    texts = {key: str(value).lower() for key, value in wanted.items()}
    flags = {"--" + key.replace("_", "-"): text for key, text in texts.items()}
    listed = set(re.findall(r"^  (--[a-z-]+)", emad("--help").stdout, re.MULTILINE))
    assert listed - {"--config", "--print-config", "--version"} == flags.keys()
    pages = PAGE + (ROOT / "docs/reference/limits.md").read_text()
    assert [flag for flag in flags if not re.search(f"`{flag}[ `]", pages)] == []

    printed = emad(*(f"{flag}={text}" for flag, text in flags.items()), "--print-config").stdout
    assert tomllib.loads(printed) == wanted
    file.write_text(printed)
    assert options("--config", file) == wanted

    for key, text in texts.items():
        own = "DAEMON_" if key in ("tls_cert", "tls_key") else ""
        monkeypatch.setenv(f"EMA_SIDECAR_{own}{key.upper()}", text)
    assert options() == wanted


def test_a_flag_goes_before_a_variable_and_that_before_the_file(file, monkeypatch):
    file.write_text("threads = 1\nmax_models = 1\nmax_rank = 1\nmax_tracks = 1\ninsecure = true\n")
    variables = {"CONFIG": file, "THREADS": 2, "MAX_MODELS": "2\r", "MAX_RANK": "", "INSECURE": 1}
    for key, value in variables.items():
        monkeypatch.setenv(f"EMA_SIDECAR_{key}", str(value))
    lines = emad("--threads", "3", "--insecure=false", "--print-config").stdout.splitlines()
    assert {
        "threads = 3  # --threads",
        "insecure = false  # --insecure",
        "max_models = 2  # $EMA_SIDECAR_MAX_MODELS",
        f"max_rank = 1  # {file}:3: max_rank",
        f"max_tracks = 1  # {file}:4: max_tracks",
    } <= set(lines)


def test_a_clients_variables_mean_what_they_did(file, monkeypatch):
    file.write_text('listen = "127.0.0.1:1"\ntoken_file = "/token"\n')
    for key, value in {"ADDRESS": "unix:/a", "TOKEN": "secret" * 3, "TLS_CERT": "/client"}.items():
        monkeypatch.setenv(f"EMA_SIDECAR_{key}", value)
    result = emad("--config", file, "--print-config")
    found = tomllib.loads(result.stdout)
    assert (found["listen"], found["token_file"], found["tls_cert"]) == ("unix:/a", "", "")
    assert ("secret" * 3 in result.stdout, result.stderr) == (False, "")


def test_the_documented_file_reads_the_same_with_a_byte_order_mark_and_crlf(file):
    (text,) = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    file.write_text(text)
    clean = options("--config", file)
    assert (clean["max_memory"], clean["checkpoint_seconds"]) == (8 << 30, 120)
    assert clean["state_dir"] == str(file.parent / "state")
    file.write_bytes(text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    assert options("--config", file) == clean


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\nmax_memroy = 1", ':2: unknown key "max_memroy"; did you mean max_memory?'),
        (b'max_memory = "8X"', ':1: max_memory: "8X" is not a size'),
        (b"max_memory = 8GiB", 'see the key "max_memory", and put text, sizes and times in quotes'),
        (b"threads = 1.5", ':1: threads: "1.5" is not a number from 1 to 1024'),
        (b"state_dir = true", ":1: state_dir takes DIR, and not true"),
        (b"listen = []", ":1: listen takes one string, number or boolean"),
        (b"max-rank = 1\nmax_rank = 2", ":2: max_rank repeats"),
        (b"max_rank = 1\nmax-rank = 2", ":2: max-rank repeats"),
        (b"[limits]\nmax_rank = 1", ':1: unknown section "limits"'),
        ("threads = 1".encode("utf-16"), "is not a TOML file in UTF-8"),
        (None, "No such file or directory"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_key(file, content, words):
    if content is not None:
        file.write_bytes(content)
    error = refusal("--config", file)
    assert words in error
    assert str(file) in error


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("EMA_SIDECAR_IDLE_EXIT", "soon", '"soon" is not a time'),
        ("EMA_SIDECAR_INSECURE", "perhaps", '"perhaps" is neither true nor false'),
        ("EMA_SIDECAR_METRICS_LISTEN", "7412", '"7412" is not HOST:PORT'),
        ("EMA_SIDECAR_TOKNE", "1", "did you mean $EMA_SIDECAR_TOKEN?"),
    ],
)
def test_a_bad_variable_is_refused_by_name(monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    error = refusal()
    assert words in error
    assert f"${variable}" in error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--device gpu", "a device is cpu, cuda, cuda:N or a UUID"),
        ("--device cuda:63", '"cuda:63" is not available'),
        ("--group no-such-group", "there is no group"),
        ("--token-file /no/file", "cannot open the token file"),
        ("--tls-cert /no/file", "a TLS certificate and its key go together"),
        ("--listen 0.0.0.0:7411", "can be reached from other machines"),
        ("--read-only --no-checkpoints", "nothing to serve"),
    ],
)
def test_the_check_finds_what_would_stop_a_start_and_still_prints(flags, words):
    result = emad(*flags.split(), "--print-config")
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert "threads" in tomllib.loads(result.stdout)


def test_the_check_passes_beside_a_daemon_that_has_the_address(daemon):
    assert emad("--listen", daemon.address, "--print-config").returncode == 0


def test_a_daemon_runs_by_its_file_and_its_variables(new_daemon, monkeypatch, track):
    daemon = new_daemon()
    file = daemon.folder / "emad.toml"
    file.write_text('listen = "unix:emad.sock"\nstate_dir = "kept"\nmax_memory = "1M"\n')
    monkeypatch.delenv("EMA_SIDECAR_ADDRESS")
    for key, value in {"MAX_MODELS": "1", "IMAGE": "x", "SERVICE_HOST": "x"}.items():
        monkeypatch.setenv(f"EMA_SIDECAR_{key}", value)
    with daemon.log_file.open("w") as log:
        daemon.process = subprocess.Popen([BIN / "emad", "--config", file], stderr=log)
    wait_until(lambda: "event=listening" in daemon.log)
    assert re.findall(r"event=unknown_variable name=(\w+)", daemon.log) == ["EMA_SIDECAR_IMAGE"]
    with pytest.raises(es.LimitReached, match="the limit is 1048576"):
        track({"w": torch.ones(1 << 20)}, address=daemon.address)
    first = track({"w": torch.ones(1)}, address=daemon.address)
    with pytest.raises(es.LimitReached, match="--max-models"):
        track({"w": torch.ones(1)}, address=daemon.address, name="second")
    first.close()
    assert list((daemon.folder / "kept").rglob("manifest.json"))


def test_the_examples_in_help_are_accepted(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    file.touch()
    examples = re.findall(r"^  emad (-\S+(?: \S+)*)", emad("--help").stdout, re.MULTILINE)
    assert len(examples) >= 3
    for example in examples:
        assert options(*shlex.split(example.replace("--print-config", "")))
