"""Other classes' checkpoints start a tracker."""

import argparse
import datetime
import fractions
import json
import random
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS, Network, Run, each, eager
from harness import emactl
from releases import before, has, needs
from training import assert_same_bits, copy_of


def trained(label, run=None):
    kind, run = KINDS[label] if isinstance(label, str) else label, run or Run()
    ema = kind.make(run.model, original=True, **eager(kind))
    run.run(7, kind, ema)
    return run, ema, kind.save(ema)


@each()
@pytest.mark.parametrize("place", ["alone", "nested", "prefixed"])
def test_each_originals_checkpoint_starts_every_track(kind, place, track, tmp_path):
    run, ema, state = trained(kind)
    counts = kind not in (KINDS["timm"], KINDS["dreambooth"])
    if place == "nested":
        arguments = (argparse.Namespace if has("torch", "2.6") else dict)(lr=1)
        rest = {"optimizer": run.optimizer.state_dict(), "args": arguments}
        state = {"model": run.model.state_dict(), "extras": [{"model_ema": state}], **rest}
    elif place == "prefixed":  # As in the state_dict of a module that has both.
        parts = {"net": run.model.state_dict(), "ema": state}
        state = {"state_dict": {f"{p}.{k}": v for p in parts for k, v in parts[p].items()}}
    torch.save(state, tmp_path / "last.pt")

    tracker = track(run.model, {"a": es.Constant(0.5), "b": es.Uniform()})
    es.import_checkpoint(tmp_path / "last.pt", tracker, step=None if counts else 7)
    expected = kind.head_bias(ema)
    assert tracker.step == 7
    assert torch.equal(tracker.snapshot("b").state_dict()["head.bias"], expected)
    tracker.push()
    found = tracker.snapshot("b").state_dict()["head.bias"]
    torch.testing.assert_close(found, expected * 7 / 8 + run.model.head.bias.detach() / 8)
    tracker.snapshot().load_into(Network())
    if not counts:
        with pytest.raises(es.InvalidArgument, match=r"last\.pt: it does not say .* pass step="):
            es.import_checkpoint(tmp_path / "last.pt", tracker)


def test_the_trackers_rules_hold_and_what_was_not_averaged_is_the_models(track, tmp_path, client):
    run, _, state = trained("fme")
    run.model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    torch.save(state, tmp_path / "ema.pt")
    track(run.model).close()  # So the new tracker has nothing registered.
    tracker = track(run.model.bfloat16(), buffers="copy", ignore_names="head.weight")
    es.import_checkpoint(tmp_path / "ema.pt", tracker)
    saved = tracker.state_dict()
    rules, tensors = saved["rules"], saved["tracks"]["default"]["tensors"]
    names = "body.bias", "frozen", "norm.running_mean", "mask", "head.weight"
    assert [rules.get(name) for name in names] == ["average", "once", "copy", "mask", None]
    assert torch.equal(tensors["body.bias"], state["ema_params"]["bodybias"])
    assert torch.equal(tensors["norm.running_mean"], run.model.norm.running_mean)
    tracker.push()
    tracker.wait()


def test_wrappers_ties_and_lists_of_trainable_parameters_are_matched(track, tmp_path):
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    model.b.weight = model.a.weight
    model.a.bias.requires_grad_(False)
    tracker = track(model)
    ones, twos = torch.ones(2, 2), torch.full((2,), 2.0)
    state = {"module._orig_mod.b.weight": ones, "module.a.bias": twos, "module.b.bias": twos + 1}
    save_file(state, tmp_path / "ema.safetensors")
    es.import_checkpoint(tmp_path / "ema.safetensors", tracker, step=3)
    expected = {"a.weight": ones, "b.weight": ones, "a.bias": twos, "b.bias": twos + 1}
    assert_same_bits(tracker.snapshot().state_dict(), expected)

    torch.save({"shadow_params": [ones * 5, twos], "num_updates": 9}, tmp_path / "ema.pt")
    es.import_checkpoint(tmp_path / "ema.pt", tracker)
    expected = {"a.weight": ones * 5, "b.weight": ones * 5, "a.bias": model.a.bias, "b.bias": twos}
    assert_same_bits(tracker.snapshot().state_dict(), expected)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "8KB"}, {"safe_serialization": False}])
