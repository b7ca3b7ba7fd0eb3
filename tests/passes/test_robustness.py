"""Large graphs, interrupts, callbacks that misbehave, and leaks."""

import gc
import operator
import signal
import sys
import weakref

import numpy as np
import pytest

import fastfx
from fastfx import passes
from fastfx.ir.code.executor import Executor
from fastfx.numpy.dialect import NumpyDialect
from tests.passes.building import module_of
from tests.passes.shapes import SHAPES, chain

PASSES = [passes.eliminate_common_subexpressions, passes.fold_constants, passes.eliminate_dead_code]


def module_for(graph):
    passes.sort_topologically(graph)
    return fastfx.GraphModule({"w": 1}, graph)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("step", PASSES)
def test_large_graphs(shape, step):
    module = module_for(shape(30_000))
    expected = module(3)
    assert step(module)
    module.graph.lint()
    assert module(3) == expected


def test_a_long_retreat_does_not_recurse():
    def body(b):
        value = b(np.exp, b(np.negative, b.w))
        for _ in range(30_000):
            value = b(np.transpose, value)
        return value

    assert fastfx.freeze(module_of(body, w=np.ones(2))).report.stored == ("negative",)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("step", [*PASSES, passes.sort_topologically])
def test_ctrl_c_leaves_a_valid_graph(step, no_gc_callbacks):
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupted, delay = 0, 1e-4
    try:
        while True:
            graph = SHAPES[-1](3000)
            module = module_for(graph if step in PASSES else SHAPES[-1](3000))
            module.graph, expected = graph, module(3)
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                step(module)
                signal.setitimer(signal.ITIMER_REAL, 0)
                break
            except KeyboardInterrupt:
                interrupted, delay = interrupted + 1, delay * 1.5
            if step not in PASSES:
                step(graph)
            graph.lint()
            module.recompile()
            assert module(3) == expected
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert interrupted


def test_a_callback_that_raises_changes_nothing():
    module = module_for(chain(40))
    text = str(module.graph)
    with pytest.raises(ZeroDivisionError):
        passes.fold_constants(module, skip=lambda node: 1 / 0)
    assert str(module.graph) == text


def test_a_callback_that_edits_the_graph_leaves_it_valid():
    module = module_for(chain(40))
    graph = module.graph

    def add_user(node):
        with graph.inserting_before(graph.output_node()):
            graph.call_function(abs, (node,))

    with pytest.raises(fastfx.GraphError, match="still used"):
        passes.fold_constants(module, skip=add_user)
    graph.lint()
    assert module(3) == module_for(chain(40))(3)


def test_a_dialect_that_answers_nonsense():
    class Broken(NumpyDialect):
        def target_effect(self, op, target):
            return "pure"

    with pytest.raises(TypeError, match="must answer with an Effect"):
        passes.eliminate_dead_code(chain(8), dialect=Broken())


def test_targets_are_never_compared():
    class Touchy:
        __name__ = "touchy"
        armed = False

        def __call__(self, x):
            return x

        def __hash__(self):
            assert not self.armed
            return 0

        def __eq__(self, other):
            assert not self.armed
            return self is other

    module = module_of(lambda b, x: b(Touchy(), b(Touchy(), x)))
    Touchy.armed = True
    assert not any(step(module) for step in PASSES)
    assert Executor(module.graph).run(module, (3,)) == 3


def test_cycles_of_folding_leak_nothing():
    marker = float("3.5")

    def cycle():
        def body(b, x):
            return b(operator.add, b(np.exp, x), b(np.multiply, b.w, marker)), b(np.exp, x)

        module = module_of(body, w=np.ones(4))
        fastfx.fold_constants(module)(1.0)
        passes.PassManager(PASSES)(module)
        module(1.0)
        return weakref.ref(module.w)

    def usage():
        weights = [cycle() for _ in range(100)]
        gc.collect()
        assert not any(weight() is not None for weight in weights)
        return sys.getrefcount(marker), sys.getallocatedblocks()

    usage()
    before, after = usage(), usage()
    assert after[0] == before[0] and after[1] - before[1] < 100
