"""A drop-in's model in the daemon: when it comes and goes, its name, and its memory."""

import copy
import gc
import pickle
import signal
import threading

import pytest
import torch
from torch import nn

import ema_sidecar as es
from drop_ins import KINDS, PYTHONPATH, Network, Run, assert_within_rounding, each, eager
from harness import logged_warnings, wait_until
from releases import has
from training import assert_same_bits, is_lent

DIFFUSERS = KINDS["diffusers"]


@each()
def test_it_registers_at_its_first_step_and_goes_with_its_owner(kind, client):
    run = Run()
    ema = kind.make(run.model, optimizer=run.optimizer, **eager(kind))
    name = ema.sidecar_name
    kind.save(ema)
    assert name not in client.models()
    run.run(6, kind, ema)
    expected = kind.head_bias(ema)
    assert client.stats(name).step == 6
    assert is_lent(run.model.body.weight)
    served = list(client.snapshot(name).state_dict().values())
    assert any(tensor.shape == (4,) and torch.equal(tensor, expected) for tensor in served)
    del ema
    assert name not in client.models()
    assert not is_lent(run.model.body.weight)
    run.step()


@each()
def test_with_a_name_it_stays_and_loads_into_a_bare_model(kind, client, name):
    run = Run(model=torch.compile(Network(), backend="eager"))
    bare, run.model.forward = Network(seed=9), run.model._orig_mod.forward
    ema = kind.make(run.model, name=name, **eager(kind))
    run.run(4, kind, ema)
    expected = kind.head_bias(ema)
    del ema
    assert client.stats(name).state == "finished"
    client.snapshot(name).load_into(bare)
    assert torch.equal(bare.head.bias, expected)


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_model_with_no_name_goes_with_its_process(end, script, client):
    trainer = script("""
        from ema_sidecar.compat.diffusers import EMAModel
        weights = [torch.zeros(3, requires_grad=True)]
        ema = EMAModel(weights)
        ema.step(weights)
        originals = "diffusers", "ema_pytorch", "timm", "torch_ema", "fme", "transformers"
        assert not [name for name in originals if name in sys.modules]
        print(ema.sidecar_name)
        input()
    """)
    name = trainer.stdout.readline().strip()
    assert name in client.models(), trainer.stderr.read()
    if end == "kill":
        trainer.send_signal(signal.SIGKILL)
    else:
        trainer.proceed()
        trainer.succeed()
    wait_until(lambda: name not in client.models())


def test_no_drop_in_keeps_a_second_copy_of_the_weights(script):
    trainer = script(
        """
        from drop_ins import KINDS, eager
        def private():
            lines = open("/proc/self/status").read().splitlines()
            kinds = "RssAnon", "RssShmem"
            return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(kinds))
        model = torch.nn.Linear(2048, 4096)
        optimizer = torch.optim.SGD(model.parameters())
        for kind in KINDS.values():
            before = private()
            ema = kind.make(model, optimizer=optimizer, **eager(kind))
            for step in range(1, 9):
                optimizer.step()
                kind.update(ema, model, step)
                if step == 6:
                    kind.save(ema)
            print((private() - before) / model.weight.nbytes)
            del ema
        """,
        PYTHONPATH=PYTHONPATH,
    )
    growth = [float(line) for line in trainer.succeed()[0].split()]
    assert len(growth) == len(KINDS)
    assert max(growth) < 0.5, growth


def test_copying_is_logged_once_with_its_cost_and_lending_is_not(caplog):
    run = Run()
    run.run(3, DIFFUSERS, DIFFUSERS.make(run.model, optimizer=run.optimizer))
    assert not logged_warnings(caplog)
    run.run(3, DIFFUSERS, DIFFUSERS.make(run.model))
    [message] = logged_warnings(caplog)
    assert "MiB); pass optimizer= or call attach(optimizer)" in message


def test_an_earlier_runs_average_is_replaced_only_by_a_checkpoint_or_on_request(name, track):
    run = Run()
    track(run.model).close()
    ema = DIFFUSERS.make(run.model, name=name)
    with pytest.raises(es.AlreadyExists, match="load a checkpoint before the first update"):
        run.run(1, DIFFUSERS, ema)
    assert (ema.optimization_step, es.Client().stats(name).step) == (0, 0)
    ema.load_state_dict(ema.state_dict() | {"optimization_step": 40})
    run.run(1, DIFFUSERS, ema)
    ema.state_dict()
    assert es.Client().stats(name).step == 41
    del ema
    run.run(1, DIFFUSERS, DIFFUSERS.make(run.model, name=name, if_exists="replace"))
    assert es.Client().stats(name).step == 1


