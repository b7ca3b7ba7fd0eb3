"""What is known of shapes folds, and nothing else does."""

from collections import Counter

import numpy as np
import onnx
import pytest

from fastfx.errors import FastfxError
from fastfx.onnx import fold
from fastfx.onnx.shapes.calls import CallInference
from tests.onnx.helpers import assert_same, checked_fold, operators, parse, ramp, report_of, run

BATCHES = [{"x": ramp(batch, 3, 4)} for batch in (1, 2, 5)]


def picks(body):
    return parse(f"""g (float[N, 3, 4] x) => (int64[K] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[1] end = {{9}}>
        {{ h = Relu(x) s = Shape(h) {body} }}""")


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(s, last)",
        "y = Slice(s, one, end)",
        "y = Shape<start = -2>(h)",
        "y = Shape(s)",
        "i = Add(one, one) y = Gather(s, i)",
        "c = Concat<axis = 0>(end, s) y = Gather(c, last)",
        "c = Cast<to = 6>(s) g = Gather(c, one) y = Cast<to = 7>(g)",
        "n, y, z = Split<num_outputs = 3>(s)",
        "r = Slice(s, last, zero, zero, last) y = Neg(r)",
    ],
)
def test_static_sizes_of_a_dynamic_shape_fold(body):
    assert not operators(checked_fold(picks(body), *BATCHES))


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(s, zero)",
        "y = Slice(s, zero, last)",
        "y, m, z = Split<num_outputs = 3>(s)",
        "n = Size(h) y = Unsqueeze(n, zero)",
        "b = Cast<to = 9>(s) g = Gather(b, zero) y = Cast<to = 7>(g)",
        "n = Gather(s, zero) y = Slice(end, zero, n)",
    ],
)
def test_a_dynamic_size_never_folds(body):
    assert operators(checked_fold(picks(body), *BATCHES, {"x": ramp(0, 3, 4)}))["Relu"] == 1


@pytest.mark.parametrize("size", [None, -1, "named"])
def test_a_missing_negative_or_named_dimension_is_unknown(size):
    model = parse("g (float[2] x) => (int64[1] y) { y = Shape(x) }")
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, [size]))
    assert operators(fold(model)) == {"Shape": 1}


def test_shapes_left_over_from_a_static_export_are_not_believed():
    model = parse("""g (float[N, 4] x) => (int64[2] y, float[1, 4] h) <float[1, 4] r> {
        r = Relu(x)
        h = Neg(r)
        a = Shape(r)
        b = Shape(h)
        y = Add(a, b)
    }""")
    assert_same(run(fold(model), x=ramp(3, 4))[:1], [np.int64([6, 8])])


def test_the_default_of_an_input_says_nothing_about_shapes():
    model = parse("""g (float[6] x, int64[2] shape = {2, 3}) => (int64[2] y) {
        r = Reshape(x, shape)
        y = Shape(r)
    }""")
    checked_fold(model, {"x": ramp(6)}, {"x": ramp(6), "shape": np.int64([6, 1])})


@pytest.mark.parametrize(
    ("call", "opset"),
    [
        ('MaxPool<kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER">(x)', 18),
        ('Resize(x, "", scales)', 18),
        ("Slice(x, one, largest, last, last)", 18),
        ("Squeeze(x, none)", 18),
        ("Squeeze<axes = [1, 0]>(x)", 10),
    ],
)
def test_sizes_on_which_inference_and_runtimes_differ_are_left_alone(call, opset):
    text = f"""g (float[1, 1, 10] x) => (int64[K] y) <float[3] scales = {{1, 1, 0.7}},
        int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[1] largest = {{2147483647}}>
        {{ h = {call} y = Shape(h) }}"""
    model = parse(text, opset, none=np.int64([]))
    assert operators(checked_fold(model, {"x": ramp(1, 1, 10)}))["Shape"] == 1


@pytest.mark.parametrize(
    "body",
    [
        "b = Cast<to = 9>(s) v = Cast<to = 7>(b)",
        "u = Unsqueeze(s, zero) v = Gather(u, first)",
    ],
)
def test_sizes_are_followed_rightly_through_booleans_and_matrices(body):
    model = parse(f"""g (float[N, 3, 4] x) => (int64[1] y)
        <int64[1] zero = {{0}}, int64 first = {{0}}, int64[1] last = {{-1}}>
        {{ s = Shape(x) {body} h = ConstantOfShape(v) t = Shape(h) y = Gather(t, last) }}""")
    checked_fold(model, *BATCHES)


