"""Merges into weights: what they leave, and when they are declined."""

import re
import tracemalloc

import numpy as np
import onnx
import pytest

from fastfx.onnx import simplify, simplify_file
from tests.onnx.helpers import operators, parse, run
from tests.onnx.rules.helpers import checked, kinds, normal, reasons

TYPES = {"float32": "float", "float16": "float16"}


def conv_norm(dtype="float32", channels=4, weight=1.0, gamma=1.0, variance=1.0):
    kind = TYPES[dtype]
    model = parse(
        f"""g ({kind}[n, {channels}, 5, 5] x) => ({kind}[n, {channels}, 3, 3] y) {{
            [conv] c = Conv(x, w)
            y = BatchNormalization<epsilon = 0.0>(c, gamma, beta, mean, variance)
        }}""",
        w=(normal(channels, channels, 3, 3) * weight).astype(dtype),
        gamma=(np.linspace(1, 2, channels) * gamma).astype(dtype),
        beta=normal(channels, dtype=dtype),
        mean=np.zeros(channels, dtype),
        variance=np.full(channels, variance, dtype),
    )
    return model, {"x": normal(2, channels, 5, 5, dtype=dtype)}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3)])
@pytest.mark.parametrize("channels", [4, 128])
def test_batch_norm_goes_into_the_convolution(dtype, tolerance, channels):
    model, feeds = conv_norm(dtype, channels)
    result, report = checked(model, feeds, tolerance=tolerance)
    assert kinds(result) == ["Conv"]
    assert report.rules == {"merge_batch_norm": 1}
    assert len(result.graph.initializer) == 2


def test_exact_keeps_the_batch_norm():
    result, _ = checked(*conv_norm(), exact=True, tolerance=0)
    assert kinds(result) == ["Conv", "BatchNormalization"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"dtype": "float16", "weight": 300, "gamma": 300}, "overflow float16"),
        ({"dtype": "float16", "weight": 0.01, "gamma": 1e-3, "variance": 100}, "underflow float16"),
        ({"weight": 1e30, "gamma": 1e20, "channels": 128}, "overflow float32"),
        ({"variance": 0}, "overflow float32"),
    ],
)
def test_a_merge_that_the_type_cannot_hold_is_declined(arguments, reason):
    result, report = checked(conv_norm(**arguments)[0])
    assert kinds(result) == ["Conv", "BatchNormalization"]
    assert report.declined == (
        {
            "operator": "BatchNormalization",
            "output": "y",
            "reason": f"merge_batch_norm: the merged constant would {reason}",
        },
    )
    assert reason in str(report)


@pytest.mark.parametrize("skip", ["conv", "Conv", "y"])
def test_a_skipped_node_is_not_merged(skip):
    assert len(kinds(checked(*conv_norm(), skip=[skip])[0])) == 2


def test_a_weight_that_the_caller_may_override_is_not_merged():
    model, feeds = conv_norm()
    model.graph.input.append(onnx.helper.make_tensor_value_info("gamma", 1, [4]))
    assert len(kinds(checked(model, feeds | {"gamma": normal(4)})[0])) == 2
    assert kinds(checked(model, feeds, constant_initializers=True)[0]) == ["Conv"]


