"""Tiny ONNX models that each pin down one thing a constant folder must get right.

``CASES`` maps a name to a function returning a ``Case``; ``judge.py`` is the judge.
``Mul`` is reserved for ``Builder.expose``, so it never appears in ``gone``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Case:
    """A model, the inputs to run it on, and what its folded form must look like."""

    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    gone: tuple[str, ...] = ()  # op types that must not appear, at any depth
    kept: tuple[str, ...] = ()  # op types that must still appear
    max_growth_bytes: int = 4096  # counted over every file written
    rtol: float = 0.0  # 0 demands bit-equal outputs
    external_data: bool = False  # store the weights in a file beside the model
    hidden_functions: tuple[onnx.FunctionProto, ...] = ()  # op bodies only the oracle sees


CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    """Register a case under its function's name."""
    CASES[build.__name__] = build
    return build


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def ramp(*shape):
    """Return float32 1, 2, 3, ... in the given shape."""
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def declare(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


class Builder:
    """Collects one graph. Subgraph builders need their own ``name`` to keep values distinct."""

    def __init__(self, name="main"):
        self.name = name
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], [], []
        self.feeds = {}

    def const(self, array, name=None):
        name = name or f"{self.name}_c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def input(self, name, array, shape=None):
        self.inputs.append(declare(name, array.dtype, array.shape if shape is None else shape))
        self.feeds[name] = array
        return name

    def op(self, op_type, *operands, out=None, **attributes):
        """Add a one-output node; array operands become initializers."""
        names = [x if isinstance(x, str) else self.const(x) for x in operands]
        out = out or f"{self.name}_v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [out], f"make_{out}", **attributes))
        return out

    def output(self, value, shape, dtype="float32"):
        self.outputs.append(declare(value, dtype, shape))

    def expose(self, name, value, shape, dtype="float32"):
        """Output ``value`` times a run-time 1, so it is observable yet not itself an output."""
        one = f"one_{dtype}"
        if one not in self.feeds:
            self.input(one, np.ones((), dtype))
        self.output(self.op("Mul", value, one, out=name), shape, dtype)

    def graph(self):
        return helper.make_graph(
            self.nodes, self.name, self.inputs, self.outputs, self.initializers
        )

    def finish(self, opset=17, *, ir_version=8, domains=(), functions=(), **expectations):
        opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
        model = helper.make_model(
            self.graph(), opset_imports=opsets, ir_version=ir_version, functions=functions
        )
        return Case(model, self.feeds, **expectations)


# Operators whose meaning depends on the opset, or differs from numpy's


@case
def slice_opset9_attributes():
    """Opset-9 Slice reads its bounds from attributes; missing axes mean the leading ones."""
    g = Builder()
    data = g.const(ramp(3, 4, 2))
    g.expose("with_axes", g.op("Slice", data, starts=[-3], ends=[99], axes=[1]), [3, 3, 2])
    g.expose("no_axes", g.op("Slice", data, starts=[1, 0], ends=[3, -1]), [2, 3, 2])
    return g.finish(9, ir_version=4, gone=("Slice",))


@case
def squeeze_axes_attribute():
    """Before opset 13 axes are an attribute; Unsqueeze's index the result, in any order."""
    g = Builder()
    g.expose("squeezed", g.op("Squeeze", ramp(1, 3, 1), axes=[-1]), [1, 3])
    g.expose("unsqueezed", g.op("Unsqueeze", ramp(2, 3), axes=[-1, 2, 0]), [1, 2, 1, 3, 1])
    return g.finish(11, gone=("Squeeze", "Unsqueeze"))


@case
def squeeze_axes_input():
    """From opset 13 axes are an input; without it Squeeze drops every dimension of size 1."""
    g = Builder()
    g.expose("squeezed", g.op("Squeeze", ramp(1, 3, 1), i64([0])), [3, 1])
    g.expose("no_axes", g.op("Squeeze", ramp(1, 2, 1)), [2])
    g.expose("unsqueezed", g.op("Unsqueeze", ramp(2, 3), i64([3, 0])), [1, 2, 3, 1])
    return g.finish(13, gone=("Squeeze", "Unsqueeze"))


@case
def transpose_without_perm():
    """Transpose without ``perm`` reverses all axes."""
    g = Builder()
    g.expose("y", g.op("Transpose", ramp(2, 3, 4)), [4, 3, 2])
    return g.finish(gone=("Transpose",))


@case
def integer_div_and_mod():
    """Integer Div truncates, exactly; Mod has the divisor's sign, or the dividend's with fmod."""
    g = Builder()
    a, b = g.const(i64([7, -7, 7, -7])), g.const(i64([2, 2, -2, -2]))
    g.expose("div", g.op("Div", a, b), [4], "int64")
    g.expose("div_above_2_53", g.op("Div", i64([2**60 + 3]), i64([1])), [1], "int64")
    g.expose("mod", g.op("Mod", a, b), [4], "int64")
    g.expose("fmod", g.op("Mod", a, b, fmod=1), [4], "int64")
    return g.finish(gone=("Div", "Mod"))


