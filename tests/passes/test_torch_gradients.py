"""Subexpression elimination and the fold pass leave the autograd graph as it is."""

import operator
import random

import pytest

import fastfx
from fastfx.passes import eliminate_common_subexpressions as merge
from tests.passes.building import calls, graph_of

torch = pytest.importorskip("torch")
fx, nn, F = torch.fx, torch.nn, torch.nn.functional
X = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.linear = function, nn.Linear(8, 8)
        self.w, self.state = nn.Parameter(torch.randn(8, 8)), nn.Buffer(torch.ones(8, 8))

    def forward(self, x):
        return self.function(self, x)


def capture(form, model, x=X):
    from torch.fx.experimental.proxy_tensor import make_fx

    if form == "traced":
        return fx.symbolic_trace(model)
    if form == "make_fx":
        return make_fx(model)(x)
    program = torch.export.export(model, (x,))
    if form == "decomposed":
        return program.run_decompositions()
    return program.module() if form == "unlifted" else program


def runnable(subject):
    return subject if isinstance(subject, nn.Module) else subject.module()


def outcome(subject, x=X):
    """Return the results, and the gradients that a separate backward pass from each gives."""
    module, found = runnable(subject), []
    leaves = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]
    for result in module(x):
        found += [result, *torch.autograd.grad(result, leaves, allow_unused=True)]
    return [None if each is None else each.tolist() for each in found]


def count(subject, name):
    return sum(node.name.rstrip("_0123456789") == name for node in subject.graph.nodes)


def two_heads(m, x):
    first = (m.linear(x.cos()).tanh() * m.w.sin()).sum()
    return first, (m.linear(x.cos()).tanh() * m.w.sin()).square().sum()


FORMS = ["traced", "make_fx", "exported", "decomposed", "unlifted"]


@pytest.mark.parametrize("form", FORMS)
def test_work_on_trainable_weights_stays_until_they_are_frozen(form):
    subject = capture(form, Model(two_heads))
    expected = outcome(subject)
    assert merge(subject)
    assert [count(subject, name) for name in ("cos", "tanh", "sin")] == [1, 2, 2]
    assert outcome(subject) == expected
    for weight in subject.parameters():
        weight.requires_grad_(False)
    assert merge(subject)
    assert [count(subject, name) for name in ("cos", "tanh", "sin")] == [1, 1, 1]


def test_a_program_exported_without_gradients_can_still_be_trained():
    with torch.no_grad():
        program = capture("exported", Model(two_heads))
    merge(program)
    assert outcome(program) == outcome(Model(two_heads))


def of_input(m, x):
    return x.sin().exp().sum(), x.sin().square().sum()


@pytest.mark.parametrize("form", FORMS)
def test_an_input_whose_example_requires_gradients(form):
    from torch.fx.passes.shape_prop import ShapeProp

    x = X.clone().requires_grad_()
    subject = capture(form, Model(of_input), x)
    if form == "traced":
        ShapeProp(subject).propagate(x)
    expected = outcome(subject, x)
    assert not merge(subject) and outcome(subject, x) == expected
    assert merge(capture(form, Model(of_input)))


def test_a_programs_example_inputs_may_be_replaced():
    class Pair(nn.Module):
        def forward(self, *, x, y):
            return x.sin() * x.sin() + y.cos() * y.cos()

    program = torch.export.export(Pair(), (), {"x": X, "y": X.clone()})
    program.example_inputs = (), {"y": X.clone().requires_grad_(), "x": X}
    assert merge(program) and (count(program, "sin"), count(program, "cos")) == (1, 2)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_fastfx_graph_that_only_its_examples_show_to_be_pytorchs(requires_grad):
    graph = graph_of(lambda b, x: b(operator.sub, b(operator.neg, x), b(operator.neg, x)))
    next(iter(graph.nodes)).meta["val"] = X.clone().requires_grad_(requires_grad)
    assert merge(graph) is not requires_grad


def written(m, x):
    total = x.clone()
    row = total[0]
    total.add_(m.w)
    return row


def leaf(m, x):
    value = x.clone()
    value.requires_grad_()
    return value


