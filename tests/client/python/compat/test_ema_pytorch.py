"""EMAPytree and EMAModuleWrapper, against their originals."""

import collections
import copy

import ema_pytorch as original
import pytest
import torch
from torch import nn
from torch.utils import _pytree

from drop_ins import assert_same_interface, assert_within_rounding
from ema_sidecar.compat import ema_pytorch as ours

LIBRARIES = ours, original
SETTINGS = {"beta": 0.9, "update_after_step": 2, "update_every": 2}
Pair = collections.namedtuple("Pair", ["left", "right"])
TREES = {
    "tensor": lambda: torch.randn(3, requires_grad=True),
    "dict": lambda: {"weight": torch.randn(4, 4), "bias": nn.Parameter(torch.randn(4))},
    "nest": lambda: [{"a": torch.randn(2), "rate": 3}, Pair(torch.randn(()).double(), None)],
}


def step(tree, averages):
    for leaf in _pytree.tree_leaves(tree):
        if torch.is_tensor(leaf):
            leaf.data += torch.randn_like(leaf)
    for ema in averages:
        ema.update()


def test_every_name_that_the_original_exports_is_there():
    exported = [name for name in dir(original) if isinstance(getattr(original, name), type)]
    assert sorted(exported) == sorted(ours.__all__)
    assert_same_interface(*(one.EMAPytree({}) for one in LIBRARIES))
    assert_same_interface(*(one.EMAModuleWrapper(nn.Linear(1, 1)) for one in LIBRARIES))


@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
@pytest.mark.parametrize("how", ["asked for", "held", "supplied"])
def test_a_pytree_is_averaged(make, how, client):
    tree, start = make(), make()
    supplied = [copy.deepcopy(start) if how == "supplied" else None for _ in LIBRARIES]
    both = [one.EMA(tree, s, **SETTINGS) for one, s in zip(LIBRARIES, supplied, strict=True)]
    assert type(both[0]) is ours.EMAPytree is ours.EMATensor
    held = [ema.ema_model for ema in both] if how == "held" else supplied
    for count in range(11):
        step(tree, both)
        assert_within_rounding(*(held if how != "asked for" else [ema() for ema in both]))
        if count == 5:
            for ema in both:
                _pytree.tree_leaves(ema.ema_pytree)[0].mul_(2)
    assert_within_rounding(*(ema.state_dict() for ema in both))
    assert client.stats(both[0].sidecar_name).step == 11
    assert_within_rounding(copy.deepcopy(both[0]).ema_model, both[1].ema_model)


def test_a_pytree_is_served_by_its_paths_and_fetched_only_while_a_part_is_held(client, caplog):
    tree = {"encoder": [torch.randn(2), torch.randn(3)], "scale": torch.ones(1)}
    both = [one.EMA(tree, **SETTINGS) for one in LIBRARIES]
    for _ in range(5):
        step(tree, both)
    both[0].ema_model["scale"].sum()
    for _ in range(2):
        step(tree, both)
    assert "holds" not in caplog.text
    part = both[0].ema_model["encoder"]
    for _ in range(4):
        step(tree, both)
    assert_within_rounding(part, both[1].ema_model["encoder"])
    assert caplog.text.count("holds ema_pytree") == 1
    served = client.snapshot(both[0].sidecar_name).state_dict()
    assert list(served) == ["encoder.0", "encoder.1", "scale"]


class Layer(nn.Linear):
    def forward(self, inputs, ema_output=0, hint=0):
        return super().forward(inputs) + 0.1 * ema_output - 0.2 * hint


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.norm = Layer(4, 4), Layer(4, 4), nn.BatchNorm1d(4)

    def forward(self, inputs, scale=1):
        return self.second(self.norm(self.first(inputs * scale)))


@pytest.mark.parametrize(
    "routes",
    [
        None,
        ["first", "second"],
        {"first": "second", "second": "hint"},
        {"first": (".", "hint", torch.tanh), "second": [None]},
        {"first": {"ema_module_path": "norm", "ema_kwarg": "hint", "transform": torch.neg}},
        {"second": {"ema_path": "first", "kwarg_name": "hint"}},
    ],
)
def test_a_module_wrapper_trains_as_its_original_does(routes):
    inputs, other = torch.randn(2, 8, 4)
    calls = [
        {"forward_online": True},
        {"forward_online": True, "ema_args": other},
        {"forward_online": True, "ema_args": (other, 2)},
        {"forward_online": True, "ema_args": {"inputs": other}, "ema_kwargs": {"scale": 3}},
        {"only_online": True, "scale": 2},
        {"only_ema": True},
        {},
    ]
    found = []
    for library in LIBRARIES:
        wrapper = library.EMAModuleWrapper(Student(), ema_module_kwargs=routes, **SETTINGS)
        optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.05)
        outputs = []
        for keywords in calls * 2:
            outputs.append(wrapper(inputs, **keywords))
            if outputs[-1].requires_grad:
                optimizer.zero_grad()
                outputs[-1].square().mean().backward()
                optimizer.step()
            wrapper.update()
        wrapper.remove_ema_module_hooks()
        outputs += wrapper(inputs), wrapper.eval()(inputs)
        found.append((outputs, wrapper.state_dict()))
    assert_within_rounding(*found)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_module_wrapper_refuses_what_its_original_refuses(library):
    with pytest.raises(AssertionError, match="must accept keyword argument 'ema_output'"):
        library.EMAModuleWrapper(Student(), ema_module_kwargs=["norm"])
    wrapper = library.EMAModuleWrapper(Student())
    for keywords in ({"only_online": True}, {"ema_args": ()}):
        with pytest.raises(AssertionError, match="cannot"):
            wrapper(torch.ones(2, 4), only_ema=True, **keywords)