def test_a_resize_by_an_exact_scale_has_a_known_shape():
    model = parse("""g (float[1, 1, 10] x) => (int64[3] y) <float[3] scales = {1, 1, 2.5}>
        { h = Resize(x, "", scales) y = Shape(h) }""")
    assert not operators(checked_fold(model, {"x": ramp(1, 1, 10)}))


def test_cast_like_needs_only_a_type():
    model = parse("""g (float16[N] x) => (float16[N] y) <float half = {0.5}> {
        h = Neg(x)
        c = CastLike(half, h)
        y = Mul(h, c)
    }""")
    folded = checked_fold(model, {"x": ramp(3, dtype="float16")})
    assert operators(folded) == {"Neg": 1, "Mul": 1}


def halving(layers):
    steps = "".join(
        f"""s{i} = Shape<start = 1>(v{i}) half{i} = Div(s{i}, two)
        v{i + 1} = Slice(v{i}, zero, half{i}, one) """
        for i in range(layers)
    )
    return parse(f"""g (float[N, L] v0) => (float[N, M] v{layers})
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{ {steps} }}""")


def test_fixed_input_shapes_fold_through_every_layer():
    folded = checked_fold(halving(4), {"v0": ramp(3, 64)}, input_shapes={"v0": [None, 64]})
    assert operators(folded) == {"Slice": 4}
    dims = folded.graph.input[0].type.tensor_type.shape.dim
    assert (dims[0].dim_param, dims[1].dim_value) == ("N", 64)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": [1]}, "no input 'z'; its inputs are x"),
        ({"x": [1, 3]}, "has 3 dimensions, not 2"),
        ({"x": [1, 5, 4]}, "dimension 1 of input 'x' is 3, not 5"),
        ({"x": "1,3"}, "integers or None"),
    ],
)
def test_wrong_input_shapes_are_refused(shapes, message):
    with pytest.raises(FastfxError, match=message):
        fold(picks("y = Neg(s)"), input_shapes=shapes)


def test_a_carried_value_is_not_taken_for_its_first_value():
    model = parse("""g () => (int64[1] last, int64[3, 1] sizes)
        <int64 trips = {3}, bool go = {1}, int64[1] one = {1}> {
        last, sizes = Loop(trips, go, one) <body = b (int64 i, bool c, int64[1] n)
            => (bool again, int64[1] more, int64[1] size) {
            again = Identity(c)
            more = Add(n, one)
            zeros = ConstantOfShape(n)
            size = Shape(zeros)
        }>
    }""")
    checked_fold(model)


def flattened(call, opset=18, **weights):
    """A static model that flattens a node's result by reading its shape, as exporters do."""
    text = f"""g (float[1, 2, 6] x) => (float[K, L] y)
        <int64[1] zero = {{0}}, int64[1] rest = {{-1}}> {{ {call}
        s = Shape(h) n = Gather(s, zero) t = Concat<axis = 0>(n, rest) y = Reshape(h, t) }}"""
    return parse(text, opset, domains=["com.microsoft", "acme"], **weights)


@pytest.mark.parametrize(
    ("call", "opset"),
    [
        ("h = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(x)", 18),
        ("h = AveragePool<kernel_shape = [9], strides = [9], ceil_mode = 1>(x)", 18),
        ("h = Upsample<scales = [1.0, 1.0, 2.0]>(x)", 7),
        (
            """q = QuantizeLinear(x, k, z) a = com.microsoft.QLinearAdd(q, k, z, q, k, z, k, z)
            h = DequantizeLinear(a, k, z)""",
            18,
        ),
    ],
)
def test_a_static_model_loses_its_shape_nodes(call, opset):
    model = flattened(call, opset, k=np.array(0.1, np.float32), z=np.array(128, np.uint8))
    assert not operators(checked_fold(model, {"x": ramp(1, 2, 6)})).keys() & {"Shape", "Concat"}


