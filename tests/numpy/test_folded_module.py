"""A folded NumPy module returns what the original would, whatever is done to it."""

import copy
import operator
import pickle
import queue
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastfx
from tests.passes.building import calls, module_of


def body(b, x):
    return b(np.add, b(np.multiply, x, b(np.transpose, b.v)), b(np.exp, b(np.negative, b.w)))


def model():
    return module_of(body, v=np.arange(4.0).reshape(2, 2), w=np.zeros((2, 2)))


def same(first, second):
    return (first.dtype, first.shape, first.tobytes()) == (
        second.dtype,
        second.shape,
        second.tobytes(),
    )


def write_through_an_older_view(module):
    view = module.w[0]
    module.w.flags.writeable = False
    module(1.0)
    view += 1


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.w.fill(3),
        lambda m: m.v.fill(3),
        lambda m: setattr(m, "w", np.ones(2, np.float32)),
        lambda m: setattr(m, "v", 2.0),
        lambda m: m.v.resize((2, 2, 1), refcheck=False),
        write_through_an_older_view,
    ],
)
@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_changes_are_followed(change, clone):
    original, folded = model(), clone(fastfx.fold_constants(model()))
    assert calls(folded) == ["multiply", "add"] and same(folded(2.0), original(2.0))
    change(original)
    change(folded)
    assert same(folded(x=2.0), original(2.0)) and calls(folded) == ["multiply", "add"]


def test_the_original_and_the_folded_module_have_one_state():
    original = model()
    folded = fastfx.fold_constants(original)
    original.w = np.ones(2)
    assert same(folded(2.0), original(2.0)) and folded.w is original.w
    folded.v = np.full(2, 3.0)
    assert same(folded(2.0), original(2.0)) and original.v[0] == 3


def test_an_edited_graph_is_followed_once_recompiled():
    original = model()
    folded = fastfx.fold_constants(original)
    original.graph.find_nodes(op="call_function", target=np.exp)[0].target = np.sin
    original.w.fill(2)
    assert same(folded(2.0), before := original(2.0))
    original.recompile()
    assert same(folded(2.0), original(2.0)) and not same(original(2.0), before)


def test_constants_are_computed_once_and_the_model_is_unchanged():
    evaluations = []

    def counted(w):
        evaluations.append(1)
        return w * 2

    original = module_of(lambda b, x: b(np.add, x, b(counted, b.w)), w=np.ones(2))
    names, code = set(vars(original)), original.code
    folded = fastfx.fold_constants(original, pure=[counted])
    with ThreadPoolExecutor(4) as pool:
        assert [result[0] for result in pool.map(folded, range(50))] == list(range(2, 52))
    assert len(evaluations) == 1 and "counted(" not in folded.code
    assert (set(vars(original)), original.code) == (names, code)
    assert original.graph.owning_module is original


def test_an_argument_that_is_a_weight_and_is_written():
    def body(b, x):
        b(operator.iadd, x, 1)
        return b(np.add, x, b(np.exp, b.w))

    original, folded = (module_of(body, w=np.zeros(2)) for _ in range(2))
    folded = fastfx.fold_constants(folded)
    assert "exp" not in calls(folded) and same(folded(folded.w[:]), original(original.w[:]))


def test_a_node_that_warns_warns_on_every_call():
    module = module_of(lambda b, x: b(np.add, x, b(np.log, b.w)), w=np.zeros(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        folded = fastfx.fold_constants(module)
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        folded(1)


def test_folding_does_not_turn_other_threads_warnings_into_errors():
    def warn_elsewhere(w):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(warnings.warn, "elsewhere").result()

    def body(b, x):
        return b(np.add, x, b(np.mean, b.w)), b(warn_elsewhere, b.w)

    with pytest.warns(UserWarning, match="elsewhere"):
        filters = list(warnings.filters)
        folded = fastfx.fold_constants(module_of(body, w=np.ones(0)), pure=[warn_elsewhere])
        assert warnings.filters == filters
    assert folded.report.folded == ("warn_elsewhere",)
    assert "RuntimeWarning" in folded.report.left["mean"]


@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.freeze])
def test_skip_sees_the_models_own_nodes(fold):
    original = model()
    skipped = original.graph.find_nodes(op="call_function", target=np.exp)
    assert calls(fold(original, skip=skipped.__contains__)) == ["multiply", "exp", "add"]


def test_a_caller_who_traps_underflow_sees_it():
    module = module_of(lambda b, x: b(np.add, x, b(np.exp, b.w)), w=np.full(2, -1e4))
    folded = fastfx.fold_constants(module)
    assert calls(folded) == ["add"]
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        folded(1)


class Counter:
    def __init__(self, count):
        self.count = count

    def __call__(self):
        self.count += 1

    def sum(self):
        self()


@pytest.mark.parametrize("count", [lambda: np.zeros(1), lambda: 0])
@pytest.mark.parametrize("as_method", [False, True])
def test_an_object_may_change_what_it_holds(count, as_method):
    graph = fastfx.Graph()
    x = graph.placeholder("x")
    graph.call_method("sum", (graph.get_attr("c"),)) if as_method else graph.call_module("c")
    doubled = graph.call_function(np.multiply, (graph.get_attr("c.count"), 2))
    graph.output(graph.call_function(np.add, (x, doubled)))
    folded = fastfx.fold_constants(fastfx.GraphModule({"c": Counter(count())}, graph))
    assert [folded(0), folded(0)] == [2, 4]