def opaque(x):
    return x.clone().requires_grad_()


fx.wrap("opaque")


@pytest.mark.parametrize(
    "make",
    [
        written,
        leaf,
        lambda m, x: opaque(x),
        lambda m, x: torch.ones_like(x, requires_grad=True),
        lambda m, x: x.new_ones(2, requires_grad=True),
        lambda m, x: (x * m.w).detach().requires_grad_(),
        lambda m, x: (x * m.w).max(0)[0],
        lambda m, x: torch.max(x, m.w)[1],
        lambda m, x: m.w.to(torch.float64),
        lambda m, x: m.w.type_as(x),
        lambda m, x: m.w.T,
    ],
)
def test_a_gradient_that_starts_or_goes_on_in_the_graph(make):
    def forward(m, x):
        value = make(m, x)
        return value.sin().sum(), value.sin().mean()

    module = fx.symbolic_trace(Model(forward))
    merge(module)
    assert count(module, "sin") == 2
    for result in module(X):
        result.backward(retain_graph=True)


def test_a_buffer_keeps_its_history_for_the_next_call():
    def build(b, x):
        result = b(torch.mul, b(torch.sin, b.state), b(torch.sin, b.state))
        b("copy_", b.state, b.w)
        return result

    weights = {"w": nn.Parameter(X.clone()), "state": X.clone()}
    module = fx.GraphModule(weights, graph_of(build, fx.Graph))
    merge(module)
    assert count(module, "sin") == 2


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("holder", ["closure", "literal", "graph", "fastfx graph"])
def test_a_weight_that_no_node_of_the_graph_reads(holder, requires_grad):
    w = nn.Parameter(X.clone(), requires_grad)

    def scale(x):
        return x * w

    kind = fx if holder == "graph" else fastfx
    inner = kind.GraphModule({"w": w}, graph_of(lambda b, x: b(torch.mul, x, b.w), kind.Graph))
    graph = fastfx.Graph()
    x = graph.placeholder("x")
    if holder == "closure":
        value = graph.call_function(scale, (x,))
    elif holder == "literal":
        value = graph.call_function(torch.mul, (x, w))
    else:
        value = graph.call_module("inner", (x,))
    sines = [graph.call_function(torch.sin, (value,)) for _ in range(2)]
    graph.output(graph.call_function(torch.add, tuple(sines)))
    merge(fastfx.GraphModule({"inner": inner}, graph), pure=[scale])
    assert calls(graph.owning_module).count("sin") == 1 + requires_grad


def test_a_weight_in_a_branch():
    def forward(m, x):
        value = torch.cond(x.sum() > 0, lambda a: a * m.w, lambda a: a + m.w, (x,))
        return value.sin().sum() + value.sin().mean()

    program = capture("exported", Model(forward))
    assert not merge(program)
    program.state_dict["w"].requires_grad_(False)
    assert merge(program)


@pytest.mark.parametrize(
    "measure",
    [
        lambda h, x: x * h.size(0),
        lambda h, x: x * h.shape[0],
        lambda h, x: x.to(h.dtype),
        lambda h, x: x.type_as(h),
        lambda h, x: (h > 0).float(),
        lambda h, x: torch.isnan(h),
        lambda h, x: h.argmax(0),
        lambda h, x: h.max(0)[1],
        lambda h, x: torch.topk(h, 8).indices,
        lambda h, x: h.long(),
        lambda h, x: h.to(torch.int32),
        lambda h, x: h.detach(),
        lambda h, x: torch.ones_like(h),
    ],
)
def test_what_carries_no_gradient_merges_without_metadata(measure):
    def forward(m, x):
        return [(measure(m.linear(x), x).sin() * m.w[0]).sum() for _ in range(2)]

    module = fx.symbolic_trace(Model(forward))
    expected = outcome(module)
    assert merge(module) and (count(module, "linear"), count(module, "sin")) == (2, 1)
    assert outcome(module) == expected


def test_an_integer_example_shows_that_no_gradient_passes():
    def forward(m, x):
        return sum(m.w.frexp()[1].sin() for _ in range(2)) * x

    program = capture("exported", Model(forward))
    assert merge(program) and count(program, "sin") == 1


