import json
import re
import shlex

import pytest
import safetensors.torch
import torch

import ema_sidecar as es
from harness import emactl
from post_hoc import Walk
from training import Training, assert_same_bits


@pytest.fixture
def tracker(track):
    training = Training()
    training.model.tied = training.model[0].weight
    tracker = track(training.model, {"fast": es.Constant(0.5), "slow": es.Constant(0.99)})
    training.run(3, tracker)
    tracker.wait()
    return tracker


def test_health_exits_with_zero_only_when_a_daemon_serves(new_daemon):
    assert (emactl("health").returncode, emactl("health").stdout) == (0, "SERVING\n")
    absent = emactl("--address", new_daemon().address, "health", "--json")
    assert absent.returncode == 1
    assert json.loads(absent.stdout)["status"] == "NOT_SERVING"
    assert "cannot reach a daemon" in absent.stderr


def test_list_and_stats_speak_to_people_and_to_programs(tracker):
    (line,) = [line for line in emactl("list").stdout.splitlines() if tracker.name in line]
    assert line.split()[:3] == [tracker.name, "running", "3"]
    listed = {model["name"]: model for model in json.loads(emactl("--json", "list").stdout)}
    assert listed[tracker.name]["tracks"] == ["fast", "slow"]

    text = emactl("stats", tracker.name).stdout
    assert "3 applied, 0 repeated, 0 skipped, 0 rejected" in text
    assert text in emactl("stats").stdout
    stats = json.loads(emactl("stats", tracker.name, "--json").stdout)
    assert (stats["step"], stats["tracks"][0]["half_life"]) == (3, pytest.approx(1))


def test_pull_writes_a_file_that_the_stock_library_loads(tracker, tmp_path):
    file = tmp_path / "average.safetensors"
    assert "step 3" in emactl("pull", tracker.name, "-o", file).stdout
    assert_same_bits(safetensors.torch.load_file(file), tracker.snapshot().state_dict())
    with safetensors.safe_open(file, "pt") as opened:
        assert {"format": "pt", "ema.step": "3"}.items() <= opened.metadata().items()

    options = "--track", "slow", "--dtype", "bfloat16", "--names", "0.w*"
    assert emactl("pull", *options, tracker.name, "-o", file).returncode == 0
    expected = tracker.snapshot("slow").state_dict()["0.weight"].bfloat16()
    assert_same_bits(safetensors.torch.load_file(file), {"0.weight": expected})


def test_pull_casts_only_floats_and_names_the_tensor_that_overflows(track, name, tmp_path):
    weights = {"big": torch.tensor([7e4]), "small": torch.tensor([0.1]), "n": torch.tensor(70_001)}
    track(weights)
    file = tmp_path / "file"
    refused = emactl("pull", name, "-o", file, "--dtype", "float16")
    assert (refused.returncode, file.exists()) == (1, False)
    assert 'tensor "big": a value overflows float16' in refused.stderr

    filters = "--names", "sm*", "--names", "n"
    assert emactl("pull", name, "-o", file, "--dtype", "float16", *filters).returncode == 0
    expected = {"small": weights["small"].half(), "n": weights["n"]}
    assert_same_bits(safetensors.torch.load_file(file), expected)


def test_a_file_holds_every_kind_of_tensor(track, tmp_path):
    weights = {
        "flag": torch.tensor([True, False, True]),
        "scalar": torch.tensor(1.5, dtype=torch.float64),
        "empty": torch.zeros(0, 2),
        "narrow": torch.tensor([1 + 2j], dtype=torch.complex64),
        "wide": torch.tensor([1 + 2j], dtype=torch.complex128),
        "eight bits ü": torch.tensor([0.5]).to(torch.float8_e4m3fn),
    }
    track(weights, copy_names="*").snapshot().save(tmp_path / "all")
    loaded = safetensors.torch.load_file(tmp_path / "all")
    assert_same_bits(loaded, weights | {"wide": torch.view_as_real(weights["wide"])})


def test_a_pull_that_fails_says_why_and_leaves_the_old_file(tracker, tmp_path):
    file = tmp_path / "old"
    file.write_text("old")
    for words, arguments in {
        'model "absent"': ("absent", "-o", file),
        'no track "x"': (tracker.name, "--track", "x", "-o", file),
        'name matches "x*"': (tracker.name, "--names", "x*", "-o", file),
        "No such file or directory": (tracker.name, "-o", tmp_path / "no" / "folder"),
        "not a regular file": (tracker.name, "-o", tmp_path),
    }.items():
        result = emactl("pull", *arguments)
        assert result.returncode == 1
        assert words in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_delete_forgets_the_model_and_its_trainer_is_told(tracker, client):
    assert emactl("delete", tracker.name).returncode == 0
    assert tracker.name not in client.models()
    assert emactl("delete", tracker.name).returncode == 1
    with pytest.raises(es.NotFound, match="was deleted"):  # noqa: PT012
        tracker.push()
        tracker.wait()


@pytest.mark.parametrize(("words", "said"), [(["frob"], "frob"), ([], "Subcommands")])
def test_a_command_that_is_unknown_or_missing_fails(words, said):
    result = emactl(*words)
    assert result.returncode == 2
    assert said in result.stderr


def test_every_command_has_examples_that_it_accepts(new_daemon):
    text = emactl("--help").stdout
    commands = re.findall(r"^  ([a-z]+)  ", text.split("Subcommands:")[1], re.MULTILINE)
    assert {"pull", "top", "doctor"} <= set(commands)
    absent = new_daemon().address
    for command in commands:
        examples = re.findall(r"^  emactl (.+)", emactl(command, "--help").stdout, re.MULTILINE)
        assert examples, command
        for words in map(shlex.split, examples):
            assert command in words
            # A mistake in the words has another status.
            assert emactl("--address", absent, *words).returncode == 1, words


def test_pull_synthesises_also_from_a_state_folder(archiving, track, name, tmp_path):
    walk, file = Walk(), tmp_path / "file"
    with track(walk.tensors, es.PostHoc(archive_every=2)) as tracker:
        walk.run(tracker, 41)
    expected = archiving.client.snapshot(name, sigma_rel=0.15, step=40).state_dict()
    for where in [], ["--state-dir", archiving.state]:
        result = emactl(*where, "pull", name, "--sigma-rel", 0.15, "--step", 40, "-o", file)
        assert (result.returncode, result.stderr) == (0, "")
        assert f"wrote step 40 of {name}, sigma_rel 0.15 (profile error " in result.stdout
        assert torch.equal(safetensors.torch.load_file(file)["w"], expected["w"])
        assert "20 entries, steps 2 to 40" in emactl(*where, "stats", name).stdout
    sparse = emactl("--json", "pull", name, "--sigma-rel", 0.25, "--step", 4, "-o", file)
    assert "warning: the archive is too sparse" in sparse.stderr
    assert json.loads(sparse.stdout)["profile_error"] > 0.05
    missing = emactl("pull", name, "--sigma-rel", 0.15, "--step", 3, "-o", file)
    assert missing.returncode == 1
    assert "2 to 40 every 2" in missing.stderr
