import json
import random

import peft
import pytest
import torch
from accelerate import Accelerator
from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel
from safetensors.torch import load_file
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import ema_sidecar as es
from ema_sidecar.integrations.accelerate import AcceleratedTracker
from ema_sidecar.integrations.export import save_pretrained
from oracle import Oracle
from releases import before, needs
from training import assert_same_bits, copy_of, is_lent


def gpt2(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes | changes, bos_token_id=0, eos_token_id=0))


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(8, 1, 1, block_out_channels=[32], layers_per_block=1, **blocks)


def lora():
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


def train(model, tracker, steps=2, optimizer=None):
    """Moves the trainable weights, and returns their averages."""
    oracle = Oracle(model)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
        optimizer.step()
        tracker.push()
        oracle.update()
    return oracle.values


def assert_close(tensors, expected, tolerance=2e-6):
    torch.testing.assert_close(
        dict(tensors), expected, rtol=tolerance, atol=tolerance, check_dtype=False
    )


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("make", [gpt2, unet])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": "100KB"}])
def test_from_pretrained_loads_the_average(make, options, track, tmp_path):
    model = make()
    tracker = track(model)
    expected = train(model, tracker)
    save_pretrained(tracker, model, tmp_path / "new/export", **options)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["export"]
    assert (len(list(tmp_path.rglob("*.safetensors"))) > 1) == bool(options)
    assert_close(type(model).from_pretrained(tmp_path / "new/export").state_dict(), expected)


@pytest.mark.parametrize(
    ("trained", "asked", "saved"),
    [
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, None, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float32),
    ],
)
def test_tied_weights_are_written_once_in_the_right_dtype(trained, asked, saved, track, tmp_path):
    model = gpt2().to(trained)
    tracker = track(model, ignore_names="*.wpe.*")
    expected = train(model, tracker)
    expected["transformer.wpe.weight"] = model.transformer.wpe.weight.detach()
    save_pretrained(tracker, model, tmp_path, dtype=asked)
    tensors = load_file(tmp_path / "model.safetensors")
    assert "lm_head.weight" not in tensors
    assert {tensor.dtype for tensor in tensors.values()} == {saved}
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path, torch_dtype="auto")
    assert (loaded.dtype, loaded.lm_head.weight is loaded.transformer.wte.weight) == (saved, True)
    assert_close(loaded.state_dict(), expected, 2e-6 if saved == torch.float32 else 1e-2)


def test_the_model_and_the_random_numbers_are_left_alone(track, client, name, tmp_path):
    model = gpt2()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracker = track(model, optimizer=optimizer)

    def observe():
        tensors = [(id(p), p._version, p.data_ptr()) for p in model.parameters()]
        generators = torch.get_rng_state().tolist(), random.getstate()
        return tensors, generators, model.training, model.config.to_dict()

    for _ in range(5):
        train(model, tracker, 1, optimizer)
        before = observe()
        save_pretrained(tracker, model, tmp_path, dtype=torch.float16)
        assert observe() == before
    assert is_lent(model.lm_head.weight)
    assert client.stats(name).applied == 5


def test_an_evaluator_needs_only_a_model_on_the_meta_device(track, client, name, tmp_path):
    model = gpt2()
    tracker = track(model)
    expected = train(model, tracker)
    tracker.close()
    with torch.device("meta"):
        empty = gpt2()
    save_pretrained(client.snapshot(name), empty, tmp_path)
    assert_close(GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), expected)


def test_wrappers_are_left_out_and_a_prefix_picks_a_part(track, tmp_path):
    model = gpt2()
    names = list(model.state_dict())
    model.transformer.h[0] = torch.compile(model.transformer.h[0], backend="eager")
    compiled = torch.compile(model, backend="eager")
    whole = nn.ModuleDict({"language": compiled, "critic": nn.Linear(2, 2)})
    tracker = track(whole)
    expected = dict(zip(names, train(whole, tracker).values(), strict=False))
    with pytest.raises(es.Mismatch, match=r'pass prefix="language\."'):
        save_pretrained(tracker, compiled, tmp_path)
    save_pretrained(tracker, compiled, tmp_path, prefix="language.")
    assert_close(GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), expected)


def test_a_closed_integration_and_its_saved_state_export_the_chosen_track(name, tmp_path):
    model = gpt2()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = {"first": es.Constant(0.5), "second": es.Constant(0.9)}
    accelerator = Accelerator(cpu=True)
    ema = AcceleratedTracker(accelerator, model, name=name, schedule=schedule, optimizer=optimizer)
    with ema:
        expected = train(model, ema, optimizer=optimizer)
    torch.save(ema.state_dict(), tmp_path / "state.pt")
    for index, average in enumerate((ema, torch.load(tmp_path / "state.pt"))):
        save_pretrained(average, model, tmp_path / str(index), track="second")
        assert_close(GPT2LMHeadModel.from_pretrained(tmp_path / str(index)).state_dict(), expected)


