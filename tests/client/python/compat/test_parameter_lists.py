"""diffusers, textual inversion and torch_ema."""

import pytest
import torch
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS, Network, Run, assert_within_rounding, each
from ema_sidecar import compat
from training import assert_same_bits, copy_of, is_lent

every = each("diffusers", "textual_inversion", "torch_ema")


@every
def test_without_a_model_the_names_are_positions_that_load_in_order(kind, client):
    run = Run()
    ema = kind.make(run.model)
    run.run(3, kind, ema)
    expected = ema.shadow_params
    snapshot, target = client.snapshot(ema.sidecar_name), Network(seed=3)
    assert list(snapshot.state_dict()) == [str(position) for position in range(7)]
    snapshot.load_into(target)
    assert all(map(torch.equal, target.parameters(), expected))
    with pytest.raises(es.Mismatch, match=r'"1" has shape \[64,32\]'):
        snapshot.load_into(Network(width=32))
    with pytest.raises(es.Mismatch, match=r"7 tensors that are named by position.* 2 parameters"):
        snapshot.load_into(nn.Linear(2, 2))


def test_positions_of_the_trainable_parameters_load_into_those(client):
    model, target = Network(), Network(seed=3)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ema = compat.diffusers.EMAModel(trainable)
    ema.step(trainable)
    client.snapshot(ema.sidecar_name, min_step=1).load_into(target)
    assert torch.equal(target.head.bias, model.head.bias)
    assert not torch.equal(target.frozen, model.frozen)


@every
@pytest.mark.parametrize("throwaway", [False, True])
def test_a_model_names_the_tensors(kind, throwaway, client):
    run = Run()
    ema = kind.make(Network(seed=4) if throwaway else run.model, named_by=run.model)
    run.run(2, kind, ema)
    served = client.snapshot(ema.sidecar_name, min_step=2).state_dict()
    assert list(served) == [name for name, _ in run.model.named_parameters()]
    with pytest.raises(es.Mismatch, match=r'parameter 1 has shape \[64, 32\], but "body.weight"'):
        kind.make(Network(width=32), named_by=run.model)


@every
def test_other_parameters_are_refused_and_nothing_changes(kind):
    run = Run()
    ema = kind.make(run.model)
    run.run(2, kind, ema)
    before, other = ema.state_dict(), Network(width=32)
    untouched = copy_of(other)
    with pytest.raises(
        es.Mismatch, match=r'"1" has shape \[64, 64\], and the model has \[64, 32\]'
    ):
        kind.update(ema, other, 3)
    with pytest.raises(ValueError, match="7 parameters are averaged, and 2 were given"):
        kind.update(ema, nn.Linear(2, 2), 3)
    with pytest.raises(es.Mismatch, match='"1" has shape'):
        ema.copy_to(other.parameters())
    assert_same_bits(other.state_dict(), untouched)
    torch.testing.assert_close(ema.state_dict(), before, rtol=0, atol=0)
    run.run(1, kind, ema)


@every
def test_the_average_is_swapped_in_and_out_while_the_weights_are_lent(kind, client):
    run, plain = Run(), Run()
    ema = kind.make(run.model, optimizer=run.optimizer)

    def evaluate():
        assert all(map(torch.equal, run.model.parameters(), ema.shadow_params))
        raise ZeroDivisionError

    for _ in range(4):
        run.run(3, kind, ema)
        if kind is KINDS["diffusers"]:
            ema.store(run.model.parameters())
            ema.copy_to(run.model.parameters())
            with pytest.raises(ZeroDivisionError):
                evaluate()
            ema.restore(run.model.parameters())
        else:
            swap = getattr(ema, "apply_temporary", None) or ema.average_parameters
            with pytest.raises(ZeroDivisionError), swap(run.model.parameters()):
                evaluate()
    plain.run(12, kind)
    assert_same_bits(run.model.state_dict(), plain.model.state_dict())
    assert is_lent(run.model.body.weight)
    assert client.stats(ema.sidecar_name).applied == 12


@each("diffusers", "torch_ema")
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("how", ["data", "in place", "item", "assignment"])
def test_writes_to_shadow_params_count(kind, steps_before, how):
    run = Run()
    both = [kind.make(run.model, original=flag) for flag in (False, True)]
    run.run(steps_before, kind, *both)
    for ema in both:
        if how == "data":
            ema.shadow_params[1].data.mul_(2)
        elif how == "in place":
            ema.shadow_params[1][3, 5] = 9
        elif how == "item":
            ema.shadow_params[1] = torch.ones(64, 64)
        else:
            ema.shadow_params = [tensor + 1 for tensor in ema.shadow_params]
    for _ in range(2):
        assert_within_rounding(both[0].state_dict(), both[1].state_dict())
        run.run(1, kind, *both)


