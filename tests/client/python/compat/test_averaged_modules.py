"""The module that ema_pytorch, timm, AveragedModel and Dreambooth hand out."""

import copy

import pytest
import torch
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS, Network, Run, assert_within_rounding, each, eager
from ema_sidecar import compat
from training import assert_same_bits, is_lent

every = each("ema_pytorch", "timm", "swa_utils", "dreambooth")
modules = each("ema_pytorch", "timm", "swa_utils")


def module_of(ema):
    return getattr(ema, getattr(ema, "_CHILD", "model"))


def is_filled(ema):
    return ema._copy.is_filled


def pair(kind, model):
    ours, theirs = (kind.make(model, original=flag, **eager(kind)) for flag in (False, True))
    return ours, theirs, getattr(theirs, getattr(ours, "_CHILD", ""), None)


@every
def test_it_takes_memory_only_from_its_use_to_the_next_update(kind, caplog):
    run = Run()
    ema = kind.make(run.model, optimizer=run.optimizer, **eager(kind))
    run.run(2, kind, ema)
    assert not is_filled(ema)
    assert torch.equal(module_of(ema).eval().head.bias, kind.head_bias(ema))
    ema(torch.zeros(2, 64))
    assert is_filled(ema)
    run.run(1, kind, ema)
    assert not is_filled(ema)
    assert not module_of(ema).training
    assert "holds the averaged module" not in caplog.text


@every
@pytest.mark.parametrize(
    ("take", "bias_of"),
    [
        (lambda module: module, lambda held: held.head.bias),
        (lambda module: module.head, lambda held: held.bias),
        (lambda module: module.head.bias, lambda held: held),
        (lambda module: module.state_dict(), lambda held: held["head.bias"]),
        (lambda module: module.describe, lambda held: held()),
    ],
    ids=["module", "child", "parameter", "state_dict", "method"],
)
def test_whatever_is_held_of_it_follows_every_update(kind, take, bias_of, caplog, client):
    run = Run()
    ours, theirs, _ = pair(kind, run.model)
    held = take(module_of(ours))
    bias_of(held).sum()
    for _ in range(4):
        run.run(1, kind, ours, theirs)
        assert_within_rounding(bias_of(held).detach(), kind.head_bias(theirs))
    assert caplog.text.count("holds the averaged module") == 1
    assert client.stats(ours.sidecar_name).applied == 4
    del held
    run.run(1, kind, ours)
    assert not is_filled(ours)


@modules
def test_a_graph_through_it_survives_an_update(kind):
    run = Run()
    ema = kind.make(run.model, **eager(kind)).train(False)
    inputs = torch.randn(2, 64, requires_grad=True)
    loss = ema(inputs).sum()
    run.run(1, kind, ema)
    loss.backward()
    assert inputs.grad.abs().sum() > 0


@modules
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("how", ["load_state_dict", "data", "new layer"])
def test_writes_to_it_count(kind, steps_before, how):
    run, other = Run(), Network(seed=8)
    ours, theirs, their_module = pair(kind, run.model)
    run.run(steps_before, kind, ours, theirs)
    for module in (module_of(ours), their_module):
        if how == "load_state_dict":
            module.load_state_dict(other.state_dict())
        elif how == "data":
            module.head.bias.data.fill_(3)
        else:
            module.head = copy.deepcopy(other.head).requires_grad_(False)
    del module
    for _ in range(2):
        assert_within_rounding(ours.state_dict(), theirs.state_dict())
        run.run(1, kind, ours, theirs)


def test_a_write_at_every_step_is_called_slow_once(caplog):
    kind, run = KINDS["ema_pytorch"], Run()
    ema = kind.make(run.model, optimizer=run.optimizer, **eager(kind))
    for _ in range(8):
        ema.ema_model.head.bias.mul_(0.9)
        run.run(1, kind, ema)
    assert caplog.text.count("sent to the daemon again at each update") == 1