@case
def cast_float_to_int():
    """Casting a float truncates toward zero for integers and tests for non-zero for bool."""
    g = Builder()
    data = g.const(f32([-2.9, -0.5, 0.0, 0.5, 1.5, 2.9]))
    g.expose("int", g.op("Cast", data, to=TensorProto.INT32), [6], "int32")
    flags = g.op("Cast", data, to=TensorProto.BOOL)
    g.expose("bool", g.op("Cast", flags, to=TensorProto.INT32), [6], "int32")
    return g.finish(gone=("Cast",))


@case
def float16_values():
    """float16 stored as bit patterns in ``int32_data`` is decoded, and results stay float16."""
    g = Builder()
    g.initializers.append(helper.make_tensor("a", TensorProto.FLOAT16, [3], [0.1, -2.5, 6e4]))
    total = g.op("Add", "a", np.array([0.2, 1e-3, 6e4], np.float16))
    g.expose("y", total, [3], "float16")
    return g.finish(gone=("Add",))


@case
def scalars_and_vectors():
    """0-d results stay 0-d, one-element vectors stay 1-d, and int32 sums stay int32."""
    g = Builder()
    data = g.const(np.array([4, 5, 6], np.int32))
    g.expose("item", g.op("Gather", data, i64(-1)), [], "int32")
    g.expose("item_vector", g.op("Gather", data, i64([1])), [1], "int32")
    g.expose("sum", g.op("ReduceSum", data, keepdims=0), [], "int32")
    g.expose("sum_vector", g.op("ReduceSum", data), [1], "int32")
    g.expose("attribute", g.op("Neg", g.op("Constant", value_float=1.5)), [])
    return g.finish(gone=("Gather", "ReduceSum", "Neg"))


@case
def empty_tensors():
    """Tensors with no elements fold like any other, and keep their shape."""
    g = Builder()
    empty = g.op("Slice", ramp(2, 3), i64([1]), i64([1]))
    g.expose("empty", empty, [0, 3])
    g.expose("joined", g.op("Concat", empty, ramp(1, 3), axis=0), [1, 3])
    g.expose("sum", g.op("ReduceSum", empty, i64([0]), keepdims=0), [3])
    g.expose("range", g.op("Range", i64(3), i64(3), i64(1)), [0], "int64")
    return g.finish(gone=("Slice", "Concat", "ReduceSum", "Range"))


@case
def omitted_optional_inputs():
    """An empty input name means "use the default": it neither blocks folding nor shifts inputs."""
    g = Builder()
    data = g.const(ramp(4))
    g.expose("clipped", g.op("Clip", data, "", f32(2.5)), [4])
    g.expose("strided", g.op("Slice", data, i64([0]), i64([4]), "", i64([2])), [2])
    return g.finish(gone=("Clip", "Slice"))


# What counts as constant


@case
def overridable_initializer():
    """From IR 4 an initializer that is also an input is only a default, so its users stay."""
    g = Builder()
    g.const(f32([1, 2]), "gain")
    g.input("gain", f32([30, 40]))
    g.expose("y", g.op("Sub", g.op("Neg", "gain"), g.op("Sqrt", f32([4, 9]))), [2])
    return g.finish(gone=("Sqrt",), kept=("Neg",))


@case
def constant_graph_output():
    """A graph output that turns out constant is folded, and keeps its name and position."""
    g = Builder()
    g.output(g.op("Neg", ramp(3), out="table"), [3])
    g.expose("y", g.op("Abs", "table"), [3])
    g.output(g.const(ramp(2), "stored"), [2])
    return g.finish(gone=("Neg", "Abs"))


@case
def random_ops():
    """Random operators, training-mode Dropout included, draw afresh on each run and must stay."""
    g = Builder()
    g.expose("uniform", g.op("RandomUniform", shape=[4], seed=1.0), [4])
    g.expose("normal", g.op("RandomNormalLike", g.op("Neg", ramp(4)), seed=2.0), [4])
    g.expose("dropout", g.op("Dropout", ramp(16), f32(0.5), np.array(True), seed=3), [16])
    return g.finish(gone=("Neg",), kept=("RandomUniform", "RandomNormalLike", "Dropout"))


@case
def shape_of_static_input():
    """Shape and Size of a fully static input are constants; ``start`` and ``end`` apply."""
    g = Builder()
    x = g.input("x", ramp(2, 3, 4, 5))
    g.expose("middle", g.op("Shape", x, start=1, end=-1), [2], "int64")
    g.expose("size", g.op("Size", x), [], "int64")
    return g.finish(gone=("Shape", "Size"))


@case
def static_dim_of_dynamic_input():
    """Picking a static dimension out of a partly dynamic, inferred shape gives a constant."""
    g = Builder()
    hidden = g.op("MatMul", g.input("x", ramp(5, 3), shape=["batch", 3]), ramp(3, 8))
    width = g.op("Gather", g.op("Shape", hidden), i64(1))
    g.output(g.op("Div", hidden, g.op("Cast", width, to=TensorProto.FLOAT)), ["batch", 8])
    return g.finish(gone=("Shape", "Gather", "Cast"))


