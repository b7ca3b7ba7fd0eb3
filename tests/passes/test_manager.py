"""PassManager."""

import functools
import operator

import pytest

import fastfx
from fastfx.passes import (
    PassError,
    PassManager,
    eliminate_common_subexpressions,
    eliminate_dead_code,
    fold_constants,
)
from tests.passes.building import calls, graph_of


class Counting(fastfx.GraphModule):
    recompiles = 0

    def recompile(self):
        self.recompiles += 1
        super().recompile()


def body(b, x):
    b(abs, x)
    return b(operator.sub, b(operator.neg, x), b(operator.sub, b(operator.neg, x), b(abs, -2)))


def negate_result(module):
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        output.args = (module.graph.call_function(operator.neg, output.args),)


@pytest.fixture
def module():
    return Counting({}, graph_of(body))


def test_runs_to_a_fixed_point_and_recompiles_once(module):
    folding = functools.partial(fold_constants, size_limit=64)
    inner = PassManager([eliminate_common_subexpressions])
    report = PassManager([eliminate_dead_code, inner, folding], max_rounds=9)(module)
    assert report and report.converged and report.subject is module
    assert [run.changed for run in report.runs] == [True] * 3 + [False] * 3
    assert calls(module) == ["neg", "sub", "sub"] and module(5) == 2
    assert module.recompiles == 1
    row = str(report).splitlines()[1].split()
    assert row[:3] + row[4:] == ["1", "eliminate_dead_code", "yes", "8", "->", "7"]


def test_an_unchanged_module_is_not_recompiled(module):
    report = PassManager([lambda module: None, lambda module: module], max_rounds=3)(module)
    assert not report and len(report.runs) == 2 and module.recompiles == 0


def test_rounds_are_bounded_and_silent_edits_are_noticed(module):
    report = PassManager([negate_result], max_rounds=3)(module)
    assert len(report.runs) == 3 and not report.converged and module(5) == -2


def test_a_pass_may_return_a_new_graph_or_module(module):
    negation = graph_of(lambda b, x: b(operator.neg, x))
    assert PassManager([lambda _: negation])(module).subject is module and module(5) == -5
    other = Counting({}, graph_of(body))
    assert PassManager([lambda _: other, negate_result])(module).subject(5) == -2


def test_a_bare_graph():
    graph = graph_of(body)
    assert PassManager([eliminate_dead_code], lint=True)(graph).subject is graph
    assert calls(graph).count("abs") == 1


def test_lint_names_the_pass_that_broke_the_graph(module):
    def reorder(module):
        next(iter(module.graph.nodes)).prepend(module.graph.output_node().args[0])

    with pytest.raises(PassError, match="the pass reorder broke the graph"):
        PassManager([eliminate_dead_code, reorder, eliminate_dead_code], lint=True)(module)
    assert module(5) == 2


def test_a_failing_pass_is_named_and_earlier_work_is_kept(module):
    def fail(module):
        raise KeyError("why")

    with pytest.raises(PassError, match="the pass fail raised KeyError") as caught:
        PassManager([negate_result, fail])(module)
    assert isinstance(caught.value.__cause__, KeyError) and module(5) == -2


def test_bad_settings():
    with pytest.raises(TypeError, match="callable"):
        PassManager(["dce"])
    with pytest.raises(ValueError, match="at least 1"):
        PassManager(max_rounds=0)
