import fractions

import pytest
import torch
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS, Network, Run
from ema_sidecar.compat.fme import EMAConfig, EMATracker, load_ema_params_if_available
from training import assert_same_bits, copy_of

FME = KINDS["fme"]


def trained(**options):
    run = Run()
    ema = EMATracker(run.model, 0.9, **options)
    run.run(5, FME, ema)
    return run, ema


def test_nesting_is_refused_before_the_training_weights_are_lost():
    run, ema = trained()
    before = copy_of(run.model)
    with ema.applied_params(run.model):
        assert torch.equal(run.model.head.bias, FME.head_bias(ema))
        with pytest.raises(RuntimeError, match="nest"), ema.applied_params(run.model):
            pass
    assert_same_bits(run.model.state_dict(), before)
    ema.store(run.model.parameters())
    ema.copy_to(run.model)
    ema.restore(run.model.parameters())
    assert_same_bits(run.model.state_dict(), before)


def test_a_parameter_that_stops_or_starts_being_trainable_is_an_error():
    run, ema = trained()
    run.model.head.bias.requires_grad_(False)
    with pytest.raises(ValueError, match=r"head\.bias to require gradient"):
        ema(run.model)
    with pytest.raises(AssertionError):
        ema.copy_to(run.model)
    run.model.requires_grad_(True)
    for error in (ValueError, KeyError):
        with pytest.raises(error, match=r"^parameter frozen is trainable, but has no average"):
            ema(run.model)
    with pytest.raises(ValueError, match=r"no parameter body\.bias; wrap or compile it before"):
        ema(nn.Sequential(run.model))
    assert ema.num_updates == 5


def test_names_that_collide_without_their_dots_stay_apart():
    model = nn.ModuleDict({"a": nn.ModuleDict({"b": nn.Linear(1, 1)}), "ab": nn.Linear(1, 2)})
    ema = EMATracker(model, 0.0)
    ema(model)
    state = EMATracker.from_state(ema.get_state(), model).get_state()
    for name, parameter in model.named_parameters():
        assert torch.equal(state["ema_params"][state["module_name_to_ema_name"][name]], parameter)


def test_a_resumed_run_has_the_decay_that_was_typed():
    run = Run()
    unbroken = EMATracker(run.model, 0.9999, False)
    resumed = EMATracker.from_state(unbroken.get_state(), run.model)
    run.run(3, FME, unbroken, resumed)
    assert_same_bits(resumed.get_state()["ema_params"], unbroken.get_state()["ema_params"])
    decay = es.Client().stats(resumed.sidecar_name).tracks["default"].decay
    assert decay == pytest.approx(0.9999, abs=1e-12)


def test_a_state_without_weights_warns_or_is_refused():
    run, ema = trained()
    state = {key: value for key, value in ema.get_state().items() if key != "ema_params"}
    with pytest.warns(es.AverageWarning, match="no ema_params"):
        resumed = EMATracker.from_state(state, run.model)
    assert resumed.num_updates == 5
    assert torch.equal(FME.head_bias(resumed), run.model.head.bias)
    with pytest.raises(ValueError, match="does not contain ema_params"):
        ema.load_ema_state_for_finetuning(state)


def test_a_config_takes_the_weights_and_the_counter_from_a_checkpoint(tmp_path):
    _, ema = trained()
    path = tmp_path / "ckpt.tar"
    torch.save({"ema": ema.get_state(), "other": fractions.Fraction(1, 3)}, path)
    with pytest.raises(ValueError, match=r"ckpt\.tar: it holds fractions\.Fraction.*trusted=True"):
        EMAConfig(0.5, str(path)).build(Network())
    tuned = EMAConfig(0.5, str(path), trusted=True).build(Network(seed=2))
    assert (tuned.decay, tuned.num_updates) == (0.5, 5)
    assert_same_bits(tuned.get_state()["ema_params"], ema.get_state()["ema_params"])
    with pytest.raises(es.Mismatch, match=r'ckpt\.tar: tensor "body.weight" has shape \[64, 64\]'):
        EMAConfig(0.5, path, trusted=True).build(Network(width=32))
    torch.save({"stepper": {}}, path)
    with pytest.raises(ValueError, match="does not contain EMA state"):
        EMAConfig(0.5, path).build(Network())


def test_a_config_takes_the_flag_or_the_path_second():
    assert EMAConfig(0.5, False, "a") == EMAConfig(
        0.5, faster_decay_at_start=False, resume_ema_ckpt_path="a"
    )
    assert EMAConfig(0.5, "a") == EMAConfig(0.5, resume_ema_ckpt_path="a")


def test_a_checkpoints_average_is_written_into_a_model_if_it_has_one():
    _, ema = trained()
    model = Network(seed=2)
    before = copy_of(model)
    for checkpoint in ({}, {"ema": ema.get_state(include_params=False)}):
        assert not load_ema_params_if_available(checkpoint, model, "ckpt.tar")
    assert_same_bits(model.state_dict(), before)
    assert load_ema_params_if_available({"ema": ema.get_state()}, model, "ckpt.tar")
    assert torch.equal(model.head.bias, FME.head_bias(ema))
    assert torch.equal(model.frozen, before["frozen"])
    with pytest.raises(ValueError, match="not a parameter of the model"):
        EMATracker.copy_params_from_state(ema.get_state(), nn.Linear(1, 1))


def test_the_average_of_a_parameter_that_has_gone_stays():
    run, ema = trained()
    before = ema.get_state()["ema_params"]
    run.model.head.bias = None
    ema = EMATracker.from_state(ema.get_state(), run.model)
    with pytest.warns(es.AverageWarning, match=r'no "head\.bias"'):
        run.run(2, FME, ema)
    after = ema.get_state()["ema_params"]
    assert torch.equal(after["headbias"], before["headbias"])
    assert not torch.equal(after["headweight"], before["headweight"])


def test_a_model_need_not_be_a_module():
    class Holder:
        def __init__(self):
            self.weight = nn.Parameter(torch.zeros(1))

        def named_parameters(self):
            yield "w", self.weight

    model = Holder()
    ema = EMAConfig(0.5, faster_decay_at_start=False).build(model)
    model.weight.data += 1
    ema(model)
    ema.copy_to(model)
    assert model.weight.item() == 0.5
