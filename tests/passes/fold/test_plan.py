"""The folding engine, through the NumPy dialect and small variants of it."""

import gc
import operator
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import fastfx
from fastfx import passes
from fastfx.analysis.dialect import CHECK, Effect, Mode
from fastfx.analysis.summary import summarize
from fastfx.ir.code.executor import Executor
from fastfx.numpy.dialect import NumpyDialect
from fastfx.passes.fold.plan import FoldPlan
from tests.passes.building import calls, graph_of, module_of

W = np.arange(1.0, 5.0)


def big(seed=0, side=512):
    """2 MiB, which is over the size limit."""
    return np.random.default_rng(seed).random((side, side))


def fold(module, dialect=NumpyDialect, **options):
    return FoldPlan(module.graph, dialect(module), **options)


def remaining(folding):
    return calls(folding.remaining_graph([f"c{i}" for i in range(len(folding.values))]))


def with_effects(effects):
    class Custom(NumpyDialect):
        def target_effect(self, op, target):
            return effects.get(target) or super().target_effect(op, target)

    return Custom


def test_analysis_leaves_the_graph_alone_and_rewrites_agree():
    module = module_of(lambda b, x: b(np.add, x, b(np.exp, b(np.negative, b.w))), w=W)
    exp = list(module.graph.nodes)[3]
    exp.meta["note"] = 1
    text = str(module.graph)
    folding = fold(module)
    graph = folding.remaining_graph(["c"])
    assert str(module.graph) == text
    assert folding.nodes == [exp]
    assert (folding.report.folded, folding.report.stored) == (("negative", "exp"), ("exp",))
    (read,) = graph.find_nodes(op="get_attr")
    assert read.meta == exp.meta and read.meta is not exp.meta
    (value,) = Executor(folding.constant_graph()).run_flat(module, ())
    assert value.tobytes() == folding.values[0].tobytes() == np.exp(-W).tobytes()
    with pytest.raises(ValueError, match="1 attribute names"):
        folding.apply([])
    folding.apply(["c"])
    assert str(module.graph) == str(graph)
    with pytest.raises(RuntimeError, match="already"):
        folding.apply(["c"])


def test_viewed_sources_are_told_from_copied_ones():
    def body(b, x):
        return b(np.add, b(np.add, x, b(np.transpose, b.v)), b(np.exp, b(np.ravel, b.w)))

    folding = fold(module_of(body, v=W.copy(), w=W.copy()), keep_sources=True)
    assert [node.target for node in folding.sources()] == ["v", "w"]
    assert [node.target for node in folding.copied_sources()] == ["w"]
    assert folding.report.bytes_added == W.nbytes


def test_chosen_placeholders_are_constant():
    graph = graph_of(lambda b, w, x: b(np.add, x, b(np.exp, w)))

    class Given(NumpyDialect):
        def load(self, node):
            return W

    folding = FoldPlan(graph, Given(), constant_inputs=[next(iter(graph.nodes))])
    assert remaining(folding) == ["add"]
    assert Executor(folding.constant_graph()).run_flat(None, [0.0]) == (1.0,)
    with pytest.raises(ValueError, match="not a placeholder"):
        FoldPlan(graph, Given(), constant_inputs=[graph.output_node()])


def test_a_constant_placeholder_that_is_no_longer_read_is_freed():
    weight = big()

    class Given(NumpyDialect):
        def load(self, node):
            return weight

        def source_size(self, node):
            return weight.nbytes

    graph = graph_of(lambda b, w, x: b(np.add, x, b(np.exp, w)))
    report = FoldPlan(graph, Given(), constant_inputs=[next(iter(graph.nodes))]).report
    assert report.bytes_added == report.bytes_freed == weight.nbytes


def test_the_parts_of_a_value_that_has_no_size_are_paid_for_by_its_weight():
    class NoTuples(NumpyDialect):
        def size(self, value):
            return None if isinstance(value, list) else value.nbytes

        def is_view(self, value, base):
            return False

    def body(b, x):
        parts = b(np.split, b.w, 2)
        return [b(np.add, x, b(operator.getitem, parts, k)) for k in range(2)]

    assert remaining(fold(module_of(body, w=big()), NoTuples, size_limit=64)) == ["add", "add"]


def test_a_returned_constant_is_made_on_each_call_but_a_number_is_stored():
    def body(b, x):
        return b(np.transpose, b(np.exp, b(np.negative, b.w))), b(len, b.w)

    folding = fold(module_of(body, w=W))
    assert remaining(folding) == ["exp", "transpose"]
    assert "caller" in folding.report.left["exp"]


def test_constant_writes_to_a_temporary_fold():
    def body(b, x):
        table = b(np.zeros, 4)
        b(operator.setitem, table, slice(0, 2), b(np.sum, b.w))
        b(np.add, table, 1, out=table)
        return b(np.multiply, x, table)

    folding = fold(module_of(body, w=W))
    assert remaining(folding) == ["multiply"]
    assert folding.values[0].tolist() == [11, 11, 1, 1]