@pytest.mark.parametrize("enabled", [False, True])
def test_in_a_backend_dynamos_examples_decide(enabled):
    counts = []

    def backend(module, inputs):
        merge(module)
        counts.extend(count(module, name) for name in ("cos", "tanh"))
        return module

    torch.compiler.reset()
    with torch.set_grad_enabled(enabled):
        torch.compile(Model(two_heads), backend=backend, fullgraph=True)(X)
    assert counts == [1, 1 + enabled]


STEPS = [
    lambda m, a, b: a.sin(),
    lambda m, a, b: a * b,
    lambda m, a, b: a + b,
    lambda m, a, b: a * m.w,
    lambda m, a, b: m.linear(a).tanh(),
    lambda m, a, b: a.t(),
    lambda m, a, b: a.detach(),
    lambda m, a, b: a.type_as(b),
    lambda m, a, b: (a > b).float(),
    lambda m, a, b: a / b.size(0),
    lambda m, a, b: a.gather(0, b.sort(0)[1]),
    lambda m, a, b: a.clone().add_(b),
    lambda m, a, b: F.softmax(a, 0),
]


def backward_steps(result):
    seen, pending = set(), [result.grad_fn]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [source for source, _ in step.next_functions]
    return sorted(step.name() for step in seen)


@pytest.mark.parametrize(("form", "seeds"), [("traced", 50), ("make_fx", 8), ("exported", 4)])
def test_random_programs_keep_their_backward_pass(form, seeds):
    merged = 0
    for seed in range(seeds):
        rng, lines = random.Random(seed), []
        for size in range(1, 15):
            new = rng.choice(STEPS), rng.randrange(size), rng.randrange(size)
            lines.append(rng.choice(lines) if lines and rng.random() < 0.4 else new)

        def forward(m, x, lines=lines):
            values = [x]
            for step, a, b in lines:
                values.append(step(m, values[a], values[b]))
            return [sum((value * m.w).sum() * i for i, value in enumerate(values))]

        subject = capture(form, Model(forward))
        expected = outcome(subject), backward_steps(runnable(subject)(X)[0])
        merged += merge(subject)
        assert (outcome(subject), backward_steps(runnable(subject)(X)[0])) == expected, seed
    assert merged > seeds / 2


@pytest.mark.parametrize("holder", ["function", "module"])
def test_a_pure_call_that_holds_a_trainable_weight_is_not_folded(holder):
    layer, graph = Model(lambda m, x: x * m.w), fastfx.Graph()
    op, target = (
        ("call_module", "layer") if holder == "module" else ("call_function", layer.forward)
    )
    value = graph.create_node(op, target, (graph.get_attr("c"),))
    graph.output(graph.call_function(torch.add, (graph.placeholder("x"), value)))
    module = fastfx.GraphModule({"c": X, "layer": layer}, graph)
    assert not fastfx.passes.fold_constants(module, pure=[target]) and module(X).requires_grad
    layer.requires_grad_(False)
    assert fastfx.passes.fold_constants(module, pure=[target])


def test_a_constant_that_is_made_to_require_gradients_still_does():
    def build(b, x):
        return b(torch.add, x, b(torch.sin, b("requires_grad_", b(torch.exp, b.c))))

    module = fx.GraphModule({"c": X}, graph_of(build, fx.Graph))
    assert fastfx.freeze(module)(X).requires_grad
    assert fastfx.fold_constants(module)(X).requires_grad
    fastfx.passes.fold_constants(module)
    assert module(X).requires_grad


@pytest.mark.parametrize("part", [nn.Dropout(), nn.BatchNorm1d(8, affine=False)])
def test_a_module_that_is_merged_in_eval_mode_can_still_be_trained(part):
    model = Model(lambda m, x: m.part(x.sin()) * m.part(x.sin()) + x.cos() * x.cos())
    model.part = part
    traced = fx.symbolic_trace(model.eval())
    assert merge(traced)
    assert calls(traced).count("part") == 2 and calls(traced).count("cos") == 1
