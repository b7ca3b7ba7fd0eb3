"""Generated code means what the graph means, whatever text the graph holds."""

import enum
import functools
import math
import operator
from types import SimpleNamespace

import numpy as np
import pytest

from fastfx import Graph
from fastfx.ir.source import CodeGen

HOSTILE = [
    'a"); raise SystemExit("',
    "a'b\\",
    "line\nbreak",
    "x\n",
    "class",
    "__debug__",
    "# COUNTER: 1",
    "ﬁ",  # Python reads this identifier as "fi"
    "",
]


def run(graph, *args, root=None):
    code = graph.python_code("self")
    exec(code.src, code.globals)
    return code.globals["forward"](root, *args)


def call(function, *args, **kwargs):
    graph = Graph()
    graph.output(graph.call_function(function, args, kwargs))
    return run(graph)


@pytest.mark.parametrize("text", HOSTILE)
def test_text_stays_text(text):
    graph = Graph()
    x = graph.placeholder(text)
    attribute = graph.get_attr(text)
    results = [
        graph.call_function(dict, ({text: text},), {f"{text}2": x, text: attribute}, name=text),
        graph.call_function(getattr, (x, text)),
        graph.call_method(text, (x,)),
        graph.call_module(text, (text,)),
    ]
    results[1].name = text
    graph.output(results)
    holder = SimpleNamespace(**{text: lambda *args: args})
    method = getattr(holder, text)
    assert run(graph, holder, root=holder) == [
        {text: method, f"{text}2": holder},
        method,
        (),
        (text,),
    ]


@pytest.mark.parametrize("text", HOSTILE)
def test_the_names_of_functions_and_types_stay_text(text):
    def function():
        return 7

    function.__name__ = function.__module__ = text
    graph = Graph()
    graph.output(graph.call_function(function, type_expr=text or None))
    assert run(graph) == 7


class Colour(enum.Flag):
    RED = 1
    BLUE = 2


@pytest.mark.parametrize(
    "value",
    [np.arange(3), np.float32(1), np.dtype("f2"), object(), {1}, Colour.RED | Colour.BLUE, int],
)
def test_a_constant_without_source_is_passed_as_it_is(value):
    assert call(lambda x: x, value) is value
    assert call(lambda x: x["k"], {"k": value}) is value


@pytest.mark.parametrize(
    "value", [-0.0, -math.nan, -math.inf, complex(-0.0, 1), complex(math.inf, 1)]
)
def test_numbers_keep_their_bits(value):
    assert np.array(call(lambda x: x, value)).tobytes() == np.array(value).tobytes()


def test_a_negative_base_is_not_a_negated_power():
    assert call(operator.pow, -2, 2) == 4


def test_a_method_of_a_number():
    graph = Graph()
    graph.output([graph.call_method("bit_length", (n,)) for n in (5, -5)])
    assert run(graph) == [3, 3]


def test_an_in_place_operator_on_a_constant():
    assert call(operator.iadd, 1, 2) == 3


def test_a_callable_without_a_name():
    assert call(functools.partial(max, 5), 2) == 5


def test_names_do_not_hide_what_the_code_needs():
    graph = Graph()
    x = graph.placeholder("inf")
    me = graph.call_function(min, (x, math.inf), name="self")
    graph.output((me, graph.get_attr("w")))
    assert run(graph, 3, root=SimpleNamespace(w=4)) == (3, 4)


def test_parameters_hide_nothing():
    graph = Graph()
    x, y, absolute, me = map(graph.placeholder, ["x", "y", "abs", "self"])
    x.name, y.name = "y", "x"
    graph.output((x, y, graph.call_function(abs, (absolute,)), me, graph.get_attr("w")))
    assert run(graph, 1, 2, -3, 4, root=SimpleNamespace(w=5)) == (1, 2, 3, 4, 5)


def test_a_graph_without_statements_compiles():
    graph = Graph()
    graph.placeholder("x")
    assert run(graph, 1) is None


def test_starred_and_default_parameters():
    graph = Graph()
    graph.output([graph.placeholder("x", int, 2), graph.placeholder("*rest")])
    assert run(graph) == [2, ()]
    assert run(graph, 1, 5) == [1, (5,)]


def test_a_custom_code_generator():
    class Boxed(CodeGen):
        def gen_fn_def(self, free_vars, maybe_return_annotation):
            return f"def forward(self, box):\n    {', '.join(free_vars)}, = box"

        def generate_output(self, output_args):
            return f"return [{output_args!r}]"

    graph = Graph()
    x = graph.placeholder("x")
    x.name = "not a name"
    graph.output(x)
    graph.set_codegen(Boxed())
    assert run(graph, [4]) == [4]
    assert repr(x) == "not a name"


def test_a_transformer_edits_the_body_for_a_block():
    graph = Graph()
    graph.output(graph.placeholder("x"))
    with graph.on_generate_code(lambda _: lambda body: ["x += 1\n", *body]):
        assert run(graph, 1) == 2
    assert run(graph, 1) == 1
