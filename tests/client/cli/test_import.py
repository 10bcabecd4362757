"""emactl import, on files that other libraries wrote."""

import json
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import ema_sidecar as es
from gpus import Weights
from harness import emactl
from oracle import Oracle
from training import Training, assert_same_bits, copy_of, network

AT_STEP_100 = "--step", 100, "--schedule", "Constant(0.9)"


def succeed(*words):
    result = emactl(*words)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal(*words):
    result = emactl(*words)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def oracle_from(values, source, step=100):
    oracle = Oracle(values)
    oracle.source, oracle.step = source, step
    return oracle


@pytest.fixture
def file(tmp_path):
    return tmp_path / "average.safetensors"


@pytest.fixture
def imported(name, file):
    def run(tensors):
        save_file(tensors, file)
        succeed("import", name, file, *AT_STEP_100)

    return run


@pytest.mark.parametrize("server", ["daemon", "tcp_daemon"])
def test_an_import_is_a_finished_run_that_pull_gives_back(request, server, name, file, tmp_path):
    daemon = request.getfixturevalue(server)
    tensors = {
        "several messages": torch.randn(700_001),
        "ü": torch.randn(3, 5).bfloat16(),
        "half": torch.randn(3).half(),
        "double": torch.randn((), dtype=torch.float64),
        "complex": torch.randn(2, dtype=torch.complex64),
        "count": torch.tensor(2**62 + 1),
        "flags": torch.tensor([True, False, True]),
        "eight bits": torch.tensor([0.5]).to(torch.float8_e4m3fn),
        "empty": torch.zeros(0, 2),
    }
    save_file(tensors, file)
    address = "--address", daemon.address
    answer = json.loads(succeed(*address, "--json", "import", name, file, *AT_STEP_100))
    assert (answer["step"], answer["track"], answer["tensors"]) == (100, "default", 9)
    stats = daemon.client.stats(name)
    assert (stats.state, stats.step, stats.run_id) == ("finished", 100, answer["run_id"])
    succeed(*address, "pull", name, "-o", tmp_path / "back")
    assert_same_bits(load_file(tmp_path / "back"), tensors)


@pytest.mark.parametrize(
    ("saved", "trained", "shadow"),
    [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16, torch.float64),
        (torch.float64, torch.float32, torch.float64),
    ],
)
def test_a_trainer_goes_on_from_a_file_of_any_precision(imported, track, saved, trained, shadow):
    average = copy_of(network(seed=5).to(saved))
    imported(average)
    training = Training(network().to(trained))
    tracker = track(
        training.model, optimizer=training.optimizer, if_exists="resume", shadow_dtype=shadow
    )
    oracle = oracle_from(average, training.model)
    oracle.check(tracker.snapshot(), tolerance=0)
    with pytest.raises(es.StepError, match="not ahead of step 100"):
        tracker.push(step=100)
    for step in range(101, 108):
        training.step()
        tracker.push(step=step)
        oracle.update()
    oracle.check(tracker.snapshot(), tolerance=2e-6 if shadow == torch.float32 else 1e-12)


def test_the_trainer_settles_each_tensors_rule(name, file, track):
    def weights(value, dtype):
        return {key: torch.full((2,), value, dtype=dtype) for key in ("w", "frozen", "copied")}

    mask = torch.tensor([0, -torch.inf])
    save_file(weights(10, torch.float32) | {"mask": mask, "dropped": torch.ones(1)}, file)
    result = emactl("import", name, file, *AT_STEP_100)
    assert result.returncode == 0
    assert 'NaN or infinity in tensor "mask"' in result.stderr

    model = torch.nn.ParameterDict(weights(20, torch.bfloat16))
    model["frozen"].requires_grad_(False)
    for key, buffer in {"mask": mask.flip(0), "dropped": mask, "absent": mask}.items():
        model.register_buffer(key, buffer.clone())
    options = {"copy_names": "copied", "ignore_names": ["dropped", "absent"]}
    tracker = track(model, if_exists="resume", **options)
    with pytest.warns(es.AverageWarning, match='other values than the model for .* "frozen"'):
        tracker.push(step=101)
    expected = {
        "w": torch.full((2,), 11.0),
        "frozen": torch.full((2,), 10, dtype=torch.bfloat16),
        "copied": torch.full((2,), 20, dtype=torch.bfloat16),
        "mask": mask.flip(0),
    }
    assert_same_bits(tracker.snapshot().state_dict(), expected)


