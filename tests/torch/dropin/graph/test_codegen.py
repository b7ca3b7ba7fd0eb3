"""Generated source is PyTorch's, byte for byte, its mistakes included."""

import enum
import math
import operator
import typing

import pytest
import torch
from torch import fx

import fastfx
from tests.edits import Pair

REPLACED = ["torch.fx.graph:Graph.python_code"]

aten = torch.ops.aten


class Mode(enum.IntEnum):
    FAST = 1


def helper(*args):
    return args


def code_of(graph, **options):
    code = graph.python_code("self", **options)
    return code.src, list(code.globals), code._lineno_map, code._prologue_start


COMMON = [math.nan, b"x", "a\nb", torch.half, torch.device("cpu"), torch.channels_last, (), [[]]]
COMMON += [1 + 2j, torch.Size([2])]
CONSTANTS = [
    *COMMON,
    *(-1, -0.0, -math.nan, 1j, "# COUNTER: 3", object, torch.ones(2), aten.add.Tensor, aten.add),
    *(torch.ops.higher_order.cond, Mode.FAST, Pair(1, [2])),
]


@pytest.mark.parametrize("constant", CONSTANTS, ids=range(len(CONSTANTS)))
@pytest.mark.parametrize("form", ["argument", "nested", "base", "receiver", "default"])
def test_constants(off_and_on, constant, form):
    graph = fx.Graph()
    x = graph.placeholder("x", default_value=constant if form == "default" else None)
    if form == "argument":
        graph.call_function(helper, (constant, [constant]), {"key": slice(constant, x)})
    elif form == "nested":
        graph.call_function(helper, ({"key": constant}, Pair(x, constant)))
    elif form == "base":
        graph.call_function(operator.pow, (constant, x))
    elif form == "receiver":
        graph.call_method("real", (constant,))
    graph.output(x)
    stock, fast = off_and_on(
        lambda: code_of(graph), may_hand_over=not any(constant is each for each in COMMON)
    )
    assert stock == fast


COMMON_TYPES = [
    *(int, torch.Tensor, torch.SymInt, Mode, type(None), typing.Any, dict[str, list[int]]),
    *(typing.List[int], typing.Optional[torch.Tensor]),  # noqa: UP006, UP045
]
TYPES = [
    *COMMON_TYPES,
    *("Later", int | None, typing.Tuple[()], typing.Dict),  # noqa: UP006
    *(tuple[int, ...], typing.Sequence[int], fx.tensor_type.Dyn),
]


@pytest.mark.parametrize("annotation", TYPES, ids=str)
def test_annotations(off_and_on, annotation):
    graph = fx.Graph()
    x = graph.placeholder("x", annotation)
    graph.output(graph.call_function(operator.iadd, (x, 1), type_expr=annotation), annotation)
    stock, fast = off_and_on(lambda: code_of(graph), may_hand_over=annotation not in COMMON_TYPES)
    assert stock == fast


def test_every_operator(off_and_on):
    graph = fx.Graph()
    x = graph.placeholder("x")
    for name in operator.__all__:
        if not isinstance(function := getattr(operator, name), type):
            unary = name in ("neg", "pos", "invert")
            graph.call_function(
                function, (x, 1, 2)[: 1 if unary else 3 if name == "setitem" else 2]
            )
    graph.output(x)
    before = fastfx.status().handovers
    stock, fast = off_and_on(lambda: code_of(graph))
    assert stock == fast
    assert fastfx.status().handovers == before


@pytest.mark.parametrize(
    "edit",
    [
        "call.meta['is_wrapped'] = True",
        "call.meta['boxed_arg_indices'] = (0,)",
        "call.kwargs = {'not a name': 1, 'in': 2}",
        "call.name = x.name = 'input'",
        "call.name = 'self'",
        "call.name = 'tests_dropin_test_codegen_helper'",
        "call._repr_fn = lambda node: 'other'",
        "call.append(x)",
        "x.target = '*args'",
        "x.target = 'torch'",
        "graph.get_attr('a-b.class')",
        "graph.call_function(getattr, (x, 'class')); graph.call_function(getattr, (x, 'a', 1))",
        "graph.call_function(operator.add, (x, 1, 2), {'k': 1})",
        "graph.erase_node(graph.output_node())",
        "graph.inserting_before(a := graph.get_attr('w')); graph.erase_node(a); graph.output(x)",
        "call.name = 'y'; graph.placeholder('y'); graph.placeholder('self')",
        "graph.set_codegen(fx.graph._BoxedCodeGen())",
        "graph.on_generate_code(lambda _: lambda body: [repr(body), *body])",
    ],
)
def test_unusual_graphs(off_and_on, edit):
    graph = fx.Graph()
    x = graph.placeholder("x")
    call = graph.call_function(helper, ([x],))
    graph.output({"call": call})
    exec(edit, globals() | locals())
    stock, fast = off_and_on(lambda: code_of(graph), may_hand_over=True)
    assert stock == fast


def test_a_subclassed_code_generator(off_and_on):
    class Listing(fx.graph.CodeGen):
        def gen_fn_def(self, free_vars, maybe_return_annotation):
            return f"def forward(self, items: List):\n    {', '.join(free_vars)}, = items"

        def generate_output(self, output_args):
            return f"result = {output_args}\nreturn result"

        def additional_globals(self):
            return [("List", list)]

    graph = fx.Graph()
    graph.output([graph.placeholder("x")])
    graph.output_node().args[0][0].name = "input"
    graph.set_codegen(Listing())
    stock, fast = off_and_on(lambda: code_of(graph), may_hand_over=True)
    assert stock == fast


@pytest.fixture(scope="module")
def exported():
    class Model(torch.nn.Module):
        def forward(self, batch, *, scale):
            rows = batch["a"].shape[0]
            return {"out": (batch["a"] * scale).reshape(rows * 2).sort()}

    shapes = {"batch": {"a": {0: torch.export.Dim("rows")}}, "scale": None}
    args, kwargs = ({"a": torch.ones(3, 2)},), {"scale": torch.ones(1)}
    program = torch.export.export(Model(), args, kwargs, dynamic_shapes=shapes)
    *_, before_last, last, output = program.graph.nodes
    last.meta |= {"recompute": Mode.FAST, "ac_graph_id": 3, "autograd_backward": True}
    before_last.meta["recompute"] = Mode.FAST
    output.meta["desc"] = ["first", "second"]
    next(iter(program.graph.nodes)).meta["desc"] = "an input"
    return program.graph, program.module().graph


@pytest.mark.parametrize(
    "options",
    ["", "verbose", "verbose include_stride include_device expanded_def", "include_stride"],
)
def test_exported_graphs_stay_on_the_fast_path(off_and_on, exported, options):
    before = fastfx.status().handovers
    flags = dict.fromkeys(options.split(), True)
    stock, fast = off_and_on(lambda: [code_of(graph, **flags) for graph in exported])
    assert stock == fast
    assert fastfx.status().handovers == before