def test_a_temporary_that_is_read_between_writes_is_rebuilt():
    def body(b, x):
        table = b(np.zeros, 4)
        early = b(np.add, x, table)
        b("fill", table, b(np.sum, b.w))
        return b(np.add, early, table)

    assert remaining(fold(module_of(body, w=W))) == ["zeros", "add", "fill", "add"]


def test_a_write_to_a_literal_may_reach_any_weight():
    w = W.copy()
    module = module_of(lambda b, x: (b(np.add, x, 1, out=w), b(np.add, x, b(np.exp, b.w))), w=w)
    assert not fold(module).report.folded


def test_a_node_that_fails_stays_even_if_unused():
    def body(b, x):
        b(np.reshape, b(np.exp, b.w), 3)
        return x

    folding = fold(module_of(body, w=W))
    assert remaining(folding) == ["reshape"]
    assert "ValueError" in folding.report.left["reshape"]


def test_a_check_goes_only_once_it_has_passed():
    def require(condition):
        assert condition

    def body(b, x):
        b(require, b(np.all, b.w))
        b(require, b(np.any, b(np.zeros, 2)))
        b(require, x)

    folding = fold(module_of(body, w=W), with_effects({require: CHECK}))
    assert remaining(folding) == ["require", "require"]
    assert calls(folding.constant_graph()) == ["all", "require", "zeros", "any"]


def test_nothing_folds_inside_a_region():
    def body(b, x):
        b(print)
        inside = b(np.exp, b.w)
        b(input)
        return b(np.add, x, b(np.add, inside, b(np.sin, b.w)))

    dialect = with_effects({print: Effect(mode=Mode.ENTER), input: Effect(mode=Mode.EXIT)})
    assert fold(module_of(body, w=W), dialect).report.folded == ("sin",)


def test_skip_and_pure():
    def double(a):
        return a * 2

    module = module_of(lambda b, x: b(np.add, x, b(np.exp, b(double, b.w))), w=W)
    assert fold(module).report.left["w"].startswith("it may be changed in place by 'double'")
    assert remaining(fold(module, pure=[double])) == ["add"]
    skipping = fold(module, pure=[double], skip=lambda node: node.target is np.exp)
    assert remaining(skipping) == ["exp", "add"]
    with pytest.raises(TypeError, match="list of targets"):
        fold(module, pure=double)
    with pytest.raises(ValueError, match="number of bytes"):
        fold(module, size_limit=-1)


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b(np.ones, (1 << 16, 1 << 16)),
        lambda b: b(np.tile, b.w, (1 << 20, 1 << 10)),
        lambda b: b(np.add, b(np.ones, (1 << 16, 1)), b(np.ones, 1 << 16)),
        lambda b: b(np.arange, 1 << 21),
    ],
)
def test_a_blow_up_is_refused_before_it_is_allocated(make):
    module = module_of(lambda b, x: b(np.add, x, make(b)), w=W)
    tracemalloc.start()
    try:
        report = fold(module).report
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20
    assert any("size limit" in reason for reason in report.left.values())


def test_the_frontier_retreats_from_a_large_value():
    def body(b, x):
        wide = b(np.outer, b(np.exp, b.w), b.w)
        return b(np.add, x, b(np.sin, wide)), b(np.add, x, b(np.sum, wide))

    module = module_of(body, w=np.linspace(0, 1, 512))
    folding = fold(module)
    assert remaining(folding) == ["outer", "sin", "add", "add"]
    assert folding.values[0].tobytes() == np.exp(module.w).tobytes()
    assert remaining(fold(module, size_limit=float("inf"))) == ["add", "add"]


def test_a_low_rank_update_is_paid_for_by_its_weight():
    def body(b, x):
        return b(np.matmul, x, b(np.add, b.w, b(np.matmul, b.up, b.down)))

    module = module_of(body, w=big(), up=np.ones((512, 2)), down=np.ones((2, 512)))
    for keep_sources in (True, False):
        assert remaining(fold(module, keep_sources=keep_sources)) == ["matmul"]
    report = fold(module).report
    assert report.bytes_freed - report.bytes_added == 2 * module.up.nbytes


@pytest.mark.parametrize("side", [128, 512])
def test_a_tied_weight_is_stored_once_unless_sources_are_kept(side):
    def body(b, x):
        scale = b(np.sqrt, b.scale)
        tied, own = b(np.multiply, b.head, scale), b(np.multiply, b.own, scale)
        return b(np.add, x, b.table), b(np.add, x, tied), b(np.add, x, own)

    table = big(0, side)
    module = module_of(body, table=table, head=table.T, own=big(1, side), scale=np.float64(4))
    assert fold(module).report.stored == ("sqrt", "multiply_1")
    assert fold(module, keep_sources=True).report.stored == ("multiply", "multiply_1")


