"""What folds and what stays, in every form that a graph can take."""

import operator

import pytest
import torch
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import fastfx
from tests.torch.helpers import (
    assert_same,
    captured,
    check_fold,
    compute_nodes,
    history,
    model,
    operators_run,
    saved_and_loaded,
    weight,
)

FORMS = ["module", "symbolic", "make_fx", "export"]
X = torch.linspace(-1, 1, 16).reshape(4, 4)


def build(forward):
    statistics = {"mean": torch.zeros(4), "var": torch.ones(4), "state": torch.zeros(4, 4)}
    return model(forward, w=weight(4, 4), ids=torch.tensor([0, 2, 2, 1]), **statistics)


def accumulate(self, x):
    total = self.w * 2
    total += x
    return total.tanh()


def write_then_read(self, x):
    self.state[1].add_(x[0])
    return x + self.state.exp()


def read_then_write(self, x):
    before = self.state.exp()
    self.state.view(-1).add_(1)
    return x + before


def write_argument(self, x):
    x.mul_(self.w.exp())
    return x.sum()


def augment_number(self, x):
    rows = more = x.size(0)
    more += 1
    return x * rows + more


def returned_twice(self, x):
    start = self.w * 2
    return x, start, start


PROGRAMS = {
    "chain": lambda self, x: x @ (self.w / self.w.norm(dim=1, keepdim=True)).t(),
    "tuples": lambda self, x: (x + torch.cat(self.w.chunk(2)), self.w.max(dim=0)[1]),
    "signed zeros": lambda self, x: (x / (self.w.abs() * 0.0), x / (self.w.abs() * -0.0)),
    "int and float": lambda self, x: (self.ids * 1 + x.long(), self.ids * 1.0 + x.long()),
    "strides": lambda self, x: (self.w * 2).t() + x.t(),
    "returned view": lambda self, x: (x, (self.w * 2).t()),
    "returned by reshape": lambda self, x: (x, (self.w * 2).reshape(16)),
    "returned by to": lambda self, x: (self.w * 2).to(x.dtype),
    "returned by type_as": lambda self, x: (self.w * 2).type_as(x),
    "returned by contiguous": lambda self, x: (x, (self.w * 2).contiguous()),
    "returned by dropout": lambda self, x: (x, F.dropout(self.w * 2, training=False)),
    "returned by einsum": lambda self, x: (x, torch.einsum("ij->ji", self.w * 2)),
    "returned by broadcast": lambda self, x: torch.broadcast_tensors(self.w * 2, x)[0],
    "inplace flag": lambda self, x: x + F.relu(self.state.sub_(x), inplace=True),
    "inplace flag on a weight": lambda self, x: x + self.w.exp() + F.elu(self.w, 1.0, True),
    "out": lambda self, x: torch.add(x, self.state, out=self.state) + self.state.exp(),
    "batch norm": lambda self, x: (
        F.batch_norm(x, self.mean, self.var, training=True) + self.mean.exp()
    ),
    "instance norm": lambda self, x: F.instance_norm(x[None], self.mean, self.var) * self.var.exp(),
    "max_norm": lambda self, x: self.w.exp() + F.embedding(self.ids, self.w, max_norm=0.1) + x,
    "dropout": lambda self, x: x + F.dropout(self.w, 0.5, True),
    "unused draw": lambda self, x: (torch.rand_like(self.w), torch.rand_like(x))[1],
    "attention dropout": lambda self, x: (
        x + F.scaled_dot_product_attention(self.w, self.w, self.w, dropout_p=0.5)
    ),
    **{
        function.__name__: function
        for function in (
            accumulate,
            augment_number,
            write_then_read,
            read_then_write,
            write_argument,
            returned_twice,
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_state_and_draws_are_unchanged(name, form):
    check_fold(lambda: captured(form, build(PROGRAMS[name]), X), X)


@pytest.mark.parametrize("form", FORMS)
def test_pure_forms_of_stateful_operators_fold(form):
    def forward(self, x):
        y = F.dropout(F.batch_norm(F.embedding(self.ids, self.w), self.mean, self.var), 0.5, False)
        return x + F.scaled_dot_product_attention(y, y, F.relu(y * 2, inplace=True))

    folded = check_fold(lambda: captured(form, build(forward), X), X)
    assert operators_run(folded, X).keys() - {"empty"} == {"add"}  # make_fx leaves one unused.


LAYERS = [
    (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout()).eval(), True),
    (lambda: nn.TransformerEncoderLayer(4, 2, 8).eval(), True),
    (lambda: nn.BatchNorm1d(4).eval(), True),
    (lambda: nn.BatchNorm1d(4), False),
    (lambda: nn.TransformerEncoderLayer(4, 2, 8), False),
    (lambda: nn.Sequential(nn.Identity(), nn.ELU(inplace=True)), False),
    (nn.RReLU, False),
]


@pytest.mark.parametrize(("layer", "folds"), LAYERS)
def test_stock_layers_on_constants(layer, folds):
    def make():
        graph = fx.Graph()
        x, y = graph.placeholder("x"), graph.call_module("layer", (graph.get_attr("w"),))
        graph.output(graph.call_function(operator.add, (x, y)))
        return fx.GraphModule({"w": weight(4, 4), "layer": layer()}, graph)

    assert compute_nodes(check_fold(make, X)) == (1 if folds else 2)


@pytest.mark.parametrize(("inner", "folds"), [(PROGRAMS["chain"], True), (read_then_write, False)])
def test_nested_graph_modules(inner, folds):
    def make():
        nested = captured("symbolic", build(inner))
        outer = model(lambda self, x: x + self.nested(x=self.w), nested=nested, w=weight(4, 4))
        return captured("symbolic", outer)

    assert compute_nodes(check_fold(make, X)) == (1 if folds else 2)


def test_higher_order_operators_fold_only_if_their_bodies_may():
    def forward(self, x):
        chosen = torch.cond(self.w.sum() > 0, torch.sin, torch.cos, (self.w,))
        with torch.no_grad():
            noisy = self.w + torch.rand(4, 4)
        with torch.autocast("cpu", torch.bfloat16):
            square = self.w @ self.w
        return x + chosen + noisy + square

    folded = check_fold(lambda: captured("export", build(forward), X), X)
    counts = operators_run(folded, X)
    assert counts["rand"] == 1 and not counts.keys() & {"mm", "sin", "cos", "sum"}


def test_a_region_that_enables_gradients_reaches_the_weights():
    graph = fx.Graph()
    x, w = graph.placeholder("x"), graph.get_attr("w")
    graph.call_function(torch._C._set_grad_enabled, (True,))
    graph.output(graph.call_function(torch.add, (x, graph.call_function(torch.exp, (w,)))))
    module = fx.GraphModule({"w": nn.Parameter(X.clone())}, graph)
    with torch.no_grad():
        fastfx.fold_constants(module)(X).sum().backward()
    assert_same(module.w.grad, X.exp())


def test_nothing_folds_after_the_graph_changes_a_setting():
    graph = fx.Graph()
    graph.call_function(torch.set_default_dtype, (torch.float64,))
    total = graph.call_function(torch.sum, (graph.call_function(torch.ones, (2,)),))
    result = graph.call_function(torch.add, (graph.placeholder("x"), total))
    graph.call_function(torch.set_default_dtype, (torch.float32,))
    graph.output(result)
    assert fastfx.fold_constants(fx.GraphModule({}, graph))(torch.tensor(1)).dtype == torch.float64


def test_one_tensor_is_not_taken_for_a_list_that_plus_would_hand_out():
    module = build(lambda self, x: x * self.w.max() + torch.where(self.w > 0, self.w, 0))
    assert compute_nodes(fastfx.fold_constants(module)) == 2


@pytest.mark.parametrize("fill", [torch.zeros, torch.ops.aten.zeros, torch.ops.aten.zeros.default])
def test_a_huge_fill_is_not_even_computed(fill):
    graph = fx.Graph()
    huge = graph.call_function(fill, ([1 << 20, 1 << 20],))
    graph.output(graph.call_function(torch.add, (graph.placeholder("x"), huge)))
    assert "raised" not in fastfx.fold_constants(fx.GraphModule({}, graph)).report.left[huge.name]


def test_symbolic_shapes_stay_symbolic():
    module = build(lambda self, x: x * self.w.exp()[0] + torch.arange(x.shape[0])[:, None])
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    folded = fastfx.fold_constants(torch.export.export(module, (X,), dynamic_shapes=shapes))
    longer = torch.randn(7, 4)
    assert_same(folded(longer), module(longer))
    assert "exp" not in operators_run(folded, longer)
    assert_same(saved_and_loaded(folded)(longer), module(longer))


@pytest.mark.parametrize("context", [FakeTensorMode, lambda: torch.device("meta")])
def test_weights_without_values_fold_once_they_have_some(context):
    with context():
        module = build(PROGRAMS["chain"])
        folded = fastfx.fold_constants(fx.symbolic_trace(module))
        assert folded(torch.ones(2, 4)).shape == (2, 4)
    assert not folded.report.folded and "w" in folded.report.left
    real = build(PROGRAMS["chain"])
    folded.load_state_dict({"w": real.w}, assign=True)
    assert_same(folded(X), real(X))
    assert folded.report.folded


def test_large_fills_uninitialized_memory_and_dequantization_stay():
    def forward(self, x):
        filled = torch.zeros(1024, 1024) + x.sum()
        return filled, torch.empty(4, 4).copy_(x), x @ (self.q.float() * 0.1)

    module = model(forward, q=torch.ones(4, 4, dtype=torch.int8))
    report = check_fold(lambda: captured("make_fx", module, X), X).report
    assert not report.folded
    assert "uninitialized" in report.left["empty"] and "dequantizes" in str(report)
    assert fastfx.fold_constants(module, size_limit=8 << 20).report.bytes_added == 4 << 20


CALLS = []


def _double(value):
    CALLS.append(1)
    return value * 2


@torch.library.custom_op("fastfx_tests::double", mutates_args=())
def _custom_double(value: torch.Tensor) -> torch.Tensor:
    return _double(value)


@pytest.mark.parametrize(
    ("target", "declared"),
    [(_double, _double), (torch.ops.fastfx_tests.double.default, _custom_double)],
)
def test_own_functions_fold_only_when_declared_pure(target, declared):
    graph = fx.Graph()
    x, doubled = graph.placeholder("x"), graph.call_function(target, (graph.get_attr("w"),))
    graph.output(graph.call_function(torch.add, (x, doubled)))
    module = fx.GraphModule({"w": weight(4, 4)}, graph)
    for pure, calls in [((), 3), ([declared], 1)]:
        CALLS.clear()
        history(fastfx.fold_constants(module, pure=pure), X)
        assert len(CALLS) == calls


def test_a_hook_may_write_to_a_weight_that_it_is_not_given():
    def make():
        layers = {"first": nn.ReLU(), "state": torch.zeros(4)}
        module = captured("symbolic", model(lambda m, x: m.first(x) + m.state.exp(), **layers))
        state = module.state
        module.first.register_forward_hook(lambda *_: (state.add_(1), None)[1])
        return module

    check_fold(make, X)


def test_an_argument_that_is_written_may_be_a_weight():
    def forward(self, x):
        x.add_(1)
        return x * self.w.exp()

    module = build(forward)
    expected = (module.w + 1) * (module.w + 1).exp()
    assert_same(fastfx.fold_constants(module)(module.w.data), expected)


def test_skip_report_and_meta():
    module = captured("symbolic", build(lambda self, x: x + self.w.exp().sin()))
    for node in module.graph.nodes:
        node.meta["name"] = node.name
    folded = fastfx.fold_constants(module, skip=lambda node: node.target == "sin")
    assert (folded.report.folded, list(folded.report.left)) == (("exp",), ["sin"])
    assert " ".join(node.meta["name"] for node in folded.graph.nodes) == "x exp sin add output"
    constant = folded.graph.find_nodes(op="get_attr")[0]
    constant.meta["name"] = "changed"
    assert module.graph.find_nodes(op="call_method")[0].meta["name"] == "exp"
    assert_same(getattr(folded, constant.target), module.w.exp())
    assert_same(fx.Interpreter(folded).run(X), module(X))


def test_a_node_that_raises_does_so_when_called():
    folded = fastfx.fold_constants(build(lambda self, x: x + self.w.view(5)))
    assert "raised" in folded.report.left["view"]
    with pytest.raises(RuntimeError, match="invalid for input"):
        folded(X)


def test_a_fastfx_graph_module_of_tensors():
    traced = captured("symbolic", build(PROGRAMS["chain"]))
    module = fastfx.GraphModule(traced, fastfx.from_fx(traced.graph))
    folded, frozen, expected = fastfx.fold_constants(module), fastfx.freeze(module), module(X)
    assert compute_nodes(folded) == compute_nodes(frozen) == 1
    folded.w = weight(4, 4)
    assert_same((folded(X), frozen(X)), (module(X), expected))


def test_the_passes_use_the_same_effects():
    def forward(self, x):
        F.batch_norm(x, self.mean, self.var, training=True)
        x.cos()
        return x.sin() + x.sin() + torch.rand_like(x) + torch.rand_like(x) + self.w.exp()

    module, original = captured("symbolic", build(forward)), build(forward)
    original.load_state_dict(module.state_dict(), strict=False)
    assert fastfx.passes.eliminate_dead_code(module)
    assert fastfx.passes.eliminate_common_subexpressions(module)
    assert fastfx.passes.fold_constants(module)
    assert compute_nodes(module) == 8
    assert_same((history(module, X), module.mean), (history(original, X), original.mean))


@pytest.mark.parametrize("form", ["module", "symbolic", "make_fx"])
@pytest.mark.parametrize(
    "dequantize",
    [
        lambda self: self.q.t().float() * self.scale,
        lambda self: self.q.view(-1, 2).to(torch.float32).view(4, 4),
        lambda self: self.q / self.scale,
        lambda self: (self.q & 15).float() * self.scale,
        lambda self: ((self.packed >> 4) & 15).float() * self.scale,
    ],
)
def test_a_weight_that_is_rearranged_or_unpacked_first_is_not_dequantized(dequantize, form):
    packed = torch.arange(16, dtype=torch.int32).view(4, 4)
    module = model(
        lambda self, x: x @ dequantize(self), q=packed.char(), packed=packed, scale=weight(4)
    )
    report = check_fold(lambda: captured(form, module, X), X).report
    assert not report.folded and "dequantizes" in str(report)


@pytest.mark.parametrize("form", ["module", "symbolic", "make_fx", "export"])
def test_an_lstm_on_a_constant_follows_the_grad_mode(form):
    module = model(lambda self, x: x + self.lstm(self.w)[0], lstm=nn.LSTM(4, 4), w=weight(4, 4))
    original = captured(form, module.requires_grad_(False), X)
    folded = fastfx.fold_constants(original)
    assert "grad mode" in str(folded.report)
    for enabled in (True, False):
        with torch.set_grad_enabled(enabled):
            assert torch.equal(folded(X), original(X))


def test_a_named_result_folds():
    module = model(lambda self, x: x + torch.linalg.svd(self.w).S, w=weight(4, 4))
    assert compute_nodes(check_fold(lambda: captured("symbolic", module, X), X)) == 1


def test_a_constant_that_is_added_into_an_input_folds():
    def forward(self, x):
        x += self.w.exp()
        return x

    module = model(forward, w=weight(4, 4))
    assert check_fold(lambda: captured("module", module, X), X).report.folded == ("exp",)
