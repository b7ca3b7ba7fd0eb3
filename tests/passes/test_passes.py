"""Dead code, common subexpressions and sorting."""

import heapq
import operator
import random
import subprocess
import sys

import numpy as np
import pytest

import fastfx
from fastfx.passes import (
    CycleError,
    eliminate_common_subexpressions,
    eliminate_dead_code,
    sort_topologically,
)
from tests.passes.building import calls, graph_of, module_of


def opaque(*args):
    return 1.0


def test_dead_code_keeps_writes_draws_and_unknown_calls():
    def body(b, x):
        b(np.exp, b(np.sin, x))
        b("sum", x, 0, None, b(np.zeros, ()))
        b(np.add, x, 1, out=x)
        b(np.add, x, 1, out=None)
        b("sort", x)
        b(np.random.rand)
        b(opaque)
        return x

    module = module_of(body)
    assert eliminate_dead_code(module)
    assert calls(module) == ["zeros", "sum", "add", "sort", "rand", "opaque"]
    assert "exp" not in module.code
    assert not eliminate_dead_code(module)
    assert eliminate_dead_code(module.graph, pure=[opaque]) and "opaque" not in calls(module)


def merges(first, second=None, between=None, **attributes):
    def body(b, x, y):
        one = first(b, x)
        if between:
            between(b, x, y, one)
        return b(np.add, one, (second or first)(b, x))

    module = module_of(body, **attributes)
    eliminate_common_subexpressions(module)
    left, right = module.graph.output_node().args[0].args
    return left is right


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (0.0, -0.0),
        (1, 1.0),
        (1, True),
        (-1, -2),
        (0j, complex(0.0, -0.0)),
        (np.float32(0.0), np.float32(-0.0)),
        (np.float32(1), np.float64(1)),
        (float("nan"), -float("nan")),
        ([1, 2], (1, 2)),
        ([0.0], [-0.0]),
        (slice(1, 2), slice(1.0, 2)),
    ],
)
def test_lookalike_literals_are_not_merged(first, second):
    def times(factor):
        return lambda b, x: b(np.multiply, x, factor)

    assert merges(times(first)) and merges(times(second))
    assert not merges(times(first), times(second))


def test_the_order_of_keywords_does_not_matter():
    assert merges(
        lambda b, x: b(np.sum, x, axis=0, keepdims=True),
        lambda b, x: b(np.sum, x, keepdims=True, axis=0),
    )


def test_what_stops_a_merge():
    def exp(b, x):
        return b(np.exp, b(np.ravel, b(np.sin, x)))

    def of_weight(b, x):
        return b(np.exp, b.w)

    w = np.ones(2)
    assert merges(exp)
    assert merges(exp, between=lambda b, x, y, one: b("fill", b(np.ones, 2), 0))
    assert not merges(exp, between=lambda b, x, y, one: b("fill", b(np.ravel, x), 0))
    assert not merges(exp, between=lambda b, x, y, one: b("fill", y, 0))
    assert not merges(exp, between=lambda b, x, y, one: b("fill", b.w, 0), w=w)
    assert not merges(exp, between=lambda b, x, y, one: b("fill", one, 0))
    assert not merges(exp, between=lambda b, x, y, one: b(opaque))
    assert not merges(lambda b, x: b(np.random.rand))
    assert not merges(lambda b, x: b(np.add, x, w))
    assert not merges(lambda b, x: b(np.sum, x, axis=0), lambda b, x: b(np.sum, x, keepdims=0))
    for other, expected in [(np.ones(2), True), (w[::-1], False)]:
        between = lambda b, x, y, one: b("fill", b.v, 0)  # noqa: E731
        assert merges(of_weight, between=between, w=w, v=other) == expected


@pytest.mark.parametrize("inner", [operator.add, operator.mul, operator.getitem])
@pytest.mark.parametrize("outer", [operator.add, operator.mul])
def test_arithmetic_on_inputs_alone_is_merged(inner, outer):
    module = module_of(lambda b, x, y: b(outer, b(inner, x, y), b(inner, x, y)))
    assert eliminate_common_subexpressions(module)
    assert calls(module) == [inner.__name__, outer.__name__]


@pytest.mark.parametrize(
    "gather",
    [
        lambda b, one, two: b(operator.add, [one], [two]),
        lambda b, one, two: b(operator.mul, b(operator.add, [one], [two]), 1),
        lambda b, one, two: b(operator.add, b(list, [one]), b(list, [two])),
        lambda b, one, two: b(operator.mul, b(operator.getitem, [one, two], slice(2)), 1),
        lambda b, one, two: [b(operator.getitem, one, 0), b(operator.getitem, two, 0)],
    ],
)
def test_sums_that_the_caller_gets_in_a_list_stay_apart(gather):
    module = module_of(lambda b, x: gather(b, b(operator.add, x, x), b(operator.add, x, x)))
    eliminate_common_subexpressions(module)
    assert not np.shares_memory(*module(np.ones((2, 2))))


def test_results_that_the_caller_gets_stay_apart():
    def body(b, x):
        inner, first, second = (b(np.exp, x) for _ in range(3))
        return b(np.sum, inner), first, b(np.ravel, second)

    module = module_of(body)
    assert eliminate_common_subexpressions(module)
    assert calls(module) == ["exp", "exp", "sum", "ravel"]
    assert not np.shares_memory(*module(np.ones(2))[1:])


@pytest.mark.parametrize("seed", range(20))
def test_sorting_takes_the_earliest_ready_node(seed):
    rng, graph = random.Random(seed), fastfx.Graph()
    nodes = [graph.placeholder("x")]
    for _ in range(60):
        nodes.append(graph.call_function(opaque, tuple(rng.choices(nodes, k=rng.randrange(3)))))
    output = graph.output(nodes[-1])
    assert not sort_topologically(graph)
    rng.shuffle(nodes)
    for node in nodes:
        output.prepend(node)
    expected, ready = [], [i for i, node in enumerate(nodes) if not node.all_input_nodes]
    while ready:
        expected.append(nodes[heapq.heappop(ready)])
        for user in expected[-1].users:
            if user is not output and set(user.all_input_nodes) <= set(expected):
                heapq.heappush(ready, nodes.index(user))
    assert sort_topologically(graph)
    assert list(graph.nodes) == [*expected, output]


def test_an_unsorted_module_runs_once_sorted():
    graph = graph_of(lambda b, x: b(operator.neg, b(abs, x)))
    _, first, second, _ = graph.nodes
    first.prepend(second)
    module = fastfx.GraphModule({}, graph)
    for attempt in (lambda: module(2), lambda: eliminate_dead_code(module)):
        with pytest.raises(fastfx.GraphError, match="sort"):
            attempt()
    assert sort_topologically(module) and module(2) == -2


def test_a_cycle_is_named_without_its_bystanders():
    graph = graph_of(lambda b, x: b(np.tan, b(np.cos, b(np.sin, x))))
    _, sin, cos, _, _ = before = list(graph.nodes)
    sin.args = (cos,)
    with pytest.raises(CycleError, match=r"cycle: sin uses cos uses sin$") as caught:
        sort_topologically(graph)
    assert caught.value.nodes == [sin, cos] and list(graph.nodes) == before


@pytest.mark.parametrize("subject", [None, 3, "model", opaque])
def test_other_subjects_are_refused(subject):
    with pytest.raises(TypeError, match="a GraphModule or an ExportedProgram"):
        eliminate_dead_code(subject)


def test_importing_passes_imports_no_framework():
    code = "import sys, fastfx.passes; print({'torch', 'numpy', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