def test_a_weight_does_not_pay_for_many_copies_of_itself():
    def body(b, x):
        return [b(np.add, x, b(np.multiply, b.w, k)) for k in range(8)]

    module = module_of(body, w=big())
    assert fold(module, keep_sources=True).report.bytes_added == module.w.nbytes
    assert fold(module).report.bytes_added == 0


def test_a_view_costs_nothing():
    module = module_of(lambda b, x: b(np.add, b(np.add, x, b.w), b(np.transpose, b.w)), w=big())
    report = fold(module).report
    assert (report.stored, report.bytes_added, report.bytes_freed) == (("transpose",), 0, 0)


def test_pieces_of_a_large_value_share_its_memory():
    def body(b, x):
        parts = b(np.split, b(np.exp, b.w), 4)
        pieces = [b(operator.getitem, parts, k) for k in range(4)]
        return b(np.stack, [x, *pieces[1:]]), b(np.add, x, b(np.tile, pieces[0], 8))

    module = module_of(body, w=big())
    folding = fold(module)
    assert len(folding.values) == 4 and len({id(value.base) for value in folding.values}) == 1
    assert folding.report.bytes_added == module.w.nbytes


def test_values_are_loaded_late_and_dropped_early():
    alive, most = weakref.WeakValueDictionary(), []

    class Lazy(NumpyDialect):
        def load(self, node):
            alive[node.name] = value = W.copy()
            return value

        def observe(self, node, value):
            alive[node.name] = value
            most.append(len(alive))

        def hold(self, node, value):
            return node.name

    def body(b, x):
        return [b(np.add, x, w) for w in [b(np.sin, b(np.exp, b.w)) for _ in range(50)]]

    progress = []
    folding = fold(module_of(body, w=W), Lazy, progress=lambda *counts: progress.append(counts))
    assert max(most) == 2 and not alive
    assert folding.values == [node.name for node in folding.nodes]
    assert progress == [(150, 150)]


def test_a_dialect_may_let_the_graph_return_constants():
    class Returning(NumpyDialect):
        outputs_escape = False

    folding = fold(module_of(lambda b: b(np.exp, b.w), w=W), Returning)
    assert remaining(folding) == [] and folding.values[0].tobytes() == np.exp(W).tobytes()


def test_the_report_prints_and_pickles():
    module = module_of(lambda b: (b(np.random.rand), b(np.random.rand), b(np.sum, b.w)), w=W)
    report = fold(module).report
    assert "left rand and 1 more: it draws random numbers" in str(report)
    assert pickle.loads(pickle.dumps(report)) == report


def test_folding_as_a_pass():
    module = module_of(lambda b, x: b(np.add, x, b(np.exp, b.w)), w=W)
    assert passes.fold_constants(module)
    assert "exp(" not in module.code and module(0).tobytes() == np.exp(W).tobytes()
    assert not passes.fold_constants(module)


def test_a_graph_with_no_module_folds_numbers_into_literals():
    graph = graph_of(lambda b, x: b(np.add, x, b(np.ones, b(operator.mul, 2, b(len, (1, 2))))))
    assert passes.fold_constants(graph)
    assert calls(graph) == ["ones", "add"]
    assert not passes.fold_constants(graph)
    assert fastfx.GraphModule({}, graph)(1).tolist() == [2] * 4


def test_summary_of_a_graph():
    def body(b, x, y, z):
        b("fill", b(np.ravel, y), 0)
        return b(np.transpose, x), b(np.exp, z)

    effect = summarize(graph_of(body), NumpyDialect())
    assert effect == Effect(aliases=(0, "x"), writes=(1, "y"), container=True)
    module = module_of(lambda b: b("fill", b.w, b(np.random.rand)), w=W)
    effect = summarize(module.graph, NumpyDialect(module))
    assert effect.writes_state and effect.random
    module = module_of(lambda b: b(np.ravel, b.w), w=W)
    assert summarize(module.graph, NumpyDialect(module)).unknown


def test_a_dropped_folding_frees_its_values_without_the_collector():
    module = module_of(lambda b, x: b(np.add, x, b(np.exp, b.w)), w=W)
    gc.disable()
    try:
        value = weakref.ref(fold(module).values[0])
        assert value() is None
    finally:
        gc.enable()


def test_an_item_is_not_compared_with_the_whole_of_its_list():
    lengths = []

    class Counting(NumpyDialect):
        def is_view(self, value, base):
            lengths.append(len(base) if isinstance(base, list) else 0)
            return super().is_view(value, base)

    def body(b, x):
        rows = b(np.split, b(np.exp, b.w), 50)
        return [b(np.add, x, b(operator.getitem, rows, index)) for index in range(50)]

    assert len(fold(module_of(body, w=np.zeros(50)), Counting).values) == 50
    assert max(lengths) == 1