@every
def test_to_moves_no_shadow_and_sets_where_tensors_land(kind, client):
    run = Run()
    ema = kind.make(run.model)
    run.run(2, kind, ema)
    ema.to("meta", torch.float16)
    run.run(1, kind, ema)
    assert {tensor.device.type for tensor in ema.state_dict()["shadow_params"]} == {"meta"}
    ema.to("cpu")
    assert (ema.shadow_params[1].device.type, ema.shadow_params[1].dtype) == ("cpu", torch.float16)
    assert ema.state_dict()["shadow_params"][1].dtype == torch.float32
    run.run(1, kind, ema)
    ema.state_dict()
    assert client.stats(ema.sidecar_name).applied == 4


def test_a_copy_that_would_overflow_is_refused():
    weights = [torch.tensor([1e6], requires_grad=True)]
    with pytest.raises(es.InvalidArgument, match=r'"0": a value overflows torch\.float16'):
        compat.diffusers.EMAModel(weights).copy_to([torch.zeros(1, dtype=torch.float16)])


@each("diffusers", "torch_ema")
def test_a_wrong_shape_in_a_state_raises_the_originals_error_at_its_use(kind):
    model = nn.Linear(2, 2, bias=False)
    for flag in (False, True):
        ema = kind.make(model, original=flag)
        ema.load_state_dict(ema.state_dict() | {"shadow_params": [torch.zeros(3, 7)]})
        for use in (ema.copy_to, getattr(ema, "step", None) or ema.update):
            with pytest.raises(RuntimeError) as caught:
                use(model.parameters())
            assert flag or isinstance(caught.value, ValueError)


@each("diffusers", "textual_inversion")
@pytest.mark.parametrize("count", [5, 8])
def test_a_list_of_another_length_is_zipped_with_one_warning(kind, count):
    run = Run()
    both = [kind.make(run.model, original=flag) for flag in (False, True)]
    given = [*run.model.parameters(), torch.ones(2)][:count]
    run.run(2, kind, *both)

    def train():
        for _ in range(3):
            run.step()
            for ema in both:
                ema.step(given)

    with pytest.warns(es.AverageWarning, match=f"averaged, and {count} were given") as caught:
        train()
    assert len(caught) == 1
    run.run(2, kind, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))


def test_to_converts_what_torch_ema_hands_out_as_its_original_does():
    kind, model, found = KINDS["torch_ema"], Network(), []
    for flag in (False, True):
        ema = kind.make(model, original=flag)
        ema.store()
        ema.to(dtype=torch.float16)
        found.append((ema.shadow_params, ema.collected_params))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_an_empty_list_only_counts_its_steps():
    ema = compat.diffusers.EMAModel([])
    ema.step([])
    assert (ema.optimization_step, ema.shadow_params) == (1, [])


def test_diffusers_deprecated_arguments_warn_and_work():
    run = Run()
    with pytest.warns(FutureWarning) as caught:
        ema = compat.diffusers.EMAModel(run.model, max_value=0.5, min_value=0.1, device="cpu")
    assert len(caught) == 4
    assert (ema.decay, ema.min_decay, ema.use_ema_warmup) == (0.5, 0.1, True)
    with pytest.warns(FutureWarning, match="Module"):
        ema.step(run.model)
    assert ema.cur_decay_value == 0
    with pytest.raises(RuntimeError, match="no `store"):
        ema.restore(run.model.parameters())
    with pytest.raises(ValueError, match="`model_cls` was defined"):
        ema.save_pretrained("nowhere")


def test_a_subclass_decides_the_decay():
    class Halving(compat.diffusers.EMAModel):
        def get_decay(self, optimization_step):
            return 0.5

    weights = [torch.zeros(1, requires_grad=True)]
    ema = Halving(weights)
    weights[0].data += 1
    ema.step(weights)
    assert ema.shadow_params[0].item() == 0.5


def test_torch_ema_takes_its_own_parameters_for_as_long_as_they_exist():
    model = nn.Linear(1, 1)
    ema = compat.torch_ema.ExponentialMovingAverage(model.parameters(), 0.5, use_num_updates=False)
    start = model.bias.item()
    model.bias.data += 1
    ema.update()
    with ema.average_parameters():
        assert model.bias.item() == pytest.approx(start + 0.5)
    assert ema.state_dict()["collected_params"][1].item() == model.bias.item()
    unused = compat.torch_ema.ExponentialMovingAverage(nn.Linear(1, 1).parameters(), 0.5)
    with pytest.raises(ValueError, match="no longer exists"):
        unused.update()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decay": -0.1}, "between 0 and 1"),
        ({"optimization_step": 1.5}, "optimization_step"),
        ({"shadow_params": None}, "must be a list"),
        ({"collected_params": [3]}, "must all be Tensors"),
        ({"collected_params": []}, "same length"),
    ],
)
def test_textual_inversion_validates_a_state(change, message):
    ema = KINDS["textual_inversion"].make(Network())
    with pytest.raises(ValueError, match=message):
        ema.load_state_dict(ema.state_dict() | change)
