"""The daemon's metrics, and the files of monitoring/, against a real Prometheus."""

import contextlib
import json
import math
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import torch

import ema_sidecar as es
from harness import ROOT, Daemon, emad, wait_until
from shards import start_shards

MONITORING = ROOT / "monitoring"
PAGE = (ROOT / "docs/reference/metrics.md").read_text()
METRIC = r"\bema_[a-z_]+"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    assert found, f"{name} is missing; run scripts/setup --test"
    return found


def promtool(*words, text=None):
    command = [program("promtool"), *words]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def get(address, path="/metrics", data=None):
    with HTTP.open(f"http://{address}{path}", data, timeout=60) as response:
        return response.read().decode()


def values(text):
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {series: float(value) for series, _, value in lines}


@pytest.fixture(scope="module")
def own():
    with contextlib.closing(Daemon("--metrics-listen", "127.0.0.1:0", "--max-memory=1G")) as own:
        own.metrics = re.search(r"metrics=(\S+)", own.start().log)[1]
        yield own


def reject_a_push(tracker, weights):
    weights["w"][0] = math.nan
    with pytest.warns(es.AverageWarning):  # noqa: PT031
        tracker.push()
        tracker.wait()
    weights["w"][0] = 0


def test_the_metrics_are_the_stats_and_go_with_their_model(own, track, name):
    weights = {"w": torch.zeros(4)}
    tracker = track(weights, es.Constant(0.75), address=own.address)
    weights["w"] += 8
    tracker.push()
    reject_a_push(tracker, weights)
    own.client.checkpoint(name)
    stats, found = own.client.stats(name), values(get(own.metrics))
    model, default = f'model="{name}"', f'model="{name}",track="default"'
    expected = {
        f'ema_build_info{{version="{es.__version__}"}}': 1,
        "ema_memory_limit_bytes": 1 << 30,
        f'ema_model_state{{{model},state="running"}}': 1,
        f'ema_model_state{{{model},state="crashed"}}': 0,
        f"ema_model_step{{{model}}}": 1,
        f"ema_model_answered_step{{{model}}}": 2,
        f'ema_pushes_total{{{model},outcome="applied"}}': 1,
        f'ema_pushes_total{{{model},outcome="rejected"}}': 1,
        f"ema_track_decay{{{default}}}": 0.75,
        f"ema_track_distance{{{default}}}": 6,
        f"ema_checkpoint_lag_steps{{{model}}}": 0,
        f"ema_update_seconds_total{{{model}}}": stats.total_update_seconds,
        f"ema_trainer_wait_seconds_total{{{model}}}": stats.trainer_wait_seconds,
        f"ema_trainer_stall_seconds_total{{{model}}}": stats.trainer_stall_seconds,
    }
    assert {series: found[series] for series in expected} == pytest.approx(expected)
    assert found["ema_memory_used_bytes"] >= 32
    tracker.close()
    own.client.delete(name)
    assert name not in get(own.metrics)


def test_promtool_accepts_them_whatever_the_names_and_the_docs_list_them(own, track):
    track({"w": torch.ones(1)}, {'"\\': es.Constant(1.0)}, address=own.address, name='"a"} \\ ü')
    track({"w": torch.ones(1)}, es.PostHoc(), address=own.address)
    text = get(own.metrics)
    assert r'ema_track_decay{model="\"a\"} \\ ü",track="\"\\"}' in text
    promtool("check", "metrics", text=text)
    assert set(re.findall(r"# TYPE (\S+)", text)) == set(re.findall(f"`({METRIC})`", PAGE))


def test_each_shard_is_a_series_of_its_model(own, name):
    first, second = start_shards(name, [own.address] * 2)
    with first, second:
        second.take()
        found = values(get(own.metrics))
    assert [found[f'ema_model_step{{model="{name}",shard="{r}/2"}}'] for r in (0, 1)] == [0, 1]


def test_clients_that_stall_or_err_do_not_shut_out_a_scrape(own):
    host, port = own.metrics.split(":")
    with contextlib.ExitStack() as stack:
        for request in [b"", b"GET /met", b"\xff\r\n\r\n"] * 15:
            stack.enter_context(socket.create_connection((host, port))).sendall(request)
        assert "ema_models " in get(own.metrics, "/metrics?any=1")
    for path, data, code in [("/", None, "404"), ("/metrics", b"", "405")]:
        with pytest.raises(urllib.error.HTTPError, match=code):
            get(own.metrics, path, data)


def test_they_are_served_only_on_request_and_a_taken_port_is_named(own, daemon, new_daemon):
    assert "metrics=none" in daemon.log
    second = emad("--listen", new_daemon().address, "--metrics-listen", own.metrics)
    assert second.returncode == 1
    assert f"--metrics-listen {own.metrics}: cannot listen: Address already in use" in second.stderr


def test_each_alert_fires_when_it_should_and_is_documented():
    cases = ROOT / "tests/server/metrics/alerts_test.yml"
    promtool("test", "rules", cases)
    alerts = set(re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", cases.read_text()))
    guide = (ROOT / "docs/guides/monitor.md").read_text()
    assert alerts == set(re.findall(r"`(Ema[A-Z]\w+)`", guide))


@pytest.fixture
def prometheus(own, tmp_path):
    """Runs with the shipped files, only faster. Returns a function that asks its API."""
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    shipped = (MONITORING / "prometheus.yml").read_text()
    config = shipped.replace("127.0.0.1:7412", own.metrics).replace("15s", "500ms")
    assert f'["{own.metrics}"]' in config
    (tmp_path / "prometheus.yml").write_text(config)
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    command = [program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, stderr=file) as process:
        try:
            wait_until(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            address = re.search(r'"Listening on".* address=(\S+)', log.read_text())[1]
            yield lambda query: json.loads(
                get(address, "/api/v1/query?" + urllib.parse.urlencode({"query": query}))
            )["data"]["result"]
        finally:
            process.kill()


def test_prometheus_scrapes_fires_an_alert_and_has_data_for_each_panel(own, track, prometheus):
    weights = {"w": torch.zeros(4)}
    tracker = track(weights, address=own.address)
    wait_until(lambda: prometheus(f'ema_model_step{{model="{tracker.name}"}}'))
    # An alert is pending until the step is seen to move, and another until that step is durable.
    (pending,) = wait_until(lambda: prometheus("ALERTS"))
    assert (pending["metric"]["alertname"], pending["metric"]["alertstate"]) == (
        "EmaTrainerStalled",
        "pending",
    )
    tracker.push()
    tracker.wait()
    own.client.checkpoint(tracker.name)
    wait_until(lambda: prometheus("ALERTS") == [])
    reject_a_push(tracker, weights)
    (alert,) = wait_until(lambda: prometheus('ALERTS{alertstate="firing"}'))
    assert (alert["metric"]["alertname"], alert["metric"]["model"]) == (
        "EmaPushesRejected",
        tracker.name,
    )

    dashboard = (MONITORING / "dashboard.json").read_text()
    for variable, value in {
        "instance": ".*",
        "model": tracker.name,
        "__rate_interval": "1m",
    }.items():
        dashboard = dashboard.replace(f"${variable}", value)
    queries = [one["expr"] for panel in json.loads(dashboard)["panels"] for one in panel["targets"]]
    assert queries
    assert [query for query in queries if not prometheus(query)] == []
    used = set(re.findall(METRIC, dashboard + (MONITORING / "alerts.yml").read_text()))
    assert [metric for metric in used if not prometheus(metric)] == []
