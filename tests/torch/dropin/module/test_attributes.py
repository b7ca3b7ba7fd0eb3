"""A new GraphModule takes the same attributes from its root with the switch off and on."""

import random

import pytest
import torch
from torch import fx, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils.parametrizations import weight_norm

import fastfx

REPLACED = ["torch.fx.graph_module:_copy_attr"]


class Computing(nn.Module):
    @property
    def gain(self):
        return 2.0

    def __getattr__(self, name):
        return 3.0 if name == "made_up" else super().__getattr__(name)


def make_root():
    torch.manual_seed(0)
    root = nn.Module()
    root.layers = nn.ModuleList([nn.BatchNorm1d(2), weight_norm(nn.Linear(2, 2)), Computing()])
    root.layers[0].register_buffer("scratch", torch.ones(1), persistent=False)
    root.weight, root.plain, root.number = nn.Parameter(torch.ones(1)), torch.ones(1), 4
    root.register_parameter("nothing", None)
    root.meta_data, root.code = {"a": 1}, nn.ReLU()
    return root


TARGETS = """layers layers.0 layers.0.weight layers.0.running_mean layers.0.scratch layers.0.eps
    layers.1 layers.1.weight layers.1.bias layers.2.gain layers.2.made_up weight weight.shape plain
    plain.real number nothing meta_data training code missing layers.9.weight layers. .weight"""


def describe(module):
    return [
        (
            path,
            type(each).__name__,
            [list(vars(each)[name]) for name in ("_parameters", "_buffers", "_modules")],
            sorted(each._non_persistent_buffers_set),
            list(vars(each)),
        )
        for path, each in module.named_modules()
    ]


def build(targets, kind=fx.GraphModule):
    root, graph = make_root(), fx.Graph()
    graph.output([graph.get_attr(target) for target in targets])
    try:
        module = kind(root, graph)
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        return repr(error)
    return describe(module), describe(root), repr(module.state_dict())


def test_random_targets(off_and_on):
    rng = random.Random(0)
    choices = [rng.choices(TARGETS.split(), k=rng.randint(1, 4)) for _ in range(200)]
    stock, fast = off_and_on(lambda: list(map(build, choices)))
    assert stock == fast
    assert 50 < sum(isinstance(outcome, str) for outcome in stock) < 150


@pytest.mark.parametrize("method", ["__setattr__", "register_buffer", "register_parameter"])
def test_overrides_in_a_subclass_are_called(off_and_on, method):
    def run():
        seen = []

        def override(self, name, *args, **kwargs):
            seen.append(name)
            getattr(nn.Module, method)(self, name, *args, **kwargs)

        build(["weight", "plain", "layers.0"], type("Own", (fx.GraphModule,), {method: override}))
        return seen

    stock, fast = off_and_on(run)
    assert stock == fast != []


def test_registration_hooks_are_called(switch):
    root, graph, seen = make_root(), fx.Graph(), []
    graph.output(graph.get_attr("layers.0.weight"))
    with register_module_parameter_registration_hook(lambda _, name, value: seen.append(name)):
        fx.GraphModule(root, graph)
    assert seen == ["weight"]


def test_ordinary_modules_are_not_handed_over(installed):
    before = fastfx.status().handovers
    build(["layers.0.weight", "layers.1", "plain"])
    assert "attributes" in fastfx.status().active and fastfx.status().handovers == before