# Subgraphs, functions and foreign operators


@case
def if_captures_outer_values():
    """Values read only inside If branches survive, and constants fold inside the branches too."""
    g, then, otherwise = Builder(), Builder("then"), Builder("else")
    x, stored, computed = g.input("x", ramp(2)), g.const(f32([5, 6])), g.op("Neg", f32([7, 8]))
    then.output(then.op("Add", x, computed), [2])
    otherwise.output(otherwise.op("Sub", x, otherwise.op("Abs", stored)), [2])
    flag = g.input("flag", np.array(False))
    g.output(g.op("If", flag, then_branch=then.graph(), else_branch=otherwise.graph()), [2])
    return g.finish(gone=("Neg", "Abs"), kept=("If",))


@case
def failing_node_in_untaken_branch():
    """A constant node that cannot be evaluated is left alone, and the rest still folds."""
    g, then, otherwise = Builder(), Builder("then"), Builder("else")
    then.output(then.op("Neg", then.op("Gather", ramp(2), i64([0, 9]))), [2])
    otherwise.output(otherwise.op("Add", g.input("x", ramp(2)), g.op("Sqrt", f32([4, 9]))), [2])
    flag = g.input("flag", np.array(False))
    g.output(g.op("If", flag, then_branch=then.graph(), else_branch=otherwise.graph()), [2])
    return g.finish(gone=("Sqrt",), kept=("Gather",))


@case
def custom_domain_op():
    """An unknown domain's operator stays, even under a standard name; its inputs still fold."""
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    meaning = helper.make_function("acme", "Neg", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    g = Builder()
    g.expose("y", g.op("Neg", g.op("Sqrt", f32([4, 9])), domain="acme"), [2])
    return g.finish(domains=["acme"], hidden_functions=(meaning,), gone=("Sqrt",), kept=("Neg",))


# File size and file contents


@case
def broadcast_blow_up():
    """Tile, Expand, ConstantOfShape and broadcasting do not turn a few bytes into megabytes."""
    g = Builder()
    size = g.const(i64([1024, 1024]))
    fill = numpy_helper.from_array(f32([7]))
    g.expose("tile", g.op("Tile", ramp(2, 2), i64([512, 512])), [1024, 1024])
    g.expose("expand", g.op("Expand", f32([3]), size), [1024, 1024])
    g.expose("fill", g.op("ConstantOfShape", size, value=fill), [1024, 1024])
    g.expose("outer_sum", g.op("Add", ramp(1024, 1), ramp(1, 1024)), [1024, 1024])
    return g.finish(kept=("Tile", "Expand", "ConstantOfShape", "Add"))


@case
def tied_weights():
    """A large weight needed both plain and transposed is stored once."""
    g = Builder()
    table = g.const(ramp(1024, 64) % 7)
    embedded = g.op("Gather", table, g.input("ids", i64([3, 1000])))
    g.output(g.op("MatMul", embedded, g.op("Transpose", table, perm=[1, 0])), [2, 1024])
    return g.finish()


@case
def quantized_weight():
    """DequantizeLinear stays, however small: back ends rely on it to pick integer kernels."""
    g = Builder()
    scale = g.op("Reciprocal", f32(4))
    weight = g.op("DequantizeLinear", ramp(4, 4).astype(np.int8), scale, np.array(2, np.int8))
    g.output(g.op("MatMul", g.input("x", ramp(1, 4)), weight), [1, 4])
    return g.finish(gone=("Reciprocal",), kept=("DequantizeLinear",))


@case
def large_weight_transposed():
    """A large weight used only transposed is replaced by its transpose, at no cost in size."""
    g = Builder()
    weight = g.op("Transpose", ramp(1024, 128) % 7, perm=[1, 0])
    g.output(g.op("MatMul", g.input("x", ramp(1, 128)), weight), [1, 1024])
    return g.finish(gone=("Transpose",))


@case
def external_data():
    """Weights in a side file fold, and the result works from another directory."""
    g = Builder()
    product = g.op("MatMul", g.input("x", ramp(1, 32)), g.op("Transpose", ramp(16, 32)))
    g.output(g.op("Sub", product, ramp(32, 16)), [32, 16])
    return g.finish(gone=("Transpose",), external_data=True)


@case
def metadata():
    """Doc strings and metadata on the model, graph, inputs and surviving nodes are preserved."""
    g = Builder()
    g.expose("y", g.op("Neg", ramp(2)), [2])
    result = g.finish(ir_version=10, gone=("Neg",))
    model = result.model
    model.domain, model.model_version = "org.example", 7
    for part in (model, model.graph, model.graph.input[0], model.graph.node[-1]):
        part.doc_string = f"about this {type(part).__name__}"
        part.metadata_props.add(key="owner", value="deployment")
    return result