def test_a_sharded_transformers_model_with_tied_weights_resumes(name, track, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    saved, model = GPT2LMHeadModel(config).bfloat16(), GPT2LMHeadModel(config)
    saved.save_pretrained(tmp_path, max_shard_size="4KB")
    index = tmp_path / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    assert len(set(shards.values())) > 2
    assert len(shards) == len(model.state_dict()) - 1

    succeed("import", name, index, *AT_STEP_100)
    evaluated = GPT2LMHeadModel(config).bfloat16()
    es.Client().snapshot(name).load_into(evaluated)
    assert_same_bits(evaluated.state_dict(), saved.state_dict())
    tracker = track(model, if_exists="resume")
    tracker.push(step=101)
    before, now = saved.state_dict(), model.state_dict()
    expected = {key: 0.9 * before[key].float() + 0.1 * now[key] for key in now}
    torch.testing.assert_close(dict(tracker.snapshot().state_dict()), expected)
    tracker.close()
    assert "as step 100" in succeed("import", name, tmp_path, "--replace", *AT_STEP_100)


WRAPPINGS = {
    "compiled": torch.compile,
    "a compiled part": lambda net: torch.nn.Sequential(torch.compile(net[0]), *net[1:]),
    "parallel": torch.nn.DataParallel,
    "both": lambda net: torch.nn.DataParallel(torch.compile(net)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("tracked", ["plain", "wrapped", "as a mapping"])
def test_a_wrapped_models_file_resumes(imported, track, name, file, wrapping, tracked):
    wrap, saved, model = WRAPPINGS[wrapping], network(seed=5), network()
    imported(wrap(saved).state_dict())
    source = {"plain": model, "wrapped": wrap(model), "as a mapping": wrap(model).state_dict()}
    tracker = track(source[tracked], if_exists="resume")
    tracker.push(step=101)
    found = tracker.snapshot().state_dict().values()
    oracle = oracle_from(copy_of(saved), model)
    oracle.update()
    found = dict(zip(model.state_dict(), found, strict=True))
    torch.testing.assert_close(found, oracle.values, check_dtype=False, rtol=2e-6, atol=2e-6)
    tracker.close()
    succeed("import", name, file, "--replace", *AT_STEP_100)


def test_a_compiled_models_file_serves_readers_at_once(imported, client, name):
    saved, model = network(seed=5), network()
    imported(torch.compile(saved).state_dict())
    client.snapshot(name).load_into(model)
    assert_same_bits(model.state_dict(), saved.state_dict())


def test_a_module_of_the_models_own_is_no_wrapper(imported, track, name, file):
    own = {"w": torch.ones(1), "module.w": torch.full((1,), 2.0), "a.module": torch.zeros(1)}
    imported({f"_orig_mod.{key}": tensor for key, tensor in own.items()})
    tracker = track({key: tensor + 5 for key, tensor in own.items()}, if_exists="resume")
    assert_same_bits(tracker.snapshot().state_dict(), own)

    save_file({"w": torch.ones(1), "_orig_mod.w": torch.zeros(1)}, file)
    succeed("import", f"{name}-twice", file, *AT_STEP_100)
    with pytest.raises(es.Mismatch, match=r'the model lacks tensor "_orig_mod\.w"'):
        track({"w": torch.ones(1)}, name=f"{name}-twice", if_exists="resume")


def test_a_trainers_checkpoint_warns_that_its_weights_are_no_average(track, name, file):
    save_file(small(), file)
    torch.save(track(small(), name=f"{name}-own").state_dict(), file.with_name("ema_sidecar.pt"))
    result = emactl("import", name, file.parent, *AT_STEP_100)
    assert (result.returncode, "its training weights" in result.stderr) == (0, True)


def test_a_pulled_file_brings_its_step_samples_track_and_dtypes(name, file, track):
    weights = {"w": torch.zeros(3), "z": torch.zeros(2, dtype=torch.complex128)}
    weights |= {"tied": weights["w"], "odd": torch.ones(3).to(torch.float8_e4m3fnuz)}
    schedule = es.HalfLife(samples=1000, rampup=0.5, start=2)
    options = {"schedule": {"slow": schedule}, "shadow_dtype": torch.float64}
    first = track(weights, name=f"{name}-first", **options)
    for step in range(1, 6):
        weights["w"] += step
        weights["z"] += 1j
        first.push(samples=8)
    first.snapshot().save(file)
    succeed("import", name, file, "--schedule", repr(schedule))

    second = track(weights, if_exists="resume", **options)
    for tracker in first, second:
        tracker.push(step=6, samples=8)
    assert_same_bits(second.snapshot().state_dict(), first.snapshot().state_dict())
    at_another_step = "--step", 7, "--schedule", repr(schedule)
    assert "pass --samples" in refusal("import", "other", file, *at_another_step)
    succeed("import", f"{name}-third", file, *at_another_step, "--samples", 56)


def test_a_trainer_takes_an_import_to_its_gpu(double, imported, track):
    weights = Weights(double)
    average = {key: torch.randn(value.shape).half() for key, value in weights.values.items()}
    imported(average)
    tracker = track(weights.tensors, if_exists="resume", shadow_device="cuda:0")
    tracker.push(step=101)
    oracle = oracle_from(average, weights.values)
    oracle.update()
    oracle.check(tracker.snapshot())
    assert double.daemon.client.stats(tracker.name).device == "cuda:0"


def small():
    return {"a": torch.ones(2), "b": torch.full((2,), 1e5), "n": torch.tensor(3)}


DIFFERENCES = {
    'lacks tensors "c0", "c1", "c2" and 2 more': {f"c{i}": torch.ones(1) for i in range(5)},
    'lacks tensor "b"': {"b": None},
    'tensor "a" has shape': {"a": torch.ones(1, 2)},
    'tensor "n" has dtype': {"n": torch.tensor(3.0)},
}


def changed(change):
    return {key: value for key, value in (small() | change).items() if value is not None}


def test_a_trainer_that_does_not_fit_is_told_and_leaves_the_import(imported, track, client, name):
    imported(small())
    tied = torch.ones(2)
    cases = {words: (changed(change), {}) for words, change in DIFFERENCES.items()} | {
        '"b" is tied to "a" in the model, but differs': (changed({"a": tied, "b": tied}), {}),
        '"b": a value overflows float16': (changed({"b": tied.half()}), {"copy_names": "b"}),
        'the tracks are "default", not "x"': (small(), {"schedule": {"x": es.Uniform()}}),
    }
    for words, (weights, options) in cases.items():
        with pytest.raises((es.Mismatch, es.InvalidArgument), match=words):
            track(weights, if_exists="resume", **options)
    assert client.stats(name).state == "finished"
    assert_same_bits(client.snapshot(name).state_dict(), small())
    with pytest.warns(es.AverageWarning, match=r"followed Constant\(decay=0.9\)"):
        track(small(), es.Uniform(), if_exists="resume")


def test_only_a_like_model_with_no_trainer_is_replaced(name, file, track, client):
    tracker = track(small())
    replace = "import", name, file, "--replace", *AT_STEP_100
    new = changed({"a": torch.zeros(2, dtype=torch.bfloat16)})
    save_file(new, file)
    assert "a trainer is running it" in refusal(*replace)
    tracker.close()
    assert "pass --replace" in refusal("import", name, file, *AT_STEP_100)
    assert 'the tracks "default", and would be left with "x"' in refusal(*replace, "--track", "x")
    for words, change in DIFFERENCES.items():
        save_file(changed(change), file)
        error = refusal(*replace)
        for part in (str(file), "for another model", words, "emactl delete"):
            assert part in error
    assert client.stats(name).step == 0
    assert_same_bits(client.snapshot(name).state_dict(), small())

    save_file(new, file)
    succeed(*replace)
    assert_same_bits(client.snapshot(name).state_dict(), new)


def test_a_model_with_other_tracks_is_not_replaced(name, file, track):
    track(small(), {"default": es.Uniform(), "slow": es.Constant(0.9)}).close()
    save_file(small(), file)
    assert '"default", "slow"' in refusal("import", name, file, "--replace", *AT_STEP_100)


def test_a_file_that_is_cut_or_of_another_format_changes_nothing(imported, name, file, client):
    imported(small())
    whole, run_id = file.read_bytes(), client.stats(name).run_id
    damages = [
        ('1 bytes are missing, of tensor "b"', lambda: file.write_bytes(whole[:-1])),
        ('missing, of tensors "n", "a", "b"', lambda: file.write_bytes(whole[:-24])),
        ("truncated: it has 30 bytes", lambda: file.write_bytes(whole[:30])),
        ("it has 0 bytes", lambda: file.write_bytes(b"")),
        ("2 bytes follow", lambda: file.write_bytes(whole + b"  ")),
        ("holds no tensors", lambda: save_file({}, file)),
        ("ema_sidecar.import_checkpoint", lambda: torch.save(small(), file)),
        ("ema_sidecar.import_checkpoint", lambda: file.write_bytes(pickle.dumps(small()))),
        ("git lfs pull", lambda: file.write_text("version https://git-lfs.github.com/spec/v1\n")),
        ("not a safetensors file", lambda: file.write_text("<html>Not found</html>")),
        ("No such file", file.unlink),
        ("not a regular file", lambda: os.mkfifo(file)),
    ]
    for words, damage in damages:
        damage()
        error = refusal("import", name, file, "--replace", *AT_STEP_100)
        assert str(file) in error
        assert words in error
    assert client.stats(name).run_id == run_id


def test_a_sharded_set_must_be_whole_and_alone_in_its_folder(name, tmp_path, client):
    folder = tmp_path / "set"
    folder.mkdir()
    first, second = (folder / f"m-0000{i}-of-00002.safetensors" for i in (1, 2))

    def error(path=folder):
        return refusal("import", name, path, *AT_STEP_100)

    assert "holds no *.safetensors file" in error()
    index = {"weight_map": {"a": first.name, "b": second.name}}
    (folder / "m.safetensors.index.json").write_text(json.dumps(index))
    save_file({"a": torch.ones(1)}, first)
    assert f'shard "{second.name}": it cannot be opened' in error()
    assert "one shard of a set" in error(first)
    save_file({"c": torch.ones(1)}, second)
    assert 'lacks tensor "b"' in error()
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, second)
    assert 'holds tensor "a", which the index does not put there' in error()
    os.truncate(second, second.stat().st_size - 1)
    assert f'shard "{second.name}": it is truncated' in error()

    second.unlink()
    save_file({"b": torch.zeros(1)}, tmp_path / "blob")
    second.symlink_to("../blob")
    save_file(small(), folder / "other.safetensors")
    assert '"other.safetensors"; name one' in error()
    assert name not in client.models()
    (folder / "other.safetensors").unlink()
    succeed("import", name, folder, *AT_STEP_100)
    assert_same_bits(client.snapshot(name).state_dict(), {"a": torch.ones(1), "b": torch.zeros(1)})


@pytest.mark.parametrize(
    "text",
    [
        "Constant(0.9)",
        "es.Constant( 1 - 1e-4, True, every = 4, )",
        "Ramp(decay=.99, start=9_007_199_254_740_993)",
        "InversePower(0.999)",
        "InversePower(0.999, 2, 3/4, min_decay=1E-1)",
        "HalfLife(100_000)",
        "HalfLife(None, 2*5e+5, rampup=0.05)",
        "ExponentialWarmup(0.999, 2000)",
        "Cosine(0.99, 100000)",
        "Uniform(start=5, every=2)",
        "PowerFunction(0.05)",
    ],
)
def test_a_schedule_reads_as_in_python_and_as_stats_prints_it(text, name, file, track, client):
    def schedule_of(model):
        return client.stats(model).tracks["default"].schedule

    schedule = eval(text, {"es": es, **vars(es)})
    printed = schedule_of(track(small(), schedule, name=f"{name}-python").name)
    save_file(small(), file)
    for typed in text, printed, repr(schedule):
        succeed("import", name, file, "--replace", "--step", 0, "--schedule", typed)
        assert schedule_of(name) == printed


def test_a_bad_schedule_or_step_says_what_is_wrong(name, file, client):
    save_file(small(), file)
    for text, words in {
        "0.999": "a call such as Constant(0.9999)",
        "Linear(1)": "Linear is none of Constant",
        "Constant()": "decay is missing",
        "Constant(0.9": 'expected "," or ")" at the end',
        "Constant(0.9) x": "expected nothing more",
        "Constant(nan)": "expected a number",
        "Constant(1/0)": "divides by zero",
        "Constant(-0.5)": "between 0 and 1, not -0.5",
        "Constant(0.9, 4)": "debias takes True or False",
        "Constant(0.9, decay=0.8)": "decay is given twice",
        "Constant(decay=0.9, decay=0.8)": "decay is given twice",
        "Constant(decay=0.9, True)": "an argument with a name",
        "Constant(decy=0.9)": "Constant takes no decy",
        "Ramp(0.9, 5)": "fewer positional arguments",
        "Uniform(every=2.5)": "every takes an integer",
    }.items():
        assert words in refusal("import", name, file, "--step", 1, "--schedule", text)
    command = "import", name, file, "--schedule", "Uniform()"
    assert "pass --step" in refusal(*command)
    assert "0 or more, not -1" in refusal(*command, "--step=-1")
    assert "not a 64-bit integer" in emactl(*command, "--step", 2**63).stderr
    assert name not in client.models()
    assert "as step 500 " in succeed(*command, "--step", "0500")
