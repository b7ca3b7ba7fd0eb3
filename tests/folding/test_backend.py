import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from tests.folding.helpers import Squared, assert_same, history, model, weight
from tests.folding.test_lifecycle import CHANGES, LARGE, fresh
from tests.folding.test_rules import PROGRAMS, X, build


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(module, **options):
    return torch.compile(module, backend="fastfx", options=options)


def products(function, *args):
    """A dispatch mode would turn compilation off, so ask the profiler."""
    with torch.autograd.profiler.profile() as profile:
        function(*args)
    return sum(event.name == "aten::mm" for event in profile.function_events)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_rules_apply(name):
    original = build(PROGRAMS[name])
    assert_same(history(compiled(copy.deepcopy(original)), X), history(original, X))


# Dynamo itself ignores hooks that are added later, and its guards forbid swapping a tensor.
@pytest.mark.parametrize("change", sorted(CHANGES.keys() - {"hook", "root hook", "swap_tensors"}))
def test_constants_are_redone_when_weights_change(change):
    def outcome(called, module):
        torch.manual_seed(1)
        with torch.no_grad():
            before = called(fresh(module))
            CHANGES[change](module)
            return before, called(fresh(module)), called(fresh(module))

    original = Squared(LARGE)
    subject = copy.deepcopy(original)
    assert_same(outcome(compiled(subject), subject), outcome(original, original))


@pytest.mark.parametrize("then", [None, "aot_eager"])
@torch.no_grad()
def test_layers_of_one_kind_keep_their_own_constants(then):
    layers = [Squared() for _ in range(3)]
    fast = [compiled(layer, backend=then) for layer in layers]
    for _ in range(2):
        assert_same([layer(X) for layer in fast], [layer(X) for layer in layers])
    assert [products(layer, X) for layer in fast] == [0, 0, 0]


@torch.no_grad()
def test_the_next_backend_gets_a_merged_pruned_and_folded_graph():
    def forward(self, x):
        x.cos()
        return x.sin() * x.sin() + self.w.exp() + torch.arange(4)

    seen = []

    def record(module, inputs):
        seen.extend(node.name for node in module.graph.nodes if "call" in node.op)
        return module.forward

    original = model(forward, w=weight(4, 4))
    assert_same(compiled(original, backend=record)(X), original(X))
    assert seen == ["sin", "mul", "add", "add_1"]


@pytest.mark.parametrize("then", [None, "aot_eager"])
def test_training_dynamic_shapes_and_graph_breaks(then):
    def forward(self, x):
        y = self.head(x @ (self.w @ self.w))
        if y.sum() > 0:
            y = -y
        return y * self.head.weight.norm() + torch.arange(x.shape[0])[:, None]

    original = model(forward, w=weight(4, 4), head=nn.Linear(4, 4))
    subject = copy.deepcopy(original)
    fast = torch.compile(subject, backend="fastfx", dynamic=True, options={"backend": then})
    for rows in (3, 5, 8):
        x = torch.randn(rows, 4)
        for called, module in ((fast, subject), (original, original)):
            called(x).sum().backward()
            torch.optim.SGD(module.parameters(), lr=0.01).step()
        torch.testing.assert_close(subject.state_dict(), original.state_dict())
    assert products(fast, x) == products(original, x) - 1


@torch.no_grad()
def test_autocast_and_an_argument_that_is_a_weight():
    def forward(self, x):
        return x.add_(1) + self.w @ self.w

    original = model(forward, w=weight(4, 4))
    subject = copy.deepcopy(original)
    fast = compiled(subject)
    fast(X.clone())
    assert_same(fast(subject.w.data), original(original.w.data))
    with torch.autocast("cpu"):
        assert_same(fast(X.clone()), original(X.clone()))


@torch.no_grad()
def test_a_deleted_model_is_released_while_its_code_stays_compiled():
    module = model(lambda self, x: x @ self.w.t() + self.w.exp(), w=weight(4, 4))
    seen = []

    def record(graph, inputs):
        return lambda *args: (seen.append(weakref.ref(args[-1])), graph(*args))[1]

    compiled(module, backend=record)(X)
    seen.append(weakref.ref(module.w.untyped_storage()))
    del module
    gc.collect()
    assert [reference() for reference in seen] == [None, None]


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option 'backened'"):
        compiled(Squared(), backened="inductor")(X)
