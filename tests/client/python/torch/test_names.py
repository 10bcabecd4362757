"""Names are the unwrapped model's, and a mismatch is an error that names the tensor."""

import pytest
import torch
from torch import distributed, nn

import ema_sidecar as es
from oracle import Oracle
from training import Training, assert_same_bits, copy_of, network


@pytest.fixture
def _process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def compile_a_part(model):
    return nn.Sequential(torch.compile(model[0], backend="eager"), *model[1:])


WRAPPERS = {
    "compile": lambda model: torch.compile(model, backend="eager"),
    "ddp": nn.parallel.DistributedDataParallel,
    "data parallel": nn.DataParallel,
    "compiled ddp": lambda m: torch.compile(
        nn.parallel.DistributedDataParallel(m), backend="eager"
    ),
    "compiled part": compile_a_part,
    "script": torch.jit.script,
}


@pytest.mark.usefixtures("_process_group")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_model_trains_and_loads_strictly_into_the_bare_one(track, client, wrap):
    bare = network()
    training = Training(wrap(bare))
    oracle = Oracle(bare)
    tracker = track(training.model, optimizer=training.optimizer)
    training.run(8, tracker, oracle)
    snapshot = tracker.snapshot()
    oracle.check(snapshot)
    network().load_state_dict(snapshot.state_dict(), strict=True)
    assert client.stats(tracker.name).capture == "lend"

    other = network(seed=1)
    snapshot.load_into(wrap(other))
    assert_same_bits(other.state_dict(), snapshot.state_dict())


def test_a_module_that_only_looks_like_a_wrapper_keeps_its_names(track):
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "_orig_mod": nn.Linear(1, 1)})
    assert list(track(model).snapshot().state_dict()) == list(model.state_dict())


def test_a_state_dict_with_extra_state_and_computed_tensors_is_followed(track):
    class Scaled(nn.Linear):
        scale = 0.0

        def get_extra_state(self):
            return torch.tensor(self.scale)

        def set_extra_state(self, state):
            self.scale = state.item()

    class Noted(nn.Linear):
        def get_extra_state(self):
            return {"note": "not a tensor"}

        def set_extra_state(self, state):
            raise AssertionError(state)

    model, other = (nn.Sequential(Scaled(1, 1), Noted(1, 1)) for _ in range(2))
    tracker = track(model)
    model[0].scale = 10.0
    tracker.push()
    tracker.snapshot().load_into(other)
    assert other[0].scale == pytest.approx(1)
    assert torch.equal(other[1].weight, model[1].weight)


def set_data(value):
    return lambda model: setattr(model[0].weight, "data", value)


CHANGES = {
    r'"0.weight" has shape \[0\], registered as \[4,4\]': set_data(torch.empty(0)),
    r'"0.weight" has shape \[2,8\], registered as \[4,4\]': lambda m: setattr(
        m[0].weight, "data", m[0].weight.data.view(2, 8)
    ),
    '"0.weight" has dtype float16, registered as float32': lambda model: model.half(),
    '"0.bias" is missing': lambda model: setattr(model[0], "bias", None),
    '"0.extra" was not registered': lambda model: model[0].register_buffer("extra", torch.ones(1)),
    '"1.weight" was not registered': lambda model: model.append(nn.Linear(1, 1)),
    r'"0.weight" has shape \[3,4\]': lambda model: model.__setitem__(0, nn.Linear(4, 3)),
}


@pytest.mark.parametrize(("words", "change"), CHANGES.items(), ids=range(len(CHANGES)))
def test_a_push_that_does_not_match_names_the_tensor_and_changes_nothing(track, words, change):
    model = nn.Sequential(nn.Linear(4, 4))
    registered = copy_of(model)
    tracker = track(model)
    change(model)
    for _ in range(2):
        with pytest.raises(es.Mismatch, match=f'model "{tracker.name}": tensor {words}'):
            tracker.push()
    assert tracker.step == tracker.snapshot().step == 0
    assert_same_bits(tracker.snapshot().state_dict(), registered)


def test_tensors_and_modules_that_are_replaced_by_their_like_are_followed(track, name):
    model, mapping = nn.Sequential(nn.Linear(4, 4)), {"w": torch.zeros(3)}
    followed = [(track(one, name=f"{name}{id(one)}"), Oracle(one)) for one in (model, mapping)]
    model[0], mapping["w"] = nn.Linear(4, 4), torch.ones(3)
    for tracker, oracle in followed:
        tracker.push()
        oracle.update()
        oracle.check(tracker.snapshot())


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), ValueError, '"weight" .* meta device'),
        (lambda: nn.LazyLinear(2), ValueError, '"weight" .* not initialised'),
        (lambda: {"w": torch.eye(2).to_sparse()}, ValueError, '"w" .* sparse'),
        (lambda: nn.ReLU(), ValueError, "no tensor to track"),
        (lambda: nn.Linear(2, 2).parameters(), TypeError, "module or a mapping"),
        (lambda: {"w": [1.0]}, TypeError, "'w' maps to list"),
    ],
)
def test_a_source_that_cannot_be_tracked_is_refused_with_the_cause(track, make, kind, words):
    with pytest.raises(kind, match=words):
        track(make())


def test_a_tensor_whose_storage_was_freed_is_an_error_and_not_a_crash(track):
    weights = {"w": torch.ones(100)}
    tracker = track(weights)
    weights["w"].untyped_storage().resize_(0)
    with pytest.raises(es.InvalidArgument, match=r'"w" .* storage has been freed'):
        tracker.push()


def test_a_manifest_larger_than_one_message_travels_both_ways(track):
    weights = {f"{'long name ' * 30}{i}": torch.full((2,), float(i)) for i in range(20_000)}
    tracker = track(weights)
    tracker.push()
    served = tracker.snapshot().state_dict()
    assert list(served) == list(weights)
    assert torch.equal(torch.stack(list(served.values())), torch.stack(list(weights.values())))
