"""The executor, and how it binds arguments."""

import collections
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastfx
from fastfx.ir.code.executor import Executor
from tests.passes.building import graph_of

Pair = collections.namedtuple("Pair", "left right")


def echo(*args, **kwargs):
    return args, kwargs


def test_containers_are_plain_and_new_on_each_call():
    def body(b, x):
        return b(echo, [x, [1]], Pair(x, 2), slice(x, None), (1, (2,)), key={"a": (x,), 1: []})

    executor = Executor(graph_of(body))
    first, second = executor.run(None, (7,)), executor.run(None, (7,))
    assert first == (([7, [1]], (7, 2), slice(7, None), (1, (2,))), {"key": {"a": (7,), 1: []}})
    assert [type(arg) for arg in first[0]] == [list, Pair, slice, tuple]
    assert type(first[1]["key"]) is dict and first[0][0][1] is not second[0][0][1]


def reference(x, y=2, *rest, z, w=5, **options):
    return x, y, rest, z, w, options


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((1,), {"z": 0}),
        ((1, 3, 4, 5), {"z": 0, "w": 1, "rest": 2, "self": 3}),
        ((), {"y": 1, "x": 2, "z": 3}),
        ((1, 2, 3, 4, 5, 6), {}),
        ((1,), {"x": 1, "z": 0}),
        ((), {"z": 0}),
    ],
)
def test_arguments_bind_as_in_python(args, kwargs):
    graph = fastfx.Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y", default_value=2)
    rest, z = graph.placeholder("*rest"), graph.placeholder("z")
    graph.output((x, y, rest, z, graph.placeholder("w", None, 5), graph.placeholder("**options")))
    module = fastfx.GraphModule({}, graph)
    try:
        expected = reference(*args, **kwargs)
    except TypeError:
        with pytest.raises(TypeError, match="forward"):
            module(*args, **kwargs)
    else:
        assert module(*args, **kwargs) == expected


def test_wrong_counts_are_refused():
    executor = Executor(graph_of(lambda b, x: b(operator.add, x, b.c)), ["c"])
    assert executor.run(None, (1,), values=[2]) == executor.run_flat(None, [2], (1,)) == 3
    for attempt, message in [
        (lambda: executor.run(None, (1, 2), values=[2]), "takes 1 positional"),
        (lambda: executor.run(None, (1,), {"y": 1}, [2]), "no parameter named 'y'"),
        (lambda: executor.run(None, (1,)), "1 constants"),
        (lambda: executor.run_flat(None, (), [2]), "1 inputs"),
    ]:
        with pytest.raises(TypeError, match=message):
            attempt()


def test_values_are_freed_at_their_last_use():
    made = []

    def make(*inputs):
        alive = [ref() is not None for ref in made]
        made.append(weakref.ref(result := np.array(alive)))
        return result

    def body(b):
        first = b(make)
        b(make)
        return b(make, b(make, [first, first]))

    assert Executor(graph_of(body)).run(None, ()).tolist() == [False, False, True]


def test_an_error_keeps_its_type_and_names_the_node():
    with pytest.raises(ZeroDivisionError) as caught:
        Executor(graph_of(lambda b, x: b(operator.truediv, 1, b(abs, x)))).run(None, (0,))
    assert caught.value.__notes__ == ["while running the node truediv"]


def test_methods_substitute_functions_and_no_output():
    graph = graph_of(lambda b, x: b(len, b("split", x, maxsplit=1)))
    assert Executor(graph).run(None, ("a b c",)) == 2
    assert Executor(graph, function=lambda op, target: max).run(None, ("a b c",)) == "b c"
    assert Executor(fastfx.Graph()).run(None, ()) is None
    with pytest.raises(fastfx.GraphError, match="no object for its method"):
        Executor(graph_of(lambda b: b("split"))).run(None, ())


def test_it_is_reentrant_and_threads_may_share_it():
    def smaller(n):
        return executor.run(None, (n - 1,)) if n > 1 else 1

    executor = Executor(graph_of(lambda b, n: b(operator.mul, b(abs, n), b(smaller, n))))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: executor.run(None, (n,)), [3, 4, 5, 6] * 200))
    assert results == [6, 24, 120, 720] * 200
    with pytest.raises(RecursionError):
        executor.run(None, (10**6,))
