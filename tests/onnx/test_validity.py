"""A model that passes the checker and loads in onnxruntime still does after a fold."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, helper, numpy_helper

from fastfx.onnx import fold, fold_file
from tests.onnx.helpers import assert_same, checked_fold, parse, ramp, run

TABLE = """<domain: "l", opset_import: ["": 18]>
Table () => (c) { c = Constant<value = float[2] {1, 2}>() }"""


def declare(model, **shapes):
    for name, (element_type, shape) in shapes.items():
        model.graph.value_info.append(helper.make_tensor_value_info(name, element_type, shape))
    onnx.checker.check_model(model, full_check=True)
    return model


def declared(model):
    values = (*model.graph.value_info, *model.graph.output)
    return {v.name: [d.dim_value or None for d in v.type.tensor_type.shape.dim] for v in values}


@pytest.mark.parametrize("name", ["axis", "equal"])
def test_a_constant_declared_without_a_shape_gets_one(name):
    model = parse("""g (float[3, 16] x, int64[1] n) => (float[3, 14] y, int64[2] z) {
        equal = Constant<value_ints = [1]>() z = Concat<axis = 0>(equal, n)
        start = Constant<value_ints = [2]>() end = Constant<value_ints = [16]>()
        axis = Constant<value_ints = [1]>()
        part = Slice(x, start, end, axis) y = Relu(part) }""")
    declare(model, **{name: (TensorProto.INT64, None)})
    checked_fold(model, {"x": ramp(3, 16), "n": np.int64([7])})


HIDDEN_SHAPE = """g (float[12] x) => (float[{}] y) {{
    target = Abs(sizes) table = Reshape(x, target) y = Relu(table) }}"""


@pytest.mark.parametrize("wrong", [[2, 6], [-1, 4]])
def test_a_wrong_declaration_that_the_fold_uncovers_is_corrected(wrong):
    model = parse(HIDDEN_SHAPE.format("?, ?"), sizes=np.int64([3, 4]))
    folded = fold(declare(model, table=(TensorProto.FLOAT, wrong)))
    onnx.checker.check_model(folded, full_check=True)
    assert declared(folded)["table"] == [3, 4]


def test_a_wrongly_declared_output_is_corrected():
    folded = fold(declare(parse(HIDDEN_SHAPE.format("2, 6"), sizes=np.int64([3, 4]))))
    onnx.checker.check_model(folded, full_check=True)
    assert declared(folded) == {"y": [3, 4]}


def test_declarations_for_another_batch_size_do_not_survive_a_new_one():
    model = parse(
        """g (float[N, 2] x, bool c) => (float[N, 2] y) <float[1, 2] a, float[1, 2] b> {
            a = Neg(x)
            b = l.Unknown(a)
            y = If(c) <
                then_branch = t () => (float[1, 2] p) { p = Abs(a) },
                else_branch = e () => (float[1, 2] q) { q = Add(a, b) }>
        }""",
        domains=["l"],
    )
    folded = fold(declare(model), dims={"N": 5})
    onnx.checker.check_model(folded, full_check=True)
    assert declared(folded) == {"a": [5, 2], "b": [None, None], "y": [5, 2]}


def test_right_declarations_stay_as_they_were_written():
    model = parse(HIDDEN_SHAPE.format("rows, ?"), sizes=np.int64([3, 4]))
    declare(model, table=(TensorProto.FLOAT, ["rows", 4]))
    assert checked_fold(model, {"x": ramp(12)}).graph.value_info == model.graph.value_info


def test_a_function_imports_the_default_domain_once_it_needs_it():
    text = """g (float[2] x) => (float[2] y) { y = l.Outer(x) }
    <domain: "l", opset_import: ["l": 1]> Outer (a) => (b) { c = l.Table() b = l.Plus(a, c) }
    <domain: "l", opset_import: ["": 18]> Plus (p, q) => (r) { r = Add(p, q) }"""
    folded = checked_fold(parse(text + TABLE, domains=["l"]), {"x": ramp(2)})
    assert [function.name for function in folded.functions] == ["Outer", "Plus"]


def test_a_function_that_a_default_attribute_calls_is_kept():
    text = """g (float[2] x, bool c) => (float[2] y) {
        k = l.Table() z = l.Pick(c) y = Sum(x, k, z)
    }
    <domain: "l", opset_import: ["": 18, "l": 1]>
    Pick <body: graph = t () => (float[2] o) { o = l.Table() }> (c) => (r) {
        r = If<then_branch: graph = @body, else_branch: graph = @body>(c)
    }"""
    model = parse(text + TABLE, ir_version=10, domains=["l"])
    folded = checked_fold(model, {"x": ramp(2), "c": np.array(True)})
    assert folded.functions[0].attribute_proto == model.functions[0].attribute_proto


def test_a_function_that_training_calls_is_kept():
    text = "g (float[2] x) => (float[2] y) { k = l.Table() y = Add(x, k) }"
    model = parse(text + TABLE, domains=["l"])
    algorithm = onnx.parser.parse_graph("t () => (float[2] loss) { loss = l.Table() }")
    model.training_info.add().algorithm.CopyFrom(algorithm)
    folded = checked_fold(model, {"x": ramp(2)})
    assert (len(folded.functions), folded.training_info) == (1, model.training_info)


def test_a_training_graphs_external_data_comes_along(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    tensor = numpy_helper.from_array(ramp(1000), "momentum")
    (tmp_path / "state.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "state.bin", 0, 4000)
    tensor.ClearField("raw_data")
    model.training_info.add().algorithm.initializer.append(tensor)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "out").mkdir()
    fold_file(tmp_path / "model.onnx", tmp_path / "out" / "model.onnx")
    (kept,) = onnx.load(tmp_path / "out" / "model.onnx").training_info[0].algorithm.initializer
    assert_same([numpy_helper.to_array(kept)], [ramp(1000)])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Identity(s) z = Identity(s)",
        """z = Neg(s) on = Constant<value = bool {1}>() y = If(on) <
            then_branch = t () => (float[2] a) { a = Identity(s) },
            else_branch = e () => (float[2] b) { b = Neg(s) }>""",
    ],
)
def test_a_sparse_initializer_never_becomes_an_output(nodes):
    model = parse(f"g () => (float[2] y, float[2] z) {{ {nodes} }}")
    values = numpy_helper.from_array(np.float32([5]), "s")
    indices = numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    assert_same(run(fold(model)), run(model))


def test_sharding_specs_follow_renamed_values():
    text = """g (float[2] x) => (float[2] y) {
        tied = Identity(w) a = Relu(x) c = Mul(a, tied) d = Max(a, tied, w) y = Add(c, d) }"""
    model = parse(text, opset=21, ir_version=11, w=ramp(2))
    model.configuration.add(name="two", num_devices=2)
    for node in model.graph.node:
        configuration = node.device_configurations.add(configuration_id="two", pipeline_stage=1)
        for name in (*node.input, *node.output):
            configuration.sharding_spec.add(tensor_name=name, device=[0, 1])
    nodes = fold(model).graph.node
    assert [node.op_type for node in nodes] == ["Relu", "Mul", "Max", "Add"]
    for node in nodes:
        (configuration,) = node.device_configurations
        names = [spec.tensor_name for spec in configuration.sharding_spec]
        assert names == list(dict.fromkeys((*node.input, *node.output)))
        assert (configuration.pipeline_stage, configuration.sharding_spec[0].device) == (1, [0, 1])


def test_equal_nodes_on_different_devices_are_not_merged():
    text = "g (float[2] x) => (float[2] y) { a = Relu(x) b = Relu(x) y = Add(a, b) }"
    model = parse(text, opset=21, ir_version=11)
    model.configuration.add(name="two", num_devices=2)
    for stage, node in enumerate(model.graph.node[:2]):
        node.device_configurations.add(configuration_id="two", pipeline_stage=stage)
    assert fold(model).graph.node == model.graph.node


def test_an_inlined_branch_takes_no_name_that_a_training_graph_defines():
    model = parse("""g (float[2] x) => (float[2] y) <bool yes = {1}> {
        y = If(yes) <
            then_branch = a () => (float[2] out) { loss = Relu(x) out = Neg(loss) },
            else_branch = b () => (float[2] out) { out = Abs(x) }
        >
    }""")
    step = onnx.parser.parse_graph("step () => (float[2] out) { loss = Abs(y) out = Exp(y) }")
    model.training_info.add().algorithm.CopyFrom(step)
    folded = checked_fold(model, {"x": ramp(2)})
    assert [node.op_type for node in folded.graph.node] == ["Relu", "Neg"]
    assert not {"loss", "out"} & {node.output[0] for node in folded.graph.node}