@pytest.mark.parametrize("keeps_the_old", [False, True])
def test_a_cell_that_is_run_again_replaces_its_average_with_a_warning(name, keeps_the_old):
    run = Run()
    old = DIFFUSERS.make(run.model, name=name)
    run.run(3, DIFFUSERS, old)
    old = old if keeps_the_old else None
    new = DIFFUSERS.make(run.model, name=name)
    with pytest.warns(es.AverageWarning, match="replaced"):
        run.run(1, DIFFUSERS, new)
    del old
    run.run(1, DIFFUSERS, new)
    new.state_dict()
    assert es.Client().stats(name).step == 2


@each()
def test_a_checkpoint_takes_a_running_average_back(kind):
    run = Run()
    settings = eager(kind) | ({"include_online_model": False} if eager(kind) else {})
    ours, theirs = (kind.make(run.model, original=flag, **settings) for flag in (False, True))
    ours.attach(run.optimizer)
    run.run(5, kind, ours, theirs)
    state = copy.deepcopy(kind.save(theirs))
    run.run(5, kind, ours, theirs)
    ours, theirs = (kind.load(ema, state, run.model) for ema in (ours, theirs))
    assert_within_rounding(kind.head_bias(ours), kind.head_bias(theirs))
    run.run(3, kind, ours, theirs)
    assert_within_rounding(kind.head_bias(ours), kind.head_bias(theirs))


@each("diffusers", "timm")
def test_a_checkpoint_starts_it_again_after_the_daemon_has_died(kind, new_daemon):
    daemon, run = new_daemon().start(), Run()
    ours = kind.make(run.model, address=daemon.address, timeout=2)
    theirs = kind.make(run.model, original=True)
    run.run(3, kind, ours, theirs)
    state = kind.save(ours)
    daemon.kill()
    with pytest.raises(es.Unavailable):
        kind.save(ours)
    kind.load(ours, state, run.model)
    daemon.start()
    run.run(3, kind, ours, theirs)
    assert_within_rounding(kind.head_bias(ours), kind.head_bias(theirs))


@each()
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_goes_on_by_itself(kind, clone, name):
    run = Run()
    ema = kind.make(run.model, name=name, optimizer=run.optimizer, **eager(kind))
    run.run(6, kind, ema)
    if kind is KINDS["torch_ema"] and clone is not copy.deepcopy:
        with pytest.raises(TypeError, match="weakref"):  # As with its original.
            clone(ema)
        return
    model, twin = clone((run.model, ema))
    before = kind.head_bias(ema).clone()
    for one, weights in ((twin, model), (ema, run.model)):
        assert torch.equal(kind.head_bias(one), before)
        kind.update(one, weights, 7)
    assert torch.equal(kind.head_bias(twin), kind.head_bias(ema))
    assert not torch.equal(kind.head_bias(ema), before)
    assert twin.sidecar_name != name


def test_an_owner_that_dies_on_another_thread_moves_no_weights_there(client):
    run = Run()
    owner = [DIFFUSERS.make(run.model, optimizer=run.optimizer)]
    run.run(6, DIFFUSERS, *owner)
    name = owner[0].sidecar_name
    thread = threading.Thread(target=owner.clear)
    thread.start()
    thread.join()
    assert is_lent(run.model.body.weight)
    run.run(1, DIFFUSERS, DIFFUSERS.make(run.model))
    assert not is_lent(run.model.body.weight)
    assert name not in client.models()


def test_an_owner_that_is_collected_during_another_trackers_call_moves_no_weights_then(track):
    run = Run()
    owner = [DIFFUSERS.make(run.model, optimizer=run.optimizer)]
    run.run(6, DIFFUSERS, *owner)
    seen = []

    def collect(*_):
        owner.clear()
        gc.collect()
        seen.append(is_lent(run.model.body.weight))

    with run.model._register_state_dict_hook(collect):
        track(run.model)
    assert seen == [True]


