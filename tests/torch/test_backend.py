import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune

from fastfx.torch.backend import backend
from tests.torch.helpers import Squared, assert_same, history, model, operators_run, weight
from tests.torch.test_folding import PROGRAMS, X, build
from tests.torch.test_lifecycle import CHANGES, LARGE, fresh


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(module, **options):
    return torch.compile(module, backend="fastfx", options=options)


def products(function, *args):
    return operators_run(function, *args)["mm"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_rules_apply(name):
    original = build(PROGRAMS[name])
    assert_same(history(compiled(copy.deepcopy(original)), X), history(original, X))


# Dynamo itself ignores hooks that are added later.
@pytest.mark.parametrize("change", sorted(CHANGES.keys() - {"hook", "root hook"}))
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


def gradient_by_one_of_two_clones(x):
    a, b = x.clone(), x.clone()
    return torch.autograd.grad((a * 2 + b * 3).sum(), a)[0]


def gradient_of_a_repeated_sine(x):
    return torch.autograd.grad((x.sin() * 0.1 + x.sin() * 0.7 + x.sin() * 1e-3).sum(), x)[0]


def gradient_of_one_of_two_leaves(x):
    a, b = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    return torch.autograd.grad((a * x + b * 3).sum(), a)[0]


@pytest.mark.parametrize(
    "function",
    [gradient_by_one_of_two_clones, gradient_of_a_repeated_sine, gradient_of_one_of_two_leaves],
)
def test_the_autograd_graph_is_kept(function):
    x = X.clone().requires_grad_()
    assert_same(compiled(function)(x), function(x))


def test_work_outside_autograd_is_merged_in_training():
    module = model(lambda self, x: self.head(x.sin() * x.sin()), head=nn.Linear(4, 4))
    assert operators_run(compiled(module), X)["sin"] == 1


@pytest.mark.parametrize("in_options", [False, True])
def test_a_mode_is_passed_on(in_options):
    modes = []

    def record(module, inputs, mode=None):
        modes.append(mode)
        return module.forward

    module, mode = Squared(), "reduce-overhead"
    if in_options:
        compiled(module, backend=record, mode=mode)(X)
    else:
        chained = functools.partial(backend, options={"backend": record})
        torch.compile(module, backend=chained, mode=mode)(X)
    assert modes == [mode]
    assert_same(torch.compile(module, backend="fastfx", mode=mode)(X), module(X))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("then", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("hook", "operator"),
    [
        (nn.utils.weight_norm, "_weight_norm_interface"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "mul"),
    ],
)
@torch.no_grad()
def test_a_weight_that_a_hook_sets_is_folded_and_still_new_on_each_call(hook, operator, then):
    module = nn.Sequential(hook(nn.Linear(4, 4))).eval()
    expected, computed = module(X), module[0].weight.clone()
    fast = compiled(module, backend=then)
    assert operator not in operators_run(fast, X)
    assert_same(module[0].weight, computed)
    module[0].weight.zero_()
    assert_same(fast(X), expected)


@pytest.mark.parametrize("then", [None, "aot_eager"])
@torch.no_grad()
def test_float_attributes_fold_and_are_followed_under_dynamic(then):
    def forward(self, x, gain):
        return x @ (self.w @ self.w * (self.alpha / self.rank)) * gain

    module = model(forward, w=weight(4, 4), alpha=0.5, rank=2)
    fast = torch.compile(module, backend="fastfx", dynamic=True, options={"backend": then})
    for module.alpha in (0.5, 0.25, -3.0):
        for rows, gain in ((3, 0.5), (5, 2.0)):
            x = torch.randn(rows, 4)
            assert_same(fast(x, gain), module(x, gain))
        counts = operators_run(fast, x, gain)
        assert (counts["mm"], counts["mul"]) == (1, 1)


@torch.no_grad()
def test_attention_stays_in_a_region_that_chooses_its_kernel_and_other_work_folds():
    def forward(self, x):
        outside = functional.scaled_dot_product_attention(self.q, self.q, self.q)
        with sdpa_kernel(SDPBackend.MATH):
            inside = functional.scaled_dot_product_attention(self.q, self.q, self.q)
        return x + inside, x + outside, x + self.q.tan()

    module, x = model(forward, q=weight(1, 2, 16, 8)), torch.zeros(1)
    fast = compiled(module)
    assert_same(fast(x), module(x))
    assert "tan" not in operators_run(fast, x)


@torch.no_grad()
def test_many_layers_of_one_kind_all_fold_at_once():
    fast = [compiled(Squared()) for _ in range(20)]
    assert products(lambda: [layer(X) for layer in fast]) == 0


@pytest.mark.parametrize("alias", [nn.Dropout().eval(), torch.Tensor.detach, torch.t])
def test_constants_that_cross_a_graph_break_go_on_sharing_memory(alias):
    def forward(self, x):
        constant = self.w.exp()
        other = alias(constant)
        x = x @ constant @ other
        torch._dynamo.graph_break()
        other.mul_(2)
        return x @ constant

    module = model(forward, w=weight(4, 4))
    assert_same(history(compiled(module), X), history(module, X))