@pytest.mark.parametrize(
    ("inputs", "call", "shape"),
    [
        ([(2, 1), (1, 3)], 'Einsum<equation = "ij,ij->ij">(a, b)', [2, 3]),
        (
            [(1, 2, 5), (2, 2, 4)],
            'ConvTranspose<strides = [3], auto_pad = "SAME_UPPER", output_padding = [2]>(a, b)',
            [1, 2, 15],
        ),
        (
            [(1, 2, 5), (2, 2, 1)],
            "ConvTranspose<strides = [3], output_shape = [3]>(a, b)",
            [1, 2, 3],
        ),
    ],
)
def test_where_the_onnx_package_is_wrong_only_the_true_shape_is_stored(inputs, call, shape):
    feeds = {name: ramp(*dims) for name, dims in zip("ab", inputs, strict=True)}
    header = f"g (float{list(inputs[0])} a, float{list(inputs[1])} b)"
    folded = fold(parse(f"{header} => (int64[K] s) {{ h = {call} s = Shape(h) }}"))
    assert not operators(folded)
    assert run(folded, **feeds)[0].tolist() == shape
    # A loader would compare the stored shape with its own idea of `h`.
    used = f"h = {call} s = Shape(h) z = ConstantOfShape(s) y = Add(h, z)"
    model = parse(f"{header} => (float[] y) {{ {used} }}")
    assert_same(run(fold(model), **feeds), run(model, **feeds))


def test_the_length_of_a_range_is_not_guessed():
    model = parse("""g () => (int64[1] s) <float a = {0.1}, float b = {0.6}>
        { r = Range(a, b, a) s = Shape(r) }""")
    checked_fold(model)


@pytest.mark.parametrize(
    "branch",
    [
        "best, where = TopK(x, k)",
        "z = ConstantOfShape(k) best = Add(x, z)",
        "z = ConstantOfShape(k) best = MatMul(x, z)",
        "best = Squeeze(x, k)",
    ],
)
def test_a_branch_that_cannot_run_is_not_shown_to_the_loader(branch):
    model = parse(f"""g (float[2] x, float[5] slots, bool flag) => (float[] y)
        <float[2] w = {{1, 2}}> {{
        k = Shape(slots)
        y = If(flag) <then_branch = t () => (float[] best) {{ {branch} }},
            else_branch = e () => (float[] all) {{ n = Neg(w) all = Add(x, n) }}>
    }}""")
    feeds = {"x": ramp(2), "slots": ramp(5), "flag": np.array(False)}
    folded = fold(model)
    assert_same(run(folded, **feeds), run(model, **feeds))
    assert operators(folded)["Neg"] == 0


@pytest.mark.parametrize(
    ("source", "call", "words", "option"),
    [
        ("float[N] x", "Neg(x)", "dimension 'N' of input 'x'", "--dim N=SIZE"),
        ("float[?] x", "Neg(x)", "input 'x'", "--input-shape x:SIZES"),
        ("float[2] x", "acme.Blur(x)", "past acme::Blur 'h'", None),
        ("float[2] x", "NonZero(x)", "past NonZero 'h'", None),
    ],
)
def test_the_report_names_the_node_where_knowledge_ended(tmp_path, source, call, words, option):
    text = f"g ({source}) => (int64[K] y) {{ h = {call} a = Abs(h) t = Transpose(a) y = Shape(t) }}"
    (entry,) = report_of(parse(text, domains=["acme"]), tmp_path).skipped
    assert (entry["operator"], entry.get("option")) == ("Shape", option)
    assert words in entry["reason"]


def test_ifs_that_each_depend_on_the_last_are_decided_in_one_visit_to_each_node(monkeypatch):
    steps = "".join(
        f"""u{i} = Unsqueeze(h{i}, one) s{i} = Shape(u{i}) g{i} = Gather(s{i}, one)
        e{i} = Equal(g{i}, one) h{i + 1} = If(e{i}) <
            then_branch = t () => (float[] a) {{ a = Squeeze(u{i}, one) }},
            else_branch = e () => (float[] b) {{ b = Identity(u{i}) }}> """
        for i in range(400)
    )
    model = parse(f"g (float[N, 4] h0) => (float[N, 4] h400) <int64[1] one = {{1}}> {{ {steps} }}")
    visits, infer = Counter(), CallInference.infer
    monkeypatch.setattr(
        CallInference, "infer", lambda *args: visits.update([args[1]]) or infer(*args)
    )
    assert operators(checked_fold(model, {"h0": ramp(3, 4)})) == {"Unsqueeze": 400, "Squeeze": 400}
    assert max(visits.values()) <= 2  # The second is for the declarations of the result.


def test_a_skipped_node_hides_its_value_and_not_its_shape():
    model = picks("t = Shape(s) i = Gather(s, last) y = Add(t, i)")
    assert operators(checked_fold(model, *BATCHES, skip=["s"])) == dict.fromkeys(
        ["Relu", "Shape", "Gather", "Add"], 1
    )
