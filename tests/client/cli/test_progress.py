"""The bar that emactl draws on a terminal during a large transfer."""

import re

import pytest
import safetensors.torch
import torch

from harness import emactl
from shards import start_shards, weights_at
from terminal import Terminal

SCHEDULE = "--step", 1, "--schedule", "Uniform()"
SHAPES = {"rows": (8, 1 << 20)}
WIPE = "\r\x1b[K"


def on_a_terminal(*words):
    """Returns how many stages had a bar, and what was printed after the last was wiped."""
    with Terminal(*words, columns=40) as terminal:
        status, text = terminal.finish()
    assert status == 0, text
    *stages, rest = text.split(WIPE)
    for bar in "".join(stages).split("\r")[1:]:
        assert re.fullmatch(r"\[[#.]+\] +\d+% .* of 32.*\x1b\[K", bar)
        assert len(bar.removesuffix("\x1b[K")) < 40
    return len(stages), rest


@pytest.mark.parametrize(("which", "stages"), [("daemon", 1), ("tcp_daemon", 2)])
def test_an_import_and_a_pull_draw_bars_that_fit_and_wipe_them(
    which, stages, name, tmp_path, request
):
    daemon = request.getfixturevalue(which)
    at, file, pulled = ("--address", daemon.address), tmp_path / "large", tmp_path / "pulled"
    weights = weights_at(1, SHAPES)
    safetensors.torch.save_file(weights, file)
    drawn, rest = on_a_terminal(*at, "import", name, file, *SCHEDULE)
    assert (drawn, rest.split()[0]) == (1, "imported")
    drawn, rest = on_a_terminal(*at, "pull", name, "-o", pulled)
    assert (drawn, rest.split()[0]) == (stages, "wrote")
    torch.testing.assert_close(safetensors.torch.load_file(pulled), weights, rtol=0, atol=0)

    piped = emactl(*at, "pull", name, "-o", pulled)
    assert (piped.returncode, piped.stderr) == (0, "")
    daemon.client.delete(name)


def test_a_sharded_pull_has_one_bar(daemon, name, tmp_path):
    for shard in start_shards(name, [daemon.address] * 2, SHAPES):
        shard.close()
    drawn, rest = on_a_terminal("pull", name, "-o", tmp_path / "pulled")
    assert (drawn, rest.split()[0]) == (1, "wrote")
    daemon.client.delete(name)
