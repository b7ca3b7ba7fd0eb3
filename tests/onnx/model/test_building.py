"""Adding nodes and constants to a loaded model."""

import numpy as np
import onnx
import pytest

from fastfx.errors import FastfxError
from fastfx.onnx.io.loading import load_bytes
from fastfx.onnx.io.writer import Encoding
from fastfx.onnx.model.building import Builder, replace_value
from fastfx.onnx.model.operators import Attribute
from fastfx.onnx.model.value_types import TensorType
from fastfx.onnx.proto.pieces import join
from tests.onnx.helpers import assert_same, operators, parse, ramp, run

EVERYWHERE = """
g (float[N, 2] x, bool c) => (float[N, 2] y) <float[N, 2] a> {
    [first] a = Neg(x)
    b = l.F(a)
    y = If(c) <
        then_branch = t () => (float[N, 2] o) { o = Neg(b) },
        else_branch = e () => (float[N, 2] o) { o = LeakyRelu<alpha = 0.5>(b) }>
}
<domain: "l", opset_import: ["": 18]> F (p) => (q) { q = Neg(p) }
"""


def load(proto):
    return load_bytes(proto.SerializeToString())


def written(model):
    proto = onnx.ModelProto.FromString(join(Encoding(model, None).pieces))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def test_nodes_are_replaced_in_every_kind_of_scope():
    proto = parse(EVERYWHERE, domains=["l"])
    model = load(proto)
    for node in model.calls("Neg"):
        builder = Builder(model, before=node)
        scale = builder.constant(np.array(-1, np.float32))
        replace_value(model, node, builder.call("Mul", [node.args[0], scale]))
        model.graph.erase_node(node)
    assert len(model.calls("Mul")) == 3
    result = written(model)
    assert "Neg" not in operators(result)
    assert (result.graph.node[0].name, result.graph.node[0].output) == ("first", ["a"])
    assert result.graph.value_info == proto.graph.value_info
    feeds = {"x": ramp(3, 2), "c": np.array(True)}
    assert_same(run(result, **feeds), run(proto, **feeds))


def test_equal_operators_are_one_object_within_a_scope_only():
    model = load(parse(EVERYWHERE, domains=["l"]))
    (node,) = model.calls("LeakyRelu")
    assert Builder(model, node).operator("LeakyRelu", {"alpha": 0.5}) is node.target
    assert Builder(model, node).operator("LeakyRelu", {"alpha": 0.25}) is not node.target
    outside = Builder(model, model.main.end)
    assert outside.operator("LeakyRelu", {"alpha": 0.5}) is not node.target
    assert outside.apply(node.target, node.args)[0].target is not node.target
    assert outside.operator("Elu", {"alpha": 0.0}) is not outside.operator("Elu", {"alpha": -0.0})


def test_several_outputs_and_their_declared_types():
    model = load(parse("g (float[N, 2] x) => (float[N, 2] y) { y = Identity(x) }"))
    (node,) = model.calls("Identity")
    assert model.declared_type(node.args[0]) == (onnx.TensorProto.FLOAT, ("N", 2))
    builder = Builder(model, node)
    split = builder.operator("Split", {"axis": 1, "num_outputs": 2}, outputs=2)
    halves = builder.apply(split, node.args)
    declared = TensorType(onnx.TensorProto.FLOAT, ("N", 1))
    model.main.value_info[model.origins[halves[0]].name] = declared.encode()
    node.args = (builder.call("Concat", halves, {"axis": 1}),)
    result = written(model)
    half = onnx.helper.make_tensor_value_info(result.graph.node[0].output[0], 1, ["N", 1])
    assert list(result.graph.value_info) == [half]
    assert_same(run(result, x=ramp(3, 2)), [ramp(3, 2)])


@pytest.mark.parametrize("value", [-3, 0.5, "same", [1, -2], [1.5, 2], ["a", "b"]])
def test_attributes_are_encoded_as_onnx_does(value):
    ours = onnx.AttributeProto.FromString(Attribute.of("a", value).plain)
    assert ours == onnx.helper.make_attribute("a", value)


def test_a_domain_must_be_imported():
    model = load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    with pytest.raises(FastfxError, match="does not import"):
        Builder(model, model.main.end).operator("Gelu", domain="com.microsoft")