def test_a_save_pretrained_folder_has_its_step_in_its_config(options, track, tmp_path):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    saved, live = (UNet2DModel(block_out_channels=[8], norm_num_groups=4, **blocks) for _ in "ab")
    saved.register_to_config(optimization_step=12)
    saved.save_pretrained(tmp_path, **options)
    tracker = track(live)
    es.import_checkpoint(tmp_path, tracker)
    assert tracker.step == 12
    assert_same_bits(tracker.snapshot().state_dict(), saved.state_dict())


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "4KB"}])
def test_the_hidden_files_of_a_mac_are_passed_over(options, track, client, name, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    saved, model = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    saved.save_pretrained(tmp_path, **options)
    for file in list(tmp_path.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    tracker = track(model)
    es.import_checkpoint(tmp_path, tracker, step=3)
    assert_same_bits(tracker.snapshot().state_dict(), saved.state_dict())

    emactl("import", f"{name}-served", tmp_path, "--step", 3, "--schedule", "Uniform()")
    client.snapshot(f"{name}-served").load_into(model)
    assert_same_bits(model.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.filterwarnings("ignore:.*LeafSpec")
@pytest.mark.parametrize(("every", "updates"), [(1, 6), (2, 3)])
@needs("lightning", "2.6")
def test_lightnings_weight_averaging_is_imported_with_its_step(every, updates, track, tmp_path):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters({"folder": folder})
            self.net = Network()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

        def training_step(self, batch):
            return (self.net(batch) - 1).square().mean()

    averaging = pl.callbacks.EMAWeightAveraging(decay=0.8, update_every_n_steps=every)
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "last")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[averaging, saving], **quiet)
    module = Module(tmp_path)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(48, 64), batch_size=8))
    average = copy_of(module)  # The callback leaves it there.

    tracker = track(Module(tmp_path))
    es.import_checkpoint(tmp_path / "last.ckpt", tracker)
    assert tracker.step == updates
    assert_same_bits(tracker.snapshot().state_dict(), average)
    es.import_checkpoint(tmp_path / "last.ckpt", tracker, key="current_model_state", step=6)
    assert not torch.equal(
        *(x["net.head.bias"] for x in (average, tracker.snapshot().state_dict()))
    )


def as_numpy_1_saves_it(path):
    with zipfile.ZipFile(path) as file:
        records = {name: file.read(name) for name in file.namelist()}
    with zipfile.ZipFile(path, "w") as file:
        for name, data in records.items():
            file.writestr(name, data.replace(b"numpy._core.", b"numpy.core."))


@pytest.mark.parametrize("rewrite", [lambda _: None, as_numpy_1_saves_it], ids=["2", "1"])
@needs("torch", "2.6")
def test_numpy_values_paths_and_dates_beside_the_average_need_no_trust(rewrite, track, tmp_path):
    run, ema, state = trained("fme")
    scalars = np.float64(0.5), np.float32(1), np.float16(1), np.uint8(1), np.True_, np.str_("a")
    rest = {
        "best_validation_loss": scalars,
        "random": np.random.get_state(),
        "args": argparse.Namespace(out=tmp_path, began=datetime.datetime(2020, 1, 2)),
    }
    torch.save({"ema": state | {"num_updates": np.int64(7)}, **rest}, tmp_path / "ckpt.tar")
    rewrite(tmp_path / "ckpt.tar")
    tracker = track(run.model)
    with torch.serialization.safe_globals([np.dtype]):
        allowed = set(torch.serialization.get_safe_globals())
        es.import_checkpoint(tmp_path / "ckpt.tar", tracker)
        assert set(torch.serialization.get_safe_globals()) == allowed
    assert tracker.step == 7
    assert torch.equal(tracker.snapshot().state_dict()["head.bias"], KINDS["fme"].head_bias(ema))


@before("torch", "2.6")
def test_an_older_torch_names_the_release_that_needs_no_trust(track, tmp_path):
    run, _, state = trained("fme")
    torch.save({"ema": state, "args": argparse.Namespace(lr=1)}, tmp_path / "last.pt")
    tracker = track(run.model)
    with pytest.raises(es.InvalidArgument, match=r"Namespace, which takes torch 2\.6 or else full"):
        es.import_checkpoint(tmp_path / "last.pt", tracker)
    es.import_checkpoint(tmp_path / "last.pt", tracker, trusted=True)
    assert tracker.step == 7


def test_several_averages_take_a_key(track, tmp_path):
    run, ema, state = trained("diffusers")
    other = trained("swa_utils", Run(seed=1))[2]
    torch.save(
        {"unet": state, "more": {"swa": other}, "raw": Network(2).state_dict()}, tmp_path / "f"
    )
    tracker = track(run.model)
    with pytest.raises(es.InvalidArgument, match=r'choose among "unet", "more\.swa" with key='):
        es.import_checkpoint(tmp_path / "f", tracker)
    with pytest.raises(es.InvalidArgument, match=r'nothing under "vae"; it has the keys "unet"'):
        es.import_checkpoint(tmp_path / "f", tracker, key="vae")
    for key, bias in (
        ("unet", ema.shadow_params[-1]),
        ("more", other["module.head.bias"]),
        ("raw", Network(2).head.bias),
    ):
        es.import_checkpoint(tmp_path / "f", tracker, key=key, step=1)
        assert torch.equal(tracker.snapshot().state_dict()["head.bias"], bias)


def test_a_trackers_own_state_is_sent_to_load_state_dict(track, tmp_path):
    model = Network()
    tracker = track(model)
    torch.save({"model": model.state_dict(), "ema": tracker.state_dict()}, tmp_path / "last.pt")
    torch.save(tracker.state_dict(), tmp_path / "ema_sidecar.pt")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    for path in (tmp_path / "last.pt", tmp_path / "ema_sidecar.pt", tmp_path):
        with pytest.raises(es.InvalidArgument, match=r"\.pt: .* the tracker's load_state_dict"):
            es.import_checkpoint(path, tracker, step=1)