@pytest.mark.parametrize("frozen", ["ignore", "once"])
def test_peft_loads_an_adapter(frozen, track, tmp_path):
    model = lora()
    tracker = track(model, frozen=frozen)
    expected = train(model, tracker)
    (tmp_path / "README.md").write_text("My own words.")
    save_pretrained(tracker, model, tmp_path)
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 2
    assert_close(peft.PeftModel.from_pretrained(gpt2(), tmp_path).state_dict(), expected)
    assert "My own words." in (tmp_path / "README.md").read_text()


def test_peft_loads_a_prompt_that_is_computed_from_the_average(track, tmp_path):
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=2,
        encoder_reparameterization_type="LSTM",
        encoder_hidden_size=4,
        encoder_dropout=0.5,
    )
    model = peft.get_peft_model(gpt2(), config)
    tracker = track(model, frozen="ignore")
    train(model, tracker)
    generator = torch.get_rng_state()
    save_pretrained(tracker, model, tmp_path)
    assert torch.equal(torch.get_rng_state(), generator)
    with tracker.use_average():
        expected = peft.get_peft_model_state_dict(model.eval())
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), expected)


@needs("diffusers", "0.32")
def test_diffusers_loads_an_adapter(track, tmp_path):
    def make():
        return AutoencoderKL(block_out_channels=[32])

    model = make().to(torch.bfloat16)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    tracker = track(model, frozen="ignore")
    expected = {key: value for key, value in train(model, tracker).items() if "lora" in key}
    weights = copy_of(model)
    save_pretrained(tracker, model, tmp_path, dtype=torch.float32, upcast_before_saving=True)
    assert_same_bits(model.state_dict(), weights)
    loaded = make()
    file = "pytorch_lora_weights.safetensors"
    loaded.load_lora_adapter(tmp_path, prefix=None, weight_name=file, adapter_name="default")
    assert_close({key: loaded.state_dict()[key] for key in expected}, expected)


@before("diffusers", "0.32")
def test_an_adapter_that_diffusers_cannot_save_names_the_release(track, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=8, **blocks)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    with pytest.raises(es.InvalidArgument, match=r"needs diffusers 0\.32"):
        save_pretrained(track(model, frozen="ignore"), model, tmp_path / "export")
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("make", [gpt2, unet])
@pytest.mark.parametrize("variant", [None, "ema"])
def test_a_later_export_replaces_the_earlier_and_keeps_other_files(make, variant, track, tmp_path):
    model, folder = make(), tmp_path / "export"
    tracker = track(model)
    save_pretrained(tracker, model, folder, variant="other", max_shard_size="100KB")
    (folder / "tokenizer.json").write_text(json.dumps({}))
    others = files(folder)
    for index, size in enumerate(("1GB", "60KB", "100KB", "1GB")):
        train(model, tracker, 1)
        for place in (folder, tmp_path / str(index)):
            save_pretrained(tracker, model, place, variant=variant, max_shard_size=size)
        assert files(folder) == others | files(tmp_path / str(index))


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_export_changes_nothing(exists, track, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, **_):
        if "00002-of" in path:
            raise OSError("no space left")
        torch.save(tensors, path)

    model, folder = gpt2(), tmp_path / "export"
    tracker = track(model)
    if exists:
        save_pretrained(tracker, model, folder, max_shard_size="100KB")
    before = files(folder)
    train(model, tracker)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        save_pretrained(tracker, model, folder, max_shard_size="100KB")
    assert (list(tmp_path.iterdir()), files(folder)) == ([folder] * exists, before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": lambda: gpt2(n_layer=2)}, es.Mismatch, r'h\.1\..*" is in the model, but not'),
        ({"model": lambda: gpt2(n_layer=0)}, es.Mismatch, r'h\.0\..*" is in the average, but not'),
        ({"model": lambda: gpt2(n_positions=4)}, es.Mismatch, r"the model has \[4, 64\]"),
        ({"model": lambda: nn.Linear(2, 2)}, TypeError, "has save_pretrained"),
        ({"dtype": torch.float16}, es.InvalidArgument, r'ln_f\.bias": a value overflows'),
        ({"dtype": torch.int8}, es.InvalidArgument, "dtype must be one of"),
        ({"track": "slow"}, es.InvalidArgument, 'not of track "slow"'),
        ({"prefix": "unet."}, es.Mismatch, "no name in the average starts with"),
        ({"average": {}}, es.InvalidArgument, "did not come from"),
        ({"average": "name"}, TypeError, "not str"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(change, error, message, track, tmp_path):
    model = gpt2()
    nn.init.constant_(model.transformer.ln_f.bias, 1e6)
    arguments = {"average": track(model).snapshot(), "model": gpt2, **change}
    with pytest.raises(error, match=message):
        save_pretrained(**arguments | {"model": arguments["model"]()}, folder=tmp_path / "export")
    assert not list(tmp_path.iterdir())


def test_a_saved_state_that_lacks_trainable_tensors_warns(track, tmp_path):
    with pytest.warns(es.AverageWarning, match="keep the model's values"):
        save_pretrained(track(gpt2()).state_dict(), gpt2(n_layer=2), tmp_path)
