"""Models and optimizers of bitsandbytes and torchao, with the libraries' own classes."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import ema_sidecar as es
from oracle import Oracle
from training import Training, assert_same_bits, copy_of, is_lent, network, one_rank

ADAPTER = "down.weight", "up.weight"


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.down, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        self.base = base.requires_grad_(False)

    def forward(self, inputs):
        return self.base(inputs).float() + self.up(self.down(inputs))


def adapted(kind, seed=0):
    import bitsandbytes as bnb
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    torch.manual_seed(seed)
    if kind == "float8":
        base = nn.Linear(64, 64)
        quantize_(base, Float8WeightOnlyConfig())
    elif kind == "int8":
        base = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
    else:
        storage = torch.bfloat16 if kind == "nf4 in bf16" else torch.uint8
        nested = kind != "plain nf4"
        base = bnb.nn.Linear4bit(64, 64, True, torch.float32, nested, "nf4", storage)
    return Adapted(base.to("cpu"))


def adapter_of(tensors):
    return {name: tensors[name] for name in ADAPTER}


def outputs(model):
    return model(torch.ones(2, 64)).detach()


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("frozen", ["once", "ignore"])
@pytest.mark.parametrize("kind", ["nf4", "nf4 in bf16", "int8", "float8"])
def test_a_quantized_base_is_neither_looked_at_again_nor_pushed(track, tcp_daemon, kind, frozen):
    training = Training(adapted(kind))
    model, oracle = training.model, Oracle(adapter_of(training.model.state_dict()))
    tracker = track(model, optimizer=training.optimizer, frozen=frozen, address=tcp_daemon.address)
    training.run(2, tracker, oracle)
    with mock.patch.object(model, "state_dict", side_effect=AssertionError("another scan")):
        training.run(4, tracker, oracle)
    served = tracker.snapshot().state_dict()
    torch.testing.assert_close(adapter_of(served), oracle.values, check_dtype=False)
    assert (set(served) == set(ADAPTER)) == (frozen == "ignore")
    pushed = tcp_daemon.client.stats(tracker.name).last_push_bytes
    assert pushed == pytest.approx(2 * 64 * 64 * 4, abs=32)

    trained, expected = outputs(model), adapted(kind)
    tracker.snapshot().load_into(expected)
    with (
        mock.patch.object(model, "load_state_dict", side_effect=AssertionError("a slow load")),
        tracker.use_average(),
    ):
        assert torch.equal(outputs(model), outputs(expected))
        assert not torch.equal(outputs(model), trained)
    assert torch.equal(outputs(model), trained)
    training.run(1, tracker)


@pytest.mark.parametrize("frozen", ["once", "copy", "average"])
@pytest.mark.parametrize("kind", ["nf4", "plain nf4", "float8"])
def test_a_quantized_base_comes_back_exactly_with_its_tables(track, kind, frozen):
    model, other = adapted(kind), adapted(kind, seed=1)
    tracker = track(model, frozen=frozen)
    tracker.push()
    tracker.snapshot().load_into(other)
    assert torch.equal(outputs(other), outputs(model))


@pytest.mark.parametrize("kind", ["nf4", "float8"])
def test_a_write_to_a_base_that_was_stored_once_brings_a_warning(track, kind):
    model = adapted(kind)
    tracker = track(model)
    with torch.no_grad():
        model.base.weight.copy_(adapted(kind, seed=1).base.weight)
    with pytest.warns(es.AverageWarning, match="wrote to the frozen.*base.weight"):
        tracker.push()


@pytest.mark.parametrize("kind", ["plain nf4", "float8"])
def test_a_cast_snapshot_does_not_round_the_tables(track, client, kind):
    model, inputs = adapted(kind), torch.ones(2, 64)
    model.base.bias.zero_()
    before = model.base(inputs)
    snapshot = client.snapshot(track(model).name, dtype=torch.bfloat16)
    snapshot.load_into(model)
    assert torch.equal(model.base(inputs), before)
    with pytest.raises(es.InvalidArgument, match="take the snapshot with no dtype"):
        snapshot.load_into(adapted(kind, seed=1))


@pytest.mark.parametrize("kind", ["nf4", "float8"])
def test_an_export_keeps_the_quantized_base_as_it_is(track, tmp_path, monkeypatch, kind):
    from ema_sidecar.integrations.export import save_pretrained

    def save(self, folder):
        torch.save(self.state_dict(), f"{folder}/weights.pt")

    monkeypatch.setattr(Adapted, "save_pretrained", save, raising=False)
    training = Training(adapted(kind))
    tracker, oracle = track(training.model), Oracle(adapter_of(training.model.state_dict()))
    training.run(3, tracker, oracle)
    save_pretrained(tracker, training.model, tmp_path / "average")
    saved = torch.load(tmp_path / "average/weights.pt", weights_only=False)
    torch.testing.assert_close(adapter_of(saved), oracle.values, check_dtype=False)
    assert list(saved) == list(training.model.state_dict())
    with pytest.raises(es.Mismatch, match="is not the average's"):
        save_pretrained(tracker, adapted(kind, seed=1), tmp_path / "other")


def test_a_base_of_another_kind_is_refused_before_any_write(track):
    tracker = track(adapted("nf4"))
    other = adapted("nf4", seed=1)
    other.base.weight.quant_state.dtype = torch.float16
    before = copy_of(other)
    with pytest.raises(es.Error, match=r"base\.weight\.quant_state.*another kind"):
        tracker.snapshot().load_into(other)
    assert_same_bits(other.state_dict(), before)


def test_a_base_that_is_repacked_for_inference_on_the_cpu_is_still_the_same(track):
    training = Training(adapted("nf4"))
    training.model.base.support_avx512bf16_for_cpu = True
    tracker = track(training.model, optimizer=training.optimizer)
    for _ in range(3):
        training.run(2, tracker)
        with tracker.use_average(), torch.no_grad():
            training.model.eval()(torch.ones(2, 64))
        training.model.train()
    assert tracker.snapshot().step == 6


@pytest.mark.parametrize("way", ["resume", "state"])
def test_a_run_that_averaged_the_tables_of_an_ignored_base_goes_on(track, way):
    training = Training(adapted("nf4"))
    model, oracle = training.model, Oracle(adapter_of(training.model.state_dict()))
    with track(model.state_dict(), ignore_names=["base.weight", "base.bias"]) as earlier:
        training.run(2, earlier, oracle)
        state = earlier.state_dict()
    assert state["rules"]["base.weight.nested_absmax"] == "average"
    tracker = track(model, frozen="ignore", if_exists="resume" if way == "resume" else "replace")
    if way == "state":
        tracker.load_state_dict(state)
    training.step()
    tracker.push(3)
    oracle.update()
    served = adapter_of(tracker.snapshot().state_dict())
    torch.testing.assert_close(served, oracle.values, check_dtype=False)


@pytest.mark.parametrize("sharded", [False, True])
def test_weights_that_are_gathered_in_float8_are_averaged_in_full(double, track, sharded):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(network(), config=config)
    with double.cpu_kernels(), one_rank() as mesh:
        training = Training(fsdp.fully_shard(model, mesh=mesh) if sharded else model)
        training.input_shape = (16, 64)
        held = {
            k: getattr(v, "_local_tensor", v) for k, v in model.state_dict(keep_vars=True).items()
        }
        values = {name: getattr(tensor, "_tensor", tensor) for name, tensor in held.items()}
        oracle = Oracle(values)
        with track(model, optimizer=training.optimizer) as tracker:
            training.run(6, tracker, oracle)
            trained = copy.deepcopy({name: tensor.detach() for name, tensor in values.items()})
            held["0.weight"]._precomputed_scale = torch.tensor(1.0)
            with tracker.use_average():
                torch.testing.assert_close(values, oracle.values, check_dtype=False)
                assert held["0.weight"]._precomputed_scale is None
            assert_same_bits(values, trained)
    assert es.Client().stats(tracker.name).capture == "lend"
    oracle.check(es.Client().snapshot(tracker.name))


@pytest.fixture
def streams(monkeypatch):
    """Stands for the CUDA streams and the pinned memory that CPUOffloadOptimizer asks for."""
    from torchao.optim import cpu_offload

    cuda, empty_like = mock.MagicMock(), torch.empty_like
    monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["cuda"])
    for name in ("Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch, "empty_like", lambda t, pin_memory=False, **k: empty_like(t, **k))
    return cuda


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_an_optimizer_that_offloads_lends_and_its_stream_waits(streams, track, scheduler_first):
    from torchao.optim import CPUOffloadOptimizer

    training = Training()
    optimizer = training.optimizer = CPUOffloadOptimizer(training.model.parameters(), lr=0.01)
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 5)] if scheduler_first else []
    tracker, oracle = track(training.model, optimizer=optimizer), Oracle(training.model)
    schedulers += [] if scheduler_first else [torch.optim.lr_scheduler.StepLR(optimizer, 5)]
    training.run(6, tracker, oracle)
    assert is_lent(training.model[0].weight)
    oracle.check(tracker.snapshot())

    training.backward()
    streams.reset_mock()
    optimizer.step()
    # Before the first write on that stream.
    assert [call[0] for call in streams.mock_calls[:2]] == [
        "current_stream",
        "Stream().wait_stream",
    ]
    tracker.close()
    training.step()


def test_a_sweep_restores_a_base_that_its_scoring_has_repacked(archiving, track, name):
    training = Training(adapted("nf4"))
    model = training.model
    model.base.support_avx512bf16_for_cpu = True
    with track(model, es.PostHoc()) as tracker:
        training.run(4, tracker)
    before = copy_of(model)
    es.sweep(model, lambda one: outputs(one.eval()).sum(), name, [0.05, 0.1], quiet=True)
    assert_same_bits(model.state_dict(), before)