def test_a_trusted_file_may_hold_a_whole_module(track, tmp_path):
    torch.save({"ema": nn.Linear(2, 2), "updates": 4}, tmp_path / "last.pt")
    tracker = track(nn.Linear(2, 2))
    es.import_checkpoint(tmp_path / "last.pt", tracker, step=4, trusted=True)
    saved = torch.load(tmp_path / "last.pt", weights_only=False)["ema"]
    assert_same_bits(tracker.snapshot().state_dict(), saved.state_dict())


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def index(path, shards):
    save_file({"x": torch.zeros(1)}, path.with_name("shard"))
    path.with_name("bad.index.json").write_text(json.dumps({"weight_map": shards}))
    return path.with_name("bad.index.json")


def nan_state():
    state = trained("torch_ema")[2]
    state["shadow_params"][2][0] = torch.nan
    return state


WEIGHTS = Network().state_dict()
BAD_FILES = {
    "absent": (lambda p: None, es.NotFound, "No such file"),
    "empty": (lambda p: p.touch(), es.InvalidArgument, "it is empty"),
    "text": (lambda p: p.write_text("not a model") and None, es.InvalidArgument, "neither a"),
    "empty folder": (lambda p: p.mkdir(), es.NotFound, "no model's weights"),
    "cut zip": (lambda p: torch.save(WEIGHTS, p) or cut(p, 0.9), es.InvalidArgument, "truncated"),
    "cut pickle": (
        lambda p: torch.save(WEIGHTS, p, _use_new_zipfile_serialization=False) or cut(p, 0.9),
        es.InvalidArgument,
        "truncated",
    ),
    "cut safetensors": (
        lambda p: save_file(WEIGHTS, p) or cut(p, 0.9),
        es.InvalidArgument,
        "truncated",
    ),
    "code": (
        lambda p: torch.save({"x": fractions.Fraction(1)}, p),
        es.InvalidArgument,
        "fractions.Fraction.* trusted=True",
    ),
    "code in an array": (
        lambda p: torch.save({"x": np.array([fractions.Fraction(1)])}, p),
        es.InvalidArgument,
        "trusted=True",
    ),
    "a tensor": (lambda p: torch.save(torch.ones(1), p), es.InvalidArgument, "holds a Tensor"),
    "no average": (
        lambda p: torch.save({"model": WEIGHTS, "epoch": 3}, p),
        es.InvalidArgument,
        'no average was found in it; it has the keys "model", "epoch"',
    ),
    "nan": (lambda p: torch.save(nan_state(), p), es.InvalidArgument, '"body.bias" holds NaN'),
    "narrower": (
        lambda p: torch.save(
            KINDS["torch_ema"].make(Network(width=3), original=True).state_dict(), p
        ),
        es.Mismatch,
        r'"body.weight" has shape \[64, 3\], and the model has \[64, 64\]',
    ),
    "shorter": (
        lambda p: torch.save({"shadow_params": [torch.ones(2)]}, p),
        es.Mismatch,
        r'it has 1 parameters, and the model has 7: tensor "frozen" has shape \[2\].* and 4 more',
    ),
    "other names": (
        lambda p: save_file(
            {**WEIGHTS, "extra": torch.ones(1), "head.bias": torch.ones(4).int()}, p
        ),
        es.Mismatch,
        '"head.bias" has dtype torch.int32.*; tensor "extra" is not in the model',
    ),
    "lost shard": (lambda p: index(p, {"x": "bad-shard"}), es.NotFound, "No such file"),
    "foreign shard": (lambda p: index(p, {"x": "../shard"}), es.InvalidArgument, "same folder"),
    "bad index": (lambda p: index(p, [1]), es.InvalidArgument, "no weight_map"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault_and_changes_nothing(case, track, tmp_path):
    write, error, message = BAD_FILES[case]
    path = write(tmp_path / "bad") or tmp_path / "bad"
    tracker = track(Network(seed=1))
    tracker.push()
    before = tracker.snapshot()
    with pytest.raises(error, match=f"^{tmp_path}/bad.*: .*{message}"):
        es.import_checkpoint(path, tracker, step=5)
    after = tracker.snapshot()
    assert (after.run_id, after.step, tracker.step) == (before.run_id, 1, 1)
    assert_same_bits(after.state_dict(), before.state_dict())


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_random_damage_gives_only_errors_of_this_package(save, track, tmp_path):
    model, path, generator = nn.Linear(2, 2), tmp_path / "file", random.Random(0)
    tracker = track(model)
    save(model.state_dict(), path)
    whole, failures = path.read_bytes(), 0
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[generator.randrange(min(len(whole), 400))] = generator.randrange(256)
        path.write_bytes(damaged)
        try:
            es.import_checkpoint(path, tracker, step=1)
        except es.Error as error:
            failures += str(error).startswith(str(path))
    assert failures > 30
