"""The demo and the C++ example run as a user would run them."""

import re
import subprocess
import sys

from harness import BIN, ROOT


def test_the_demo_reports_a_right_average_and_saves_its_plot(tmp_path):
    command = [sys.executable, ROOT / "examples/demo/run.py", "--steps", "60"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "applied 60 steps" in result.stdout
    assert "(shm, lend)" in result.stdout
    assert 0 < float(re.search(r"float64 reference: (\S+)", result.stdout)[1]) < 1e-5
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_cpp_example_lends_and_its_average_beats_its_weights(client):
    result = subprocess.run([BIN / "train_example"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    raw, average = map(float, re.search(r"weights (\S+), average (\S+)", result.stdout).groups())
    assert average < raw
    stats = client.stats("cpp-example")
    assert (stats.applied, stats.capture, stats.state) == (600, "lend", "finished")


def test_a_full_fine_tune_lends_while_a_second_process_scores_the_average(new_daemon, monkeypatch):
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", new_daemon("--no-checkpoints").start().address)
    command = [sys.executable, ROOT / "examples/finetune.py"]
    with subprocess.Popen([*command, "score"], stdout=subprocess.PIPE, text=True) as scorer:
        try:
            before = float(scorer.stdout.readline().split()[-1])
            trainer = subprocess.run(
                [*command, "train", "--steps=6"], capture_output=True, text=True
            )
            assert trainer.returncode == 0, trainer.stderr
            scores = re.findall(r"step (\d+): .* loss (\S+)", scorer.communicate(timeout=60)[0])
        finally:
            scorer.kill()
    assert "capture: lend" in trainer.stdout
    assert scores[-1][0] == "6"
    assert float(scores[-1][1]) < before


def test_the_mean_teacher_compares_every_way_to_keep_its_teacher():
    command = [sys.executable, ROOT / "examples/mean_teacher.py", "--steps=30", "--seeds=2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    errors = [float(error) for error in re.findall(r"([\d.]+)% ±", result.stdout)]
    assert len(errors) == 1 + 4 * 2
    assert max(errors[0], *errors[1::2]) < 70  # The students'. To guess would give 90.