@each("timm", "swa_utils")
@pytest.mark.parametrize("how", ["the drop-in", "the drop-in, once filled", "the module"])
def test_a_narrower_module_does_not_narrow_the_shadow(kind, how):
    run = Run()
    ours, theirs, _ = pair(kind, run.model)
    run.run(3, kind, ours, theirs)
    if how != "the drop-in":
        module_of(ours)
    (module_of(ours) if how == "the module" else ours).to(torch.bfloat16)
    for _ in range(2):
        assert module_of(ours).body.weight.dtype == module_of(ours).cache.dtype == torch.bfloat16
        run.run(1, kind, ours, theirs)
    assert_within_rounding(ours.state_dict(), theirs.state_dict())


@modules
def test_a_parent_saves_loads_and_moves_it_without_filling_it(kind):
    run = Run()
    ours, theirs, _ = pair(kind, run.model)
    parents = nn.ModuleDict({"ema": ours}), nn.ModuleDict({"ema": theirs})
    run.run(3, kind, ours, theirs)
    parents[0].eval().to("cpu").zero_grad()
    assert_within_rounding(parents[0].state_dict(), parents[1].state_dict())
    run.run(3, kind, theirs)
    parents[0].load_state_dict(parents[1].state_dict())
    assert_same_bits(parents[0].state_dict(), parents[1].state_dict())
    assert not is_filled(ours)
    assert not module_of(ours).training


@modules
def test_a_parent_that_saves_and_restores_modes_reaches_it(kind):
    from lightning.pytorch.utilities.model_helpers import _ModuleMode

    modes = []
    for ema in pair(kind, Network())[:2]:
        parent, saved = nn.ModuleDict({"ema": ema}), _ModuleMode()
        saved.capture(parent)
        parent.eval()
        modes.append([(name, module.training) for name, module in parent.named_modules()])
        saved.restore(parent)
        modes.append([(name, module.training) for name, module in ema.named_modules()])
        for module in parent.modules():
            module.training = True
        modes.append([(name, module.training) for name, module in ema.named_modules()])
    assert modes[:3] == modes[3:]


@modules
def test_a_parents_batch_norm_can_be_converted(kind):
    run = Run()
    ours, theirs, _ = pair(kind, copy.deepcopy(run.model))
    for ema in (ours, theirs):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.ModuleDict({"ema": ema}))
    run.run(2, kind, ours, theirs)
    assert isinstance(module_of(ours).norm, nn.SyncBatchNorm)
    assert_within_rounding(ours.state_dict(), theirs.state_dict())


@modules
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_averaged(kind):
    model = torch.jit.script(nn.Linear(2, 2))
    ours, theirs, _ = pair(kind, model)
    for step in range(1, 4):
        model.bias.data += 1
        for ema in (ours, theirs):
            kind.update(ema, model, step)
    assert_within_rounding(ours(torch.ones(2)), theirs(torch.ones(2)))


@modules
def test_loading_reports_keys_and_shapes_as_a_module_does(kind):
    run = Run()
    ours, theirs, _ = pair(kind, run.model)
    run.run(2, kind, ours, theirs)
    state, child = theirs.state_dict(), ours._CHILD
    state[f"{child}.extra"] = state.pop(f"{child}.head.bias")
    assert ours.load_state_dict(state, strict=False) == theirs.load_state_dict(state, strict=False)
    before = ours.state_dict()
    state = {key: value + 1 if child in key else value for key, value in before.items()}
    with pytest.raises(RuntimeError, match=r"size mismatch for head\.bias"):
        ours.load_state_dict(state | {f"{child}.head.bias": torch.zeros(9)})
    assert_same_bits(ours.state_dict(), before)


def test_loading_the_online_model_ends_its_loan_first(client):
    kind, run = KINDS["ema_pytorch"], Run()
    ema = kind.make(run.model, optimizer=run.optimizer, **eager(kind))
    state = copy.deepcopy(ema.state_dict())
    run.run(6, kind, ema)
    ema.load_state_dict(state)
    run.run(2, kind, ema)
    assert client.snapshot(ema.sidecar_name, min_step=2).step == 2
    assert is_lent(run.model.body.weight)


@pytest.mark.parametrize("as_factory", [False, True])
def test_a_supplied_ema_model_gives_the_initial_values_and_is_always_fresh(as_factory):
    run, supplied = Run(), Network(seed=6)
    initial = supplied.head.bias.clone()
    ema = compat.ema_pytorch.EMA(
        run.model,
        (lambda: supplied) if as_factory else supplied,
        update_every=2,
        update_after_step=0,
        forward_method_names=("describe",),
    )
    assert torch.equal(ema.describe(), initial)
    run.run(5, KINDS["ema_pytorch"], ema)
    assert torch.equal(supplied.head.bias, KINDS["ema_pytorch"].head_bias(ema))
    assert (ema.ema_model, supplied.head.bias.requires_grad) == (supplied, False)


