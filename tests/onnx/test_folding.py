"""What is folded, merged, removed and kept in a model's main graph."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from fastfx.errors import FastfxError
from fastfx.onnx import fold, kernels
from fastfx.onnx.model import effects
from fastfx.onnx.proto.wire import field
from tests.onnx.helpers import checked_fold, operators, parse, ramp, report_of, transposed_weight

X = {"x": ramp(2)}


@pytest.mark.parametrize(
    ("attribute", "output"),
    [
        ("value_float = 1.5", "float"),
        ("value_floats = [1.5, -0.0]", "float[2]"),
        ("value_int = -3", "int64"),
        ("value_ints = [1, -9223372036854775807]", "int64[2]"),
        ('value_string = "é"', "string"),
        ('value_strings = ["a", ""]', "string[2]"),
        ("value = bool[2] {1, 0}", "bool[2]"),
    ],
)
def test_every_form_of_constant_becomes_an_initializer(attribute, output):
    model = parse(f"g () => ({output} y) {{ y = Constant<{attribute}>() }}")
    assert not operators(checked_fold(model))


@pytest.mark.parametrize("name", TensorProto.DataType.keys()[1:17])
def test_values_in_typed_fields_are_read(name):
    element_type = getattr(TensorProto, name)
    values = np.array([[1, -2, 3], [0, 127, -128]])
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    values = values.astype(str if name == "STRING" else dtype)
    model = parse(f"g () => ({name.lower()}[3, 2] y) {{ y = Transpose(w) }}")
    model.graph.initializer.append(helper.make_tensor("w", element_type, [2, 3], values.ravel()))
    assert not model.graph.initializer[0].raw_data
    (result,) = fold(model).graph.initializer
    assert result.data_type == element_type
    assert numpy_helper.to_array(result).tolist() == values.T.tolist()


def test_a_node_with_several_outputs_folds_or_keeps_them_all():
    model = parse("""g (float[4] x) => (float[2] y, float[2] b) <float[4] w = {1, 2, 3, 4}> {
        a, b = Split<num_outputs = 2>(w)
        unused, d = Split<num_outputs = 2>(x)
        y = Add(a, d)
    }""")
    assert operators(checked_fold(model, {"x": ramp(4)})) == {"Split": 1, "Add": 1}


def test_repeated_and_unused_nodes_go():
    model = parse("""g (float[2] x) => (float[2] y, float[2] z) {
        one = Constant<value_float = 1.0>()
        also = Constant<value_float = 1.0>()
        unused = Exp(x)
        y = Add(x, one)
        z = Add(x, also)
    }""")
    assert operators(checked_fold(model, X)) == {"Add": 1, "Identity": 1}


def test_zeros_of_either_sign_are_different_constants():
    model = parse("""g (float[2] x) => (float[2] y, float[2] z) {
        plus = Constant<value_float = 0.0>()
        minus = Neg(plus)
        y = Div(x, plus)
        z = Div(x, minus)
    }""")
    assert operators(checked_fold(model, X)) == {"Div": 2}


@pytest.mark.parametrize(
    "call",
    ["RandomUniformLike(w)", "Bernoulli(w)", "Dropout(w, half, yes)", "QuantizeLinear(w, half)"],
)
def test_random_and_quantizing_nodes_are_neither_folded_nor_merged(call):
    model = parse(f"""g () => (bool[2] y) <float[2] w = {{0.5, 1}}, float half = {{0.5}},
        bool yes = {{1}}> {{ a = {call} b = {call} y = Equal(a, b) }}""")
    assert operators(fold(model))[call.partition("(")[0]] == 2


def test_dropout_for_inference_folds():
    model = parse("""g () => (float[2] y) <float[2] w = {1, 2}, float half = {0.5}, bool no = {0}>
        { a = Dropout(w) y = Dropout(a, half, no) }""")
    assert not operators(checked_fold(model))


@pytest.mark.parametrize(
    ("call", "opset", "reason"),
    [
        ("Frobnicate(w)", 18, "operator is unknown"),
        ("acme.Neg(w)", 18, "domain 'acme' is unknown"),
        ("Neg(w)", 6, "opset 6 is outside"),
        ("Neg(w)", 999, "opset 999 is outside"),
        ("Neg(w, w)", 18, "cannot be evaluated"),
        ("Neg<colour = 1>(w)", 18, "cannot be evaluated"),
        ("DFT(w)", 18, "no kernel"),
    ],
)
def test_a_node_that_is_skipped_has_a_reason(tmp_path, call, opset, reason):
    text = f"g () => (float[2] y) <float[2] w = {{1, 2}}> {{ y = {call} }}"
    report = report_of(parse(text, opset, domains=["acme"]), tmp_path)
    (entry,) = report.skipped
    assert entry["output"] == "y"
    assert reason in entry["reason"]
    assert reason in str(report)
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dims": [3]}, "does not match its shape"),
        ({"dims": [-1]}, "negative dimension"),
        ({"dims": [2**62, 2**62]}, "does not match its shape"),
        ({"data_type": TensorProto.FLOAT8E5M2}, "not evaluated"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_carried_along(tmp_path, change, reason):
    tensor = TensorProto(**{"name": "w", "data_type": 1, "dims": [2], **change}, raw_data=bytes(8))
    model = parse("g () => (float[2] y) { y = Transpose(w) }")
    model.graph.initializer.append(tensor)
    assert reason in report_of(model, tmp_path).skipped[0]["reason"]
    assert onnx.load(tmp_path / "out.onnx") == model


def test_every_standard_operator_is_classified():
    listed = effects.RANDOM | effects.QUANTIZATION | effects.CONTROL_FLOW
    for schema in onnx.defs.get_all_schemas():
        opset = max(schema.since_version, kernels.OLDEST_OPSET)
        if not schema.domain and not schema.deprecated and opset <= kernels.NEWEST_OPSET:
            assert schema.name in listed | effects.PURE | {"Constant"} or kernels.find(
                schema.name, opset
            )


# Size


def test_many_small_blow_ups_do_not_add_up():
    nodes = " ".join(
        f"c{i} = Constant<value_int = {i}>() e{i} = Expand(c{i}, n)" for i in range(99)
    )
    total = " ".join(f"v{i + 1} = Add(v{i}, e{i})" for i in range(99))
    model = parse(f"g (int64[99] v0) => (int64[99] v99) <int64[1] n = {{99}}> {{{nodes} {total}}}")
    assert checked_fold(model, {"v0": ramp(99, dtype="int64")}).ByteSize() <= model.ByteSize()


def test_a_large_value_that_shrinks_again_folds():
    model = parse("""g () => (float y) <int64[2] shape = {512, 512}> {
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        y = ReduceSum<keepdims = 0>(ones)
    }""")
    assert not operators(checked_fold(model))


def test_an_enormous_value_is_refused_before_it_is_made(tmp_path):
    model = parse("""g () => (float y) <int64[2] shape = {1000000, 1000000}> {
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        y = ReduceSum<keepdims = 0>(ones)
    }""")
    assert "4,000,000,000,000 bytes" in report_of(model, tmp_path).skipped[0]["reason"]


@pytest.mark.parametrize("rows", [32, 1024])
def test_a_weight_is_stored_once_however_it_is_tied(rows):
    model = parse(
        f"""g (float[1, 64] x) => (float[1, {rows}] y) {{
            tied = Identity(w)
            a = Transpose(w)
            b = Transpose(tied)
            n = Neg(x)
            p = MatMul(x, a)
            q = MatMul(n, b)
            y = Mul(p, q)
        }}""",
        w=ramp(rows, 64) % 3,
    )
    folded = checked_fold(model, {"x": ramp(1, 64)})
    assert len(folded.graph.initializer) == 1
    assert operators(folded) == {"Neg": 1, "MatMul": 2, "Mul": 1}


def test_a_fused_weight_is_split():
    model = parse(
        """g () => (float[64, 64] q, float[64, 64] k, float[64, 64] v)
            { q, k, v = Split<num_outputs = 3>(w) }""",
        w=ramp(192, 64),
    )
    assert not operators(checked_fold(model))


def test_a_narrow_weight_is_not_widened():
    model = parse(
        "g (float[64] x) => (float[64] y) { wide = Cast<to = 1>(w) y = MatMul(wide, x) }",
        w=ramp(64, 64, dtype="int8"),
    )
    assert operators(checked_fold(model, {"x": ramp(64)}))["Cast"] == 1


def test_large_weights_go_through_chains_of_rearrangements_and_arithmetic():
    model = parse(
        """g () => (float[600, 2, 300] y, float[400, 900] z, int64[3] s)
            <int64[3] shape = {300, 2, 600}> {
            t = Transpose(w)
            r = Reshape(t, shape)
            y = Transpose(r)
            s = Shape(y)
            u = Transpose(v)
            z = Neg(u)
        }""",
        w=ramp(900, 400),
        v=ramp(900, 400) + 1,
    )
    assert not operators(checked_fold(model))


# What stays


def test_unknown_fields_stay_at_every_level():
    model, _ = transposed_weight()
    unknown = field(999, b"from a later ONNX")
    graph = model.graph
    for part in (model, graph, graph.node[-1], graph.input[0], graph.initializer[-1]):
        part.MergeFromString(unknown)
    assert fold(model).SerializeToString().count(unknown) == 5


def test_a_model_with_nothing_to_fold_comes_back_equal():
    model = onnx.shape_inference.infer_shapes(fold(transposed_weight()[0]))
    assert model.graph.value_info
    folded = fold(model)
    for graph in (model.graph, folded.graph):
        graph.value_info.sort(key=lambda info: info.name)
    assert folded == model


def test_sparse_initializers_stay_while_they_are_used():
    model = parse("g (float[2] x) => (float[2] y) { y = acme.Add(x, used) }", domains=["acme"])
    for name in ("used", "unused"):
        values, indices = numpy_helper.from_array(ramp(1), name), np.int64([1])
        sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2])
        model.graph.sparse_initializer.append(sparse)
    assert fold(model).graph.sparse_initializer[:] == model.graph.sparse_initializer[:1]


def test_tensors_that_a_quantization_annotation_names_stay():
    model = parse("g (float[2] x) => (float[2] y) <float scale = {2}> { y = Neg(x) }")
    annotation = model.graph.quantization_annotation.add(tensor_name="y")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    assert fold(model) == model


def test_a_weight_that_training_updates_is_no_constant():
    model = parse("g () => (float[2] y) <float[2] weight = {1, 2}> { y = Neg(weight) }")
    model.training_info.add().update_binding.add(key="weight", value="stepped")
    assert fold(model) == model


def test_external_data_that_is_not_loaded_keeps_its_reference(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(transposed_weight()[0], path, save_as_external_data=True, location="w.bin")
    model = onnx.load(path, load_external_data=False)
    assert fold(model) == model


def test_fold_refuses_what_is_no_model():
    with pytest.raises(TypeError, match="fold_file"):
        fold("model.onnx")
    with pytest.raises(FastfxError, match="no IR version"):
        fold(onnx.ModelProto())


def test_threads_fold_side_by_side():
    model, _ = transposed_weight(256, 128)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fold, [model] * 16)) == [fold(model)] * 16
