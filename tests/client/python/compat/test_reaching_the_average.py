"""However the average is reached, it is the original's, and it is fetched only for its values."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS, Network, Run, assert_within_rounding, each, eager, through_a_file
from ema_sidecar import compat
from ema_sidecar._tracking._tracker_core import TrackerCore
from releases import needs
from training import is_lent, one_rank

modules = each("ema_pytorch", "timm", "swa_utils")
lists = each("diffusers", "torch_ema")


@pytest.fixture
def fetches(monkeypatch):
    """Has an item for each snapshot that a drop-in has taken."""
    taken, snapshot = [], TrackerCore.saved_snapshot
    monkeypatch.setattr(
        TrackerCore, "saved_snapshot", lambda self: taken.append(1) or snapshot(self)
    )
    return taken


def pair(kind, model, **options):
    settings = eager(kind) | ({"include_online_model": False} if eager(kind) else {})
    return kind.make(model, **settings, **options), kind.make(model, original=True, **settings)


def module_of(ema):
    return ema.ema_model if hasattr(ema, "initted") else ema.module


@lists
@pytest.mark.parametrize(
    "take",
    [lambda s: s, lambda s: [s[-1]], lambda s: [s[-1].data], lambda s: [s[-1][1:]]],
    ids=["list", "tensor", "data", "view"],
)
def test_what_is_kept_of_shadow_params_follows_and_its_writes_count(kind, take, caplog, fetches):
    run = Run()
    both = pair(kind, run.model)
    held = [take(ema.shadow_params) for ema in both]
    for step in range(5):
        run.run(1, kind, *both)
        assert_within_rounding(*held)
        if step == 2:
            for ema, one in zip(both, held, strict=True):
                one[-1].add_(1)
                ema.to("cpu")
    assert caplog.text.count("holds shadow_params") == 1
    del held, one
    fetches.clear()
    run.run(3, kind, *both)
    assert not fetches
    assert_within_rounding(*(ema.state_dict() for ema in both))


@lists
def test_a_list_that_was_assigned_follows_and_one_that_a_load_replaced_does_not(kind):
    run = Run()
    both = pair(kind, run.model)
    held = [[p.detach() + 1 for p in run.model.parameters()] for _ in both]
    for ema, one in zip(both, held, strict=True):
        ema.shadow_params = one
    for _ in range(2):
        run.run(3, kind, *both)
        assert_within_rounding(*held)
        for ema in both:
            ema.load_state_dict(ema.state_dict())
    assert_within_rounding(*(ema.shadow_params for ema in both))


def averaged_by(ema):
    if hasattr(ema, "shadow_params"):
        return ema.shadow_params
    return list(
        (ema.model if isinstance(ema, KINDS["dreambooth"].ours) else module_of(ema)).parameters()
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda ema: pickle.loads(pickle.dumps(ema))])
@pytest.mark.parametrize(
    ("make", "update"),
    [
        (lambda model: compat.diffusers.EMAModel(model.parameters()), KINDS["diffusers"].update),
        (compat.dreambooth.EMAModel, KINDS["dreambooth"].update),
        (lambda model: compat.ema_pytorch.EMA(model, update_every=1), KINDS["ema_pytorch"].update),
        (compat.swa_utils.AveragedModel, KINDS["swa_utils"].update),
        (compat.timm.ModelEmaV3, KINDS["timm"].update),
        (compat.timm.ModelEma, lambda ema, model, step: ema.update(model)),
    ],
    ids=["diffusers", "dreambooth", "ema_pytorch", "swa_utils", "timm", "timm_v1"],
)
def test_a_copy_has_what_was_written_just_before_it(make, update, clone):
    run = Run()
    ema = make(run.model)
    for step in range(3):
        run.step()
        update(ema, run.model, step)
    averaged_by(ema)[-1].data.fill_(7)
    twin = clone(ema)
    # Its tensors could be right while the average behind them is not.
    assert [value for value in twin._average.read().values() if value.eq(7).all()]
    assert averaged_by(twin)[-1].eq(7).all()


def test_a_copy_saves_the_statistics_of_update_bn():
    kind, run = KINDS["swa_utils"], Run()
    both = pair(kind, run.model)
    run.run(3, kind, *both)
    batches = [torch.randn(8, 64) + 3]
    for ema in both:
        torch.optim.swa_utils.update_bn(batches, ema)
    assert_within_rounding(*(copy.deepcopy(ema).state_dict() for ema in both))


def test_a_write_to_one_row_of_a_large_average_counts():
    model = nn.Embedding(1000, 64)
    for kind in (KINDS["torch_ema"], KINDS["timm"]):
        both = pair(kind, model)
        for step in range(3):
            for ema in both:
                kind.update(ema, model, step)
                table = ema.module.weight if kind is KINDS["timm"] else ema.shadow_params[0]
                table.data[7 + step].neg_()
        assert_within_rounding(*(ema.state_dict() for ema in both))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "write",
    [
        lambda table: table[7].neg_(),
        lambda table: table[7, :8].copy_(table[7, :8].roll(2)),
        lambda table: table[7:9].copy_(table[7:9].flip(0)),
        lambda table: table[7:9, 5].neg_(),
    ],
    ids=["negated", "rolled", "swapped", "column"],
)
def test_a_write_that_keeps_a_large_averages_sum_counts(write, dtype):
    kind = KINDS["torch_ema"]
    signs = torch.tensor([1, 1, -1, -1]).repeat(16)
    table = (torch.arange(1, 64001).view(1000, 64) * signs).to(dtype)
    model = nn.Embedding.from_pretrained(table, freeze=False)
    both = pair(kind, model)
    for ema in both:
        kind.update(ema, model, 1)
        write(ema.shadow_params[0].data)
    assert_within_rounding(*(ema.state_dict() for ema in both))


class Parent(nn.Module):
    def __init__(self, kind, original):
        super().__init__()
        self.net = Network()
        self.ema = pair(kind, self.net)[original]
        self.optimizer = torch.optim.Adam(self.parameters())
        self.kind = kind

    def forward(self, inputs):
        return self.net(inputs).square().mean()

    def step(self, call=None):
        self.zero_grad()
        (call or self)(torch.eye(64)).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1)
        self.optimizer.step()
        self.kind.update(self.ema, self.net, None)


@modules
def test_a_parents_optimizer_has_the_originals_parameters_at_no_cost(kind, fetches, caplog):
    ours, theirs = parents = Parent(kind, False), Parent(kind, True)
    ours.ema.attach(ours.optimizer)
    for _ in range(2):
        fetches.clear()
        for _ in range(6):
            ours.step()
            theirs.step()
        states = [through_a_file(parent.optimizer.state_dict()) for parent in parents]
        ours.optimizer.load_state_dict(states[1])
        theirs.optimizer.load_state_dict(states[0])
        described = [
            [(n, p.shape, p.dtype, p.device, p.requires_grad) for n, p in one.named_parameters()]
            for one in parents
        ]
        assert described[0] == described[1]
        assert not fetches
        assert_within_rounding(*(parent.optimizer.param_groups[0]["params"] for parent in parents))
        assert_within_rounding(*(dict(parent.named_buffers()) for parent in parents))
    assert [type(m) for m in ours.modules()][-4:] == [type(m) for m in theirs.modules()][-4:]
    assert is_lent(ours.net.body.weight)
    assert "holds" not in caplog.text


@modules
def test_a_write_through_a_parent_counts(kind):
    parents = Parent(kind, False), Parent(kind, True)
    for parent in parents:
        parent.step()
        with torch.no_grad():
            torch._foreach_mul_(list(parent.parameters()), 0.5)
        parent.step()
    assert_within_rounding(*(parent.state_dict() for parent in parents))


def test_a_parent_under_ddp_fetches_nothing_for_its_broadcasts(fetches):
    kind = KINDS["ema_pytorch"]
    with one_rank():
        parents = Parent(kind, False), Parent(kind, True)
        for parent in parents:
            replicated = nn.parallel.DistributedDataParallel(parent)
            for step in range(6):
                parent.step(replicated)
                if step == 1:
                    parent.ema(torch.eye(64))
                    fetches.clear()
            assert not fetches
        assert_within_rounding(*(parent.state_dict() for parent in parents))


@modules
def test_attributes_and_modes_of_the_module_fetch_nothing(kind, fetches, caplog):
    run = Run()
    ours, theirs = pair(kind, run.model, optimizer=run.optimizer)
    for step in range(5):
        run.run(1, kind, ours, theirs)
        module_of(ours).temperature = module_of(ours).head.scale = step
        module_of(ours).eval()
    assert (fetches, caplog.text) == ([], "")
    assert (module_of(ours).temperature, module_of(ours).head.scale) == (4, 4)
    assert_within_rounding(module_of(ours).state_dict(), module_of(theirs).state_dict())


@each()
def test_a_fetch_after_every_update_is_called_slow_once(kind, caplog):
    run = Run()
    ema = kind.make(run.model, **eager(kind))
    for steps in (2, 2, 2, 2, 1, 1, 1, 1):
        assert steps == 1 or "after each update" not in caplog.text
        run.run(steps, kind, ema)
        kind.save(ema)
    assert caplog.text.count("after each update") == 1


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@each("swa_utils")
@pytest.mark.parametrize(
    "use",
    [
        copy.deepcopy,
        saved_and_loaded,
        torch.jit.script,
        lambda m: torch.jit.trace(m, torch.eye(64)),
        lambda m: torch.compile(m, backend="aot_eager"),
        lambda m: torch.compile(m.forward, backend="aot_eager"),
        lambda m: torch.export.export(m, (torch.eye(64),)).module(),
        lambda m: m.double().float(),
    ],
    ids=["copy", "pickle", "script", "trace", "compile", "compiled method", "export", "cast"],
)
def test_a_module_whose_values_were_not_fetched_yet_is_like_any_other(kind, use):
    run = Run()
    both = pair(kind, run.model)
    run.run(3, kind, *both)
    torch.compiler.reset()
    used = [use(module_of(ema).eval()) for ema in both]
    for _ in range(2):
        assert_within_rounding(*(one(torch.eye(64)) for one in used))
        run.run(1, kind, *both)


@each("ema_pytorch")
@needs("torch", "2.5")  # Before that, torch cannot compile a call of the original.
def test_a_compiled_caller_gets_each_updates_average(kind):
    run = Run()
    both = pair(kind, run.model)
    torch.compiler.reset()
    calls = [torch.compile(lambda x, e=e: module_of(e)(x) + 1, backend="aot_eager") for e in both]
    for _ in range(3):
        run.run(2, kind, *both)
        assert_within_rounding(*(call(torch.eye(64)) for call in calls))


@modules
def test_the_module_outlives_its_drop_in(kind, client):
    run = Run()
    ours, theirs = pair(kind, run.model)
    run.run(3, kind, ours, theirs)
    module, name = module_of(ours), ours.sidecar_name
    del ours
    gc.collect()
    assert_within_rounding(module.state_dict(), module_of(theirs).state_dict())
    assert name not in client.models()


@modules
def test_layers_that_both_models_gain_and_lose_are_treated_as_in_the_original(kind):
    run = Run()
    both = pair(kind, run.model)
    run.run(2, kind, *both)
    extra = nn.Linear(2, 2)
    for module in (run.model, *map(module_of, both)):
        module.extra = copy.deepcopy(extra)
    del module
    for _ in range(3):
        run.model.extra.bias.data += 1
        run.run(1, kind, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))
    for module in (run.model, *map(module_of, both)):
        del module.extra
    run.run(2, kind, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))


@modules
def test_the_average_of_a_last_layer_stays_while_the_model_lacks_it(kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    both, last = pair(kind, model), model[1]

    def train():
        for step in range(3):
            for tensor in (model[0].bias, last.bias):
                tensor.data += 1
            for ema in both:
                kind.update(ema, model, step)

    train()
    del model[1]
    with pytest.warns(es.AverageWarning, match=r'has no "1\.bias", "1\.weight"'):
        train()
    assert_within_rounding(*(ema.state_dict() for ema in both))
    model.append(last)
    train()
    assert_within_rounding(*(ema.state_dict() for ema in both))


def test_weights_that_are_tied_after_the_average_was_built_both_move():
    kind, model = KINDS["timm"], nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].bias.data.copy_(model[0].bias)
    both = [kind.make(model, original=flag, decay=0.5) for flag in (False, True)]
    model[1].bias = model[0].bias
    for _ in range(3):
        model[0].bias.data += 1
        for ema in both:
            ema.update(model)
    assert_within_rounding(*(ema.state_dict() for ema in both))


def test_timm_takes_any_step():
    kind, run = KINDS["timm"], Run()
    both = [kind.make(run.model, original=flag, decay=0.5) for flag in (False, True)]
    for step in (torch.tensor(3), 4.5, -1, 10**7, 10**12, 5, None):
        run.step()
        for ema in both:
            ema.update(run.model, step)
        assert_within_rounding(*(ema.state_dict() for ema in both))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("ema_pytorch", "update_moving_average"),
        ("ema_pytorch", "copy_params_from_model_to_ema"),
        ("timm", "apply_update_"),
    ],
)
def test_an_update_goes_through_the_methods_that_a_subclass_overrides(kind, method):
    kind, run = KINDS[kind], Run()

    def shifted(base):
        def override(self, *args):
            getattr(base, method)(self, *args)
            module_of(self).head.bias.data += 1

        return type("Shifted", (base,), {method: override})

    both = [shifted(base)(run.model, **eager(kind)) for base in (kind.ours, kind.theirs)]
    run.run(4, kind, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))


def test_a_karras_average_gives_its_memory_back(fetches):
    run, kind = Run(), KINDS["ema_pytorch"]
    ema = compat.ema_pytorch.KarrasEMA(run.model, sigma_rel=0.1, update_every=1)
    run.run(2, kind, ema)
    ema.eval()(torch.eye(64))
    run.run(3, kind, ema)
    assert len(fetches) == 1