def test_ema_pytorch_copies_both_ways_and_blends_by_hand():
    kind, runs = KINDS["ema_pytorch"], (Run(), Run())
    both = [kind.make(r.model, original=r is runs[1], update_after_step=0) for r in runs]
    for run, ema in zip(runs, both, strict=True):
        run.run(12, kind, ema)
        ema.update_moving_average(ema.ema_model, run.model, 0.25)
        ema.copy_params_from_ema_to_model()
        run.run(3, kind, ema)
        ema.update_moving_average(run.model, ema.ema_model, 0.25)
        ema.copy_params_from_model_to_ema()
        run.run(12, kind, ema)
    assert_within_rounding(both[0].state_dict(), both[1].state_dict())


def test_lazy_init_waits_for_a_lazy_model():
    model = nn.LazyLinear(2)
    ema = compat.ema_pytorch.EMA(model, lazy_init_ema=True)
    assert ema.ema_model is None
    model(torch.zeros(1, 3))
    ema.update()
    assert torch.equal(ema.ema_model.weight, model.weight)


def test_readers_see_the_step_of_ema_pytorch(client):
    kind, run = KINDS["ema_pytorch"], Run()
    ema = kind.make(run.model)
    for steps, seen in ((1, 1), (9, 1), (1, 11), (15, 21)):
        run.run(steps, kind, ema)
        ema.state_dict()
        stats = client.stats(ema.sidecar_name)
        assert (stats.step, stats.skipped) == (seen, 0)


def test_timm_is_set_compiled_and_updated_from_a_wrapped_model():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

    run = Run()
    ours, theirs, _ = pair(KINDS["timm"], run.model)
    run.step()
    inputs = torch.randn(2, 64)
    for ema in (ours, theirs):
        ema.set(run.model)
        ema.module = torch.compile(ema.module, backend="eager")
    run.step()
    for ema in (ours, theirs):
        ema.apply_update_(Wrapper(run.model), 0.5)
    assert_within_rounding(ours.state_dict(), theirs.state_dict())
    assert_within_rounding(ours(inputs), theirs(inputs))


@modules
def test_a_module_that_was_first_used_in_inference_mode_goes_on(kind):
    run = Run()
    ours, theirs, _ = pair(kind, run.model)
    run.run(2, kind, ours, theirs)
    with torch.inference_mode():
        held = module_of(ours)
        run.model.eval()
        for ema in (ours, theirs):
            kind.update(ema, run.model, 3)
    run.run(2, kind, ours, theirs)
    assert_within_rounding(held.head.bias.detach(), kind.head_bias(theirs))
    held.head.bias.detach().add_(1)


@modules
def test_recurrent_complex_and_strided_weights_keep_their_form(kind):
    model = nn.ModuleDict(
        {"rnn": nn.GRU(3, 3), "conv": nn.Conv2d(3, 3, 2), "head": nn.Linear(1, 1)}
    )
    model.conv.to(memory_format=torch.channels_last)
    model.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))
    ours, theirs, their_module = pair(kind, model)
    for step in range(1, 4):
        for parameter in model.parameters():
            parameter.data += 0.1
        for ema in (ours, theirs):
            kind.update(ema, model, step)
    assert_within_rounding(ours.state_dict(), theirs.state_dict())
    assert module_of(ours).conv.weight.stride() == model.conv.weight.stride()
    inputs = torch.randn(2, 3)
    assert_within_rounding(module_of(ours).rnn(inputs), their_module.rnn(inputs))


@each("timm", "swa_utils")
def test_another_model_is_refused_by_name(kind):
    ema = kind.make(Network())
    with pytest.raises(es.Mismatch, match=r'"body.weight" has shape \[64, 64\]'):
        kind.update(ema, Network(width=32), 1)
    with pytest.raises(es.Mismatch, match='"frozen" has an average, but is not among'):
        kind.update(ema, nn.Linear(2, 2), 1)