@each()
def test_bfloat16_weights_do_not_stall_the_average_or_its_checkpoint(kind):
    model = nn.ModuleDict({"head": nn.Linear(1, 1)}).bfloat16()
    wide = copy.deepcopy(model).double()
    settings = eager(kind) | ({"min_value": 0.999} if eager(kind) else {})
    ours, theirs = kind.make(model, **settings), kind.make(wide, original=True, **settings)
    if hasattr(ours, "to"):
        ours.to(dtype=torch.bfloat16)
    for step in range(1, 61):
        for ema, weights in ((ours, model), (theirs, wide)):
            nn.init.constant_(weights.head.bias, 1 if step < 30 else 1.0078125)
            kind.update(ema, weights, step)
        if step == 40 and kind is not KINDS["dreambooth"]:
            ours = kind.load(kind.make(model, **settings), kind.save(ours), model)
    kind.save(ours)
    found = es.Client().snapshot(ours.sidecar_name).state_dict()
    assert list(found.values())[-1].item() == pytest.approx(kind.head_bias(theirs).item(), rel=2e-6)


@each("diffusers", "ema_pytorch")
def test_float64_weights_or_a_request_get_a_float64_shadow(kind, client):
    run, wide = Run(), Run(model=Network().double())
    from_weights = kind.make(wide.model, **eager(kind))
    wide.run(1, kind, from_weights)
    by_keyword = kind.make(run.model, shadow_dtype=torch.float64, **eager(kind))
    by_to = kind.make(Network(), **eager(kind))
    run.run(2, kind, by_keyword, by_to)
    by_to.to(dtype=torch.float64)
    run.run(1, kind, by_to)
    for ema in (from_weights, by_keyword, by_to):
        assert client.stats(ema.sidecar_name).shadow_dtype == "float64"


# With an older torch, timm itself fails on weights of another dtype than its average.
@each("diffusers", *["timm"] * has("torch", "2.11"))
def test_weights_may_change_their_dtype_without_ending_the_run(kind, daemon, name):
    run = Run()
    ours = kind.make(run.model, decay=0.5, name=name)
    theirs = kind.make(run.model, original=True, decay=0.5)
    run.run(3, kind, ours, theirs)
    run.model.bfloat16()
    run.run(3, kind, ours, theirs)
    assert f"event=finished model={name}" not in daemon.log
    assert_within_rounding(kind.head_bias(ours), kind.head_bias(theirs))


@each()
def test_a_nan_is_left_out_with_a_warning(kind):
    run = Run()
    ema = kind.make(run.model, **eager(kind))
    run.run(3, kind, ema)
    before = kind.head_bias(ema).clone()
    run.model.body.bias.data[0] = torch.nan

    def update_and_read():
        kind.update(ema, run.model, 4)
        return kind.head_bias(ema)

    with pytest.warns(es.AverageWarning, match="NaN"):
        assert torch.equal(update_and_read(), before)


@each("ema_pytorch", "timm", "dreambooth")
def test_a_mask_is_copied_and_tied_weights_are_averaged_once(kind, client):
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "tied": nn.Linear(2, 2)})
    model.tied.bias = model.head.bias
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    nn.init.zeros_(model.head.bias)
    settings = {"beta": 0.5, "min_value": 0.5, **eager(kind)} if eager(kind) else {"decay": 0.5}
    ema = kind.make(model, **settings)
    for step in (1, 2, 3):
        nn.init.constant_(model.head.bias, step == 3)
        kind.update(ema, model, step)
    assert kind.head_bias(ema).tolist() == [0.5, 0.5]
    served = client.snapshot(ema.sidecar_name).state_dict()
    assert served["tied.bias"] is served["head.bias"]
    assert served["mask"].tolist() == [0, -torch.inf]


@each()
def test_training_is_the_same_bit_for_bit(kind):
    plain, tracked = Run(), Run()
    random_state = torch.get_rng_state()
    tracked.run(8, kind, kind.make(tracked.model, optimizer=tracked.optimizer, **eager(kind)))
    plain.run(8, kind)
    assert_same_bits(plain.model.state_dict(), tracked.model.state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)


@each()
def test_a_wrong_option_is_named_at_once(kind):
    with pytest.raises(es.InvalidArgument, match="transport must be one of"):
        kind.make(Network(), transport="pigeon")
    with pytest.raises(TypeError, match="optimizer must be an optimizer"):
        kind.make(Network(), optimizer=3)
    if kind is not DIFFUSERS:
        with pytest.raises(TypeError, match="'adress'"):
            kind.make(Network(), adress="unix:/x")
