"""Settings in any letter case, and with the spaces, line ends and marks that editors leave."""

import json
import re

import pytest
import tomllib
import torch
from safetensors.torch import load_file

import ema_sidecar as es
from harness import emactl, emad

AS_TYPED = {
    "upper case": str.upper,
    "capitalised": str.title,
    "spaces": lambda text: f" {text}\t ",
    "line end": lambda text: text + "\r\n",
    "byte-order mark": lambda text: "\ufeff" + text,
}
SETTINGS = {
    "log-level": "warning",
    "log-format": "json",
    "device": "cpu",
    "threads": "3",
    "idle-exit": "1h30m",
    "checkpoint-seconds": "2.5",
    "checkpoint-keep-runs": "all",
    "max-memory": "8gib",
    "insecure": "yes",
    "read-only": "on",
    "detach": "off",
    "listen": "127.0.0.1:7",
}


@pytest.fixture(params=AS_TYPED)
def typed(request):
    return AS_TYPED[request.param]


def options(*flags):
    result = emad(*flags, "--print-config")
    assert (result.returncode, result.stderr) == (0, "")
    return tomllib.loads(result.stdout)


def test_emad_reads_a_flag_a_key_and_a_variable_alike(typed, tmp_path, monkeypatch):
    monkeypatch.delenv("EMA_SIDECAR_ADDRESS")
    clean = options(*(f"--{key}={text}" for key, text in SETTINGS.items()))
    assert (clean["idle_exit"], clean["read_only"], clean["detach"]) == (5400, True, False)
    assert options(*(f"--{key.title()}={typed(text)}" for key, text in SETTINGS.items())) == clean

    lines = [f"{key.upper()} = {json.dumps(typed(text))}" for key, text in SETTINGS.items()]
    (tmp_path / "emad.toml").write_text("\n".join(lines))
    assert options("--config", tmp_path / "emad.toml") == clean

    for key, text in SETTINGS.items():
        monkeypatch.setenv("EMA_SIDECAR_" + key.upper().replace("-", "_"), typed(text))
    assert options() == clean


def test_a_path_loses_its_line_end_and_keeps_its_case_and_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert options("--state-dir", "/My State \r", "\r")["state_dir"] == "/My State "
    assert options("--state-dir=~/State")["state_dir"] == f"{tmp_path}/State"
    monkeypatch.delenv("EMA_SIDECAR_ADDRESS")
    (tmp_path / "emad.toml").write_text('listen = " UNIX:Emad.sock"')
    monkeypatch.setenv("EMA_SIDECAR_CONFIG", "~/emad.toml\r")
    assert options()["listen"] == f"unix:{tmp_path}/Emad.sock"


def test_a_variable_in_lower_case_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setenv("ema_sidecar_threads", "3")
    result = emad("--print-config")
    assert result.returncode == 0
    assert "unknown variable $ema_sidecar_threads" in result.stderr


def test_a_small_bare_size_warns_that_it_means_bytes(new_daemon, tmp_path):
    file = tmp_path / "emad.toml"
    file.write_text("max_memory = 8")
    warning = f"{file}:1: max_memory: 8 has no unit, and so means 8 bytes; write 8GiB"
    result = emad("--config", file, "--print-config")
    assert (result.returncode, warning in result.stderr) == (0, True)
    assert re.search(f"event=doubtful_option .*{warning}", new_daemon("--config", file).start().log)
    assert options("--config", file, "--max-memory", "8B")["max_memory"] == 8

    for budget in 50, "50":
        with pytest.warns(es.AverageWarning, match="archive_budget: 50 .* means 50 bytes"):
            es.PostHoc(archive_budget=budget)


def test_an_address_reaches_its_daemon(typed, daemon, tcp_daemon, monkeypatch):
    path = daemon.address.removeprefix("unix:")
    unix = re.sub("(?i)path", path, typed("unix:path"))
    tcp = typed(tcp_daemon.address.replace("127.0.0.1", "localhost"))
    token = es.Credentials(token="0123456789abcdef")  # It is sent only to this machine.
    for address in unix, tcp:
        assert es.Client(address, credentials=token).health()
        assert emactl("--address", address, "health").returncode == 0
        monkeypatch.setenv("EMA_SIDECAR_ADDRESS", address)
        assert es.Client().health()


def test_a_tracker_takes_its_keywords(typed, track, client, name):
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    words = {"transport": "stream", "shadow_device": "cpu", "buffers": "copy", "frozen": "ignore"}
    words |= {"on_error": "continue", "if_exists": "resume"}
    keywords = {key: typed(word) for key, word in words.items()}
    first = track(model, **keywords)
    first.push()
    with pytest.warns(es.AverageWarning, match="closed and taken over"):
        second = track(model, **keywords)
    snapshot = second.snapshot()
    assert (snapshot.step, list(snapshot.state_dict())) == (1, ["weight"])
    assert client.stats(name).transport == "stream"


def test_a_gpu_is_found_by_its_number_or_its_uuid(typed, double, track, name):
    client = double.daemon.client
    track({"w": torch.ones(1)}, shadow_device=typed("cuda:0")).close()
    assert client.stats(name).device == "cuda:0"
    uuid = re.findall(r"GPU-[0-9a-f-]+", double.daemon.log)[-1]
    track({"w": torch.ones(1)}, shadow_device=typed(uuid), if_exists="replace").close()
    assert client.stats(name).device == "cuda:0"
    client.delete(name)


def test_emactl_takes_its_arguments(typed, track, client, name, tmp_path):
    with track({"w": torch.ones(1)}) as tracker:
        tracker.push()
    flags = "--dtype", typed("bfloat16"), "--step", typed("1"), "--Timeout", typed("1m")
    pulled = emactl("PULL", f"{name}\r", *flags, "-o", f"{tmp_path}/file\r")
    assert pulled.returncode == 0, pulled.stderr
    assert load_file(tmp_path / "file")["w"].dtype == torch.bfloat16

    schedule = typed("es.Constant(0.5, debias=True, every=2)")
    imported = emactl("import", f"{name}-copy", tmp_path / "file", "--schedule", schedule)
    assert imported.returncode == 0, imported.stderr
    found = client.stats(f"{name}-copy").tracks["default"].schedule
    assert found == "Constant(decay=0.5, debias=True, every=2)"


def test_a_model_may_have_the_name_of_a_command(track, client):
    track({"w": torch.ones(1)}, name="Top").close()
    assert json.loads(emactl("--json", "stats", "Top").stdout)["name"] == "Top"
    client.delete("Top")


def test_a_token_file_in_utf_16_is_told_its_encoding(daemon, tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef", encoding="utf-16")
    result = emactl("--address", daemon.address, "--token-file", tmp_path / "token", "health")
    assert "saved as UTF-8" in result.stderr
