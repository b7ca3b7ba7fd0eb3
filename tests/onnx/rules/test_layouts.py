"""What the rules on shapes and layouts leave. `test_properties` judges their results at large."""

import pytest
from onnx import numpy_helper

from tests.onnx.helpers import needs_recent_runtime, parse
from tests.onnx.rules.helpers import checked, kinds, normal

SIZES = "n = Shape<end = 1>(x) m = Shape<start = 1, end = 2>(x)"


def numbers(**lists):
    """Return Constant nodes that hold lists of integers."""
    return " ".join(f"{name} = Constant<value_ints = {items}>()" for name, items in lists.items())


def reshaped(parts, rank, shapes):
    """Simplify a Reshape of a [n, m, 8] to some sizes, and check it on some shapes."""
    model = parse(f"""g (float[n, m, 8] x) => (float[{", ".join("?" * rank)}] y) {{
        {SIZES} {numbers(two=[2], four=[4], rest=[-1])} twice = Mul(m, two)
        target = Concat<axis = 0>({parts})
        y = Reshape<allowzero = {int("rest" not in parts)}>(x, target)
    }}""")
    return checked(model, *({"x": normal(*shape, 8)} for shape in shapes), exact=True)[0]


@pytest.mark.parametrize(
    ("parts", "target", "shapes"),
    [
        ("n, m, two, four", [0, 0, 2, 4], [(2, 3), (0, 3), (2, 0)]),
        ("n, rest, four", [0, -1, 4], [(2, 3), (2, 0)]),
    ],
)
def test_a_computed_target_becomes_a_constant(parts, target, shapes):
    result = reshaped(parts, len(target), shapes)
    assert kinds(result) == ["Reshape"]
    assert numpy_helper.to_array(result.graph.initializer[0]).tolist() == target


def test_a_target_stays_computed_where_an_empty_batch_would_leave_minus_one_undefined():
    assert "Concat" in kinds(reshaped("n, twice, four", 3, [(2, 3), (0, 3)]))


@needs_recent_runtime
def test_an_empty_batch_still_runs_where_allowzero_let_it():
    model = parse(f"""g (float[n, m, 8] x) => (float[n, ?] y) {{
        {SIZES} {numbers(rest=[-1], four=[4])} target = Concat<axis = 0>(n, rest, four)
        r = Reshape<allowzero = 1>(x, target) y = ReduceSum<keepdims = 0>(r, rest)
    }}""")
    checked(model, {"x": normal(2, 3, 8)}, {"x": normal(0, 3, 8)}, exact=True)


def test_nodes_that_return_their_input_all_go():
    model = parse(f"""g (float[2, 3] x) => (float[2, 3] y) {{
        {numbers(pads=[0] * 4, shape=[2, 3])}
        a = Identity(x) b = Cast<to = 1>(a) c = Pad(b, pads) d = Reshape(c, shape)
        e = Expand(d, shape) f = Concat<axis = 0>(e) h, mask = Dropout(f) y = Relu(h)
    }}""")
    assert kinds(checked(model, {"x": normal(2, 3)}, exact=True)[0]) == ["Relu"]


@pytest.mark.parametrize(
    "text",
    [
        "g (float[3] x) => (float[3] y, bool[3] mask) { y, mask = Dropout(x) }",
        "g (float[3] x, bool training) => (float[3] y) { y = Dropout(x, , training) }",
    ],
)
def test_dropout_stays_if_it_may_train_or_its_mask_is_used(text):
    assert kinds(checked(parse(text))[0]) == ["Dropout"]


def test_an_input_that_is_an_output_keeps_one_identity():
    model = parse("g (float[3] x) => (float[3] y) { a = Neg(x) b = Neg(a) y = Identity(b) }")
    assert kinds(checked(model, {"x": normal(3)})[0]) == ["Identity"]


def test_the_exporters_swap_of_two_axes_becomes_a_transpose():
    model = parse(f"""g (float[n, 4, m, 8] x) => (float[n, 4, 8, m] y) {{
        {numbers(rest=[-1], eight=[8])} lead = Shape<end = 2>(x) m = Shape<start = 2, end = 3>(x)
        flat = Concat<axis = 0>(rest, m, eight) a = Reshape(x, flat)
        b = Transpose<perm = [0, 2, 1]>(a)
        back = Concat<axis = 0>(lead, eight, m) y = Reshape(b, back)
    }}""")
    all_feeds = ({"x": normal(n, 4, m, 8)} for n, m in ((2, 3), (0, 3)))
    assert kinds(checked(model, *all_feeds, exact=True)[0]) == ["Transpose"]


def test_a_size_is_computed_once():
    model = parse(f"""g (float[n, m] x) => (int64[1] y) {{
        {numbers(zero=[0])} one = Constant<value_int = 1>() r = Relu(x)
        a = Shape(x) b = Gather(a, one) c = Unsqueeze(b, zero)
        d = Shape(r) e = Gather(d, one) f = Unsqueeze(e, zero)
        y = Mul(c, f)
    }}""")
    assert kinds(checked(model, {"x": normal(2, 3)}, exact=True)[0]) == ["Shape", "Mul"]


@pytest.mark.parametrize(("other", "inputs", "uses"), [("x", 13, 1), ("h{n}", 2, 0)])
def test_a_chain_of_concats_is_joined_at_once_and_does_not_multiply(other, inputs, uses):
    steps = (f"h{n + 1} = Concat<axis = 0>(h{n}, {other.format(n=n)})" for n in range(12))
    model = parse(f"g (float[n] h0, float[1] x) => (float[?] h12) {{ {' '.join(steps)} }}")
    result, report = checked(model, {"h0": normal(2), "x": normal(1)})
    assert len(result.graph.node[-1].input) == inputs
    assert report.rules.get("concat_chain", 0) == uses


def test_a_product_has_rank_2_whatever_is_known_of_its_operands():
    model = parse(
        f"""g (float[n, 1, 4] x, float[2, 8] h) => (float[2, 8] y) {{
            {numbers(parts=[-1, 2, 4])} s = Squeeze(x) p = Gemm(s, w, b) t = Mul(p, h)
            r = Reshape(t, parts) y = Flatten(r)
        }}""",
        w=normal(4, 8),
        b=normal(8),
    )
    result, _ = checked(model, {"x": normal(2, 1, 4), "h": normal(2, 8)}, exact=True)
    assert kinds(result) == ["Squeeze", "Gemm", "Mul"]