@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.freeze])
def test_a_function_may_change_a_weight_that_it_is_not_given(fold):
    w = np.zeros(1)

    def tick():
        w[0] += 1

    def body(b, x):
        b(tick)
        return b(np.add, b(np.add, x, b(np.negative, b.w)), b(np.exp, b.v))

    folded = fold(module_of(body, w=w, v=np.zeros(1)))
    assert [folded(0), folded(0)] == [0, -1] and folded.report.folded == ("exp",)


@pytest.mark.parametrize("w", [[1.0, 2.0], np.ma.array([1.0, 2.0]), np.array([1.0], object)])
def test_what_cannot_be_watched_is_not_folded(w):
    folded = fastfx.fold_constants(module_of(lambda b, x: b(np.add, x, b(np.sum, b.w)), w=w))
    assert calls(folded) == ["sum", "add"] and "not an array" in folded.report.left["w"]


def test_freeze_drops_unused_weights():
    frozen = pickle.loads(pickle.dumps(fastfx.freeze(fastfx.fold_constants(model()))))
    assert type(frozen) is fastfx.GraphModule and not hasattr(frozen, "w")
    assert same(frozen(2.0), model()(2.0)) and frozen.report.bytes_freed == 32


@pytest.mark.parametrize("function", [fastfx.fold_constants, fastfx.freeze])
def test_other_things_are_refused(function):
    with pytest.raises(TypeError, match="wrap a graph in a GraphModule"):
        function(fastfx.Graph())


@pytest.mark.parametrize("fold", [fastfx.fold_constants, fastfx.freeze])
@pytest.mark.parametrize(
    ("dtype", "prepare", "stays"),
    [
        (np.int8, lambda b: b("astype", b.q, np.float32), True),
        (np.int8, lambda b: b(np.multiply, b(np.transpose, b.q), 0.5), True),
        (np.int32, lambda b: b(operator.mul, b(operator.rshift, b.q, 4), 0.5), True),
        (np.int32, lambda b: b(operator.rshift, b.q, 4), False),
        (np.int8, lambda b: b(operator.mul, b.q, 2), False),
        (np.uint8, lambda b: b("astype", b.q, bool), False),
        (np.int32, lambda b: b(np.multiply, b.q, 2), False),
    ],
)
def test_dequantization_stays(fold, dtype, prepare, stays):
    module = module_of(lambda b, x: b(np.matmul, x, prepare(b)), q=np.ones((2, 2), dtype))
    folded = fold(module)
    assert calls(folded) == (calls(module) if stays else ["matmul"])
    assert ("dequantizes" in str(folded.report)) == stays


@pytest.mark.parametrize("kind", [np.ndarray, None])
def test_a_constant_is_added_into_an_input_only_if_that_cannot_be_a_list(kind):
    module = module_of(lambda b, x: b(operator.iadd, x, b(np.exp, b.w)), w=np.zeros(2))
    module.graph.find_nodes(op="placeholder")[0].type = kind
    folded = fastfx.fold_constants(module)
    assert folded.report.folded == (("exp",) if kind else ())
    assert folded(np.ones(2)).tolist() == [2, 2]


def test_a_frozen_module_is_a_snapshot():
    original = model()
    frozen, expected = fastfx.freeze(original), original(2.0)
    original.v += 1
    original.w += 1
    assert same(frozen(2.0), expected)


def test_a_frozen_modules_state_is_its_own_and_keeps_its_overlaps():
    def body(b, x):
        b(operator.iadd, b.tail, x)
        return b(np.multiply, b.backwards, b.rows)

    def counter():
        state = np.arange(6.0)
        rows = np.broadcast_to(state[1:2], (2, 6))
        return module_of(body, tail=state[1:], backwards=state[::-1], rows=rows)

    original, expected = counter(), counter()
    frozen = fastfx.freeze(original)
    assert all(same(frozen(1.0), expected(1.0)) for _ in range(2))
    assert original.tail.tolist() == [1, 2, 3, 4, 5]
    assert (frozen.rows.strides, frozen.rows.flags.writeable) == ((0, 0), False)


def test_a_method_that_arrays_also_have_is_not_trusted_on_another_object():
    def body(b, sink, streams):
        b("put", sink, b(np.exp, b.w))
        b("compress", b(operator.getitem, streams, 0), b"text")
        return b(float, b("trace", b("transpose", b(np.negative, b.v))))

    frozen = fastfx.freeze(module_of(body, w=np.zeros(2), v=np.eye(2)))
    sink, stream = queue.Queue(), zlib.compressobj(wbits=-15)
    for _ in range(2):
        assert frozen(sink, [stream]) == -2
        sink.queue[0] += 1
    assert [item.tolist() for item in sink.queue] == [[3, 3], [1, 1]]
    assert zlib.decompress(stream.flush(), -15) == b"texttext" and "trace" not in calls(frozen)


def test_the_rows_of_a_list_that_the_caller_gets_are_new_each_time():
    def body(b, x):
        return b(operator.add, b("tolist", b.w), x)

    frozen = fastfx.freeze(module_of(body, w=np.zeros((1, 1))))
    frozen([])[0].append(1)
    assert frozen([]) == [[0]]


@pytest.mark.parametrize("dtype", [object, "O", np.dtype(object)])
def test_the_rows_of_a_ragged_array_are_new_each_time(dtype):
    def body(b, x):
        return b(np.array, [x, b(np.ones, 2)], dtype=dtype)

    frozen = fastfx.freeze(module_of(body))
    frozen(np.ones(1))[1][0] = 5
    assert frozen(np.ones(1))[1].tolist() == [1, 1]