def test_a_shared_weight_serves_both_layers():
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y, float[n, 8] z) {
            a = MatMul(x, w) y = Mul(a, scale)
            r = Relu(x) z = MatMul(r, w)
        }""",
        w=normal(8, 8),
        scale=normal(8),
    )
    checked(model, {"x": normal(2, 8)})


def two_uses(text):
    """A model whose weight `w` is too large for a second copy, and feeds for it."""
    weights = {"w": normal(160, 160), "d": normal(160, 2), "u": normal(2, 160)}
    weights |= {"narrow": normal(160, 160, dtype="float16"), "s": normal(160), "t": normal(1)}
    header = "g (float[n, m, 160] x) => (float[n, m, 160] y, float[n, m, 160] z)"
    # An unused weight would free the room for a copy.
    used = {name: array for name, array in weights.items() if name in re.findall(r"\w+", text)}
    return parse(f"{header} {{ r = Relu(x) {text} }}", **used), {"x": normal(2, 3, 160)}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a = MatMul(x, w) y = Mul(a, s) z = MatMul(r, w)", "stored twice"),
        ("a = MatMul(x, w) y = Mul(a, s) b = MatMul(r, w) z = Mul(b, t)", "stored twice"),
        (
            "a = MatMul(x, w) b = MatMul(x, d) c = MatMul(b, u) y = Add(a, c) z = MatMul(r, w)",
            "stored twice",
        ),
        ("z = Neg(r) v = Cast<to = 1>(narrow) a = MatMul(x, v) y = Mul(a, s)", "would be larger"),
    ],
)
def test_no_arithmetic_on_a_weight_is_left_to_run(text, reason):
    result, report = checked(*two_uses(text))
    weights = {tensor.name for tensor in result.graph.initializer} | {"v"}
    assert not [n for n in result.graph.node if n.op_type != "Cast" and weights >= {*n.input}]
    assert reason in reasons(report)[0]


def test_layers_that_share_a_weight_make_the_same_merge():
    model, feeds = two_uses("a = MatMul(x, w) y = Mul(a, s) b = MatMul(r, w) z = Mul(b, s)")
    result, report = checked(model, feeds)
    assert kinds(result) == ["Relu", "MatMul", "MatMul"]
    assert len(result.graph.initializer) == 1
    assert not report.declined


def test_a_weight_whose_external_data_is_not_loaded_is_not_merged(tmp_path):
    onnx.save(conv_norm(channels=128)[0], tmp_path / "model.onnx", save_as_external_data=True)
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    assert kinds(simplify(model)) == ["Conv", "BatchNormalization"]


def test_quantized_weights_and_their_nodes_stay():
    model = parse(
        """g (float[n, 4] x) => (float[n, 4] y, float[n, 4] z) <float step = {0.1}> {
            w = DequantizeLinear(q, step)
            a = MatMul(x, w) y = Mul(a, scale)
            r = Relu(x) b = MatMul(r, w) z = Add(b, scale)
        }""",
        q=np.arange(16, dtype="int8").reshape(4, 4),
        scale=normal(4),
    )
    result, report = checked(model, {"x": normal(2, 4)}, tolerance=0)
    assert operators(result) == operators(model)
    assert reasons(report) == [
        "merge_scale: an operand is quantized",
        "matmul_to_gemm: an operand is quantized",
    ]


@pytest.mark.parametrize(("dtype", "products"), [("float32", 1), ("float16", 3)])
def test_lora_is_merged_unless_the_update_would_be_lost(dtype, products):
    kind = TYPES[dtype]
    model = parse(
        f"""g ({kind}[n, m, 8] x) => ({kind}[n, m, 8] y) {{
            p = MatMul(x, w) base = Add(p, bias)
            d = Dropout(x) down = MatMul(d, a) up = MatMul(down, b) update = Mul(up, scale)
            y = Add(base, update)
        }}""",
        w=normal(8, 8, dtype=dtype),
        bias=normal(8, dtype=dtype),
        a=normal(8, 2, dtype=dtype),
        b=normal(2, 8, dtype=dtype),
        scale=np.array(2, dtype),
    )
    result, report = checked(model, {"x": normal(2, 3, 8, dtype=dtype)}, tolerance=2e-3)
    assert operators(result)["MatMul"] == products
    lost = ["merge_lora: float16 weights would lose most of the update"]
    assert reasons(report) == (lost if products > 1 else [])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("s = Div(x, a) t = Mul(s, b) y = Floor(t)", "rounded or compared next"),
        ("r = Reciprocal(x) t = Mul(x, r) y = Floor(t)", "rounded or compared next"),
        (
            "s = Div(x, a) t = Mul(s, b) u = ReduceMax(t) v = Floor(u) y = Add(x, v)",
            "rounded",
        ),
        (
            "s = Div(x, a) t = Mul(s, b) u = Slice(t, first, second) y = Resize(x, , u)",
            "rounded",
        ),
        ("s = Add(x, magic) y = Sub(s, magic)", "the constants cancel"),
        ("s = Add(x, a) t = Add(s, tiny) y = Log(t)", "absorb the second"),
        ("s = MatMul(x, ones) t = Div(s, b) y = Floor(t)", "rounded or compared next"),
        ("s = Mul(x, huge) y = Mul(s, huge)", "overflow"),
    ],
)
def test_arithmetic_stays_where_its_rounding_matters(text, reason):
    numbers = {"a": 3, "b": 7, "magic": 3 * 2**22, "huge": 1e30, "tiny": 1e-8}
    numbers["ones"] = np.ones((4, 4))
    constants = {name: np.float32(number) for name, number in numbers.items()}
    constants |= {"first": np.array([0]), "second": np.array([1])}
    model = parse(f"g (float[4] x) => (float[4] y) {{ {text} }}", **constants)
    result, report = checked(model)
    assert kinds(result) == kinds(model)
    assert reason in reasons(report)[0]


@pytest.mark.parametrize(
    ("text", "body"),
    [
        ("s = Div(x, a) t = Mul(s, b) y = local.f(t, a, b)", "y = Floor(x)"),
        (
            "t = local.f(x, a, b) y = Floor(t)",
            "c = Constant<value_float = 49.0>() s = Div(x, c)"
            " d = Constant<value_float = 7.0>() y = Mul(s, d)",
        ),
    ],
)
def test_a_step_is_found_across_a_function(text, body):
    model = parse(
        f"""g (float[200] x) => (float[200] y) <float a = {{49}}, float b = {{7}}> {{ {text} }}
        <domain: "local", opset_import: ["" : 18]> f (x, a, b) => (y) {{ {body} }}""",
        domains=["local"],
    )
    checked(model, {"x": np.arange(200, dtype="float32") * 7}, tolerance=0)


def test_a_half_precision_sum_keeps_its_smaller_term():
    text = "g (float16[2] x) => (float16[2] y) { s = Sub(x, a) y = Add(s, b) }"
    model = parse(text, a=np.float16(500), b=np.float16(0.6))
    checked(model, {"x": np.array([500, 501], "float16")}, tolerance=0)


@pytest.mark.parametrize(("lead", "gemms"), [("2, 3", 3), ("n, 3", 3), ("n, m", 0)])
def test_gemm_is_used_above_rank_2_where_it_saves_nodes(lead, gemms):
    layers = " ".join(
        f"p{n} = MatMul(h{n}, w) s{n} = Add(p{n}, b) h{n + 1} = Tanh(s{n})" for n in range(3)
    )
    header = f"g (float[{lead}, 4] h0) => (float[{lead}, 4] h3)"
    model = parse(f"{header} {{ {layers} }}", w=normal(4, 4), b=normal(4))
    result, _ = checked(model, {"h0": normal(2, 3, 4)})
    assert operators(result)["Gemm"] == gemms
    assert len(kinds(result)) == (8 if gemms else 9)


def test_gemm_is_not_used_where_it_would_add_reshapes():
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { p = MatMul(x, w) y = Add(p, b) }"
    assert kinds(checked(parse(text, w=normal(4, 4), b=normal(4)))[0]) == ["MatMul", "Add"]


def test_merged_weights_are_never_whole_in_memory(tmp_path):
    model, feeds = conv_norm(channels=1000)
    onnx.save(model, path := tmp_path / "model.onnx")
    simplify_file(path, tmp_path / "out.onnx", dry_run=True)  # This imports all that is needed.
    tracemalloc.start()
    try:
        simplify_file(path, tmp_path / "out.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    np.testing.assert_allclose(run(tmp_path / "out.onnx", **feeds), run(model, **feeds), atol=1e-3)


def test_a_norm_over_an_axis_that_may_be_empty_stays_expanded():
    text = """g (float[n, m] x, float[m] w) => (float[n, m] y) <float epsilon = {1e-5}> {
        mean = ReduceMean<axes = [-1]>(x) d = Sub(x, mean)
        squares = Mul(d, d) variance = ReduceMean<axes = [-1]>(squares)
        padded = Add(variance, epsilon) deviation = Sqrt(padded) q = Div(d, deviation) y = Mul(q, w)
    }"""
    checked(parse(text, opset=17), {"x": normal(0, 0), "w": normal(0)})


@pytest.mark.parametrize(
    ("window", "fill"),
    [("Conv(p, w)", 0), ("AveragePool(p)", 0), ("MaxPool(p)", -np.inf)],
)
@pytest.mark.parametrize("length", ["m", "3"])
def test_a_pool_takes_in_no_pad_of_an_axis_that_may_be_empty(window, fill, length):
    model = parse(
        f"""g (float[n, 1, {length}] x) => (float[n, 1, ?] y) {{
            p = Pad(x, pads, fill) y = {window.replace("(", "<kernel_shape = [2]>(")}
        }}""",
        pads=np.array([0, 0, 1] * 2),
        fill=np.float32(fill),
        w=normal(1, 1, 2),
    )
    all_feeds = [{"x": normal(2, 1, size)} for size in ((3, 0) if length == "m" else (3,))]
    result, _ = checked(model, *all_feeds)
    assert ("Pad" in kinds(result)) == (length == "m" and "Pool" in window)


@pytest.mark.parametrize("first", ["x, low", "low, x"])
@pytest.mark.parametrize("second", ["t, high", "high, t"])
def test_max_and_min_become_a_clip_in_either_order(first, second):
    text = f"g (float[n] x) => (float[n] y) {{ t = Max({first}) y = Min({second}) }}"
    model = parse(text, low=np.float32(-0.5), high=np.float32(0.25))
    assert kinds(checked(model, {"x": normal(20)}, tolerance=0)[0]) == ["Clip"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("s = Div(x, c)", ["Conv"]),
        ("e = Erf(x) a = Add(e, one) m = Mul(x, a) s = Mul(m, half)", None),
    ],
)
def test_a_scale_goes_into_the_next_convolution_unless_it_ends_a_gelu(text, left):
    header = "g (float[n, 2, 3] x) => (float[n, 4, 3] y) <float one = {1}, float half = {0.5}>"
    model = parse(f"{header} {{ {text} y = Conv(s, w) }}", w=normal(4, 2, 1), c=normal(2, 1))
    assert kinds(checked(model, {"x": normal(2, 2, 3)})[0]) == (left or kinds(model))


def test_an_expanded_norm_does_not_keep_its_neighbours_from_gemm():
    layers = " ".join(
        f"p{n} = MatMul(h{n}, w) s{n} = Add(p{n}, b) "
        f"m{n} = ReduceMean(s{n}, last) h{n + 1} = Sub(s{n}, m{n})"
        for n in range(3)
    )
    text = f"g (float[n, 3, 4] h0) => (float[n, 3, 4] h3) {{ {layers} }}"
    model = parse(text, w=normal(4, 4), b=normal(1, 1, 4), last=np.array([-1]))
    result, _ = checked(model, {"h0": normal(2, 3, 4)})
    assert operators(result)["Gemm"] == 3


@pytest.mark.parametrize("channels", [2, 8, 24, 64])
@pytest.mark.parametrize(
    "step",
    [
        "c{n} = Conv(h{n}, shared) t{n} = Mul(c{n}, s{n})",
        "c{n} = Conv(h{n}, w{n}, bias) t{n} = Mul(c{n}, s{n})",
        "c{n} = Conv(h{n}, w{n}) t{n} = Add(c{n}, s{n})",
        "c{n} = Mul(h{n}, shared) t{n} = Mul(c{n}, s{n})",
    ],
)
def test_small_shared_constants_are_merged_as_far_as_the_fold_stores_them(step, channels):
    text = " ".join(step.format(n=n) + f" h{n + 1} = Tanh(t{n})" for n in range(12))
    weight = normal(channels, channels, 1) / channels
    arrays = {"shared": weight, "bias": normal(channels)}
    for n in range(12):
        arrays |= {f"w{n}": weight + n / 64, f"s{n}": np.float32(0.5 + n / 64)}
    used = {name: array for name, array in arrays.items() if name in re.findall(r"\w+", text)}
    header = f"g (float[n, {channels}, 1] h0) => (float[n, {channels}, 1] h12)"
    model = parse(f"{header} {{ {text} }}", **used)
    result, report = checked(model, {"h0": normal(channels, channels, 1)}, tolerance=1e-4)
    stored = {tensor.name for tensor in result.graph.initializer}
    assert not [node for node in result.graph.node if stored >= {*node.input}]
    assert len(kinds(result)) == 24 + len(report.declined)
    assert channels > 2 or not report.declined


@pytest.mark.parametrize(
    "text",
    [
        "a = Mul(x, x) b = Identity(a) c = Neg(b) d = Neg(c) y = Div(d, x)",
        "a = Mul(x, x) b = Transpose(a) c = Transpose(b) d = Transpose(c) y = Sin(d)",
        "a = Sin(x) b = Transpose(a) c = Exp(b) s = Shape(b) y = Reshape(c, s)",
        "a = Sin(x) b = Cast<to = 1>(a) c = Cast<to = 10>(b) y = Exp(c)",
    ],
)
def test_exact_keeps_the_nodes_by_which_a_runtime_rounds_float16(text):
    model = parse(f"g (float16[n, n] x) => (float16[n, n] y) {{ {text} }}")
    result, _ = checked(model, {"x": normal(20, 20, dtype="float16")}, tolerance=0, exact=True)
    assert kinds(result) == kinds(model)
    assert len(kinds(simplify(model))) < len(kinds(model))
