"""A fold changes a result by no more than rounding, and ordinary arithmetic still folds."""

import random

import numpy as np
import pytest

from fastfx.onnx import fold
from tests.onnx.helpers import needs_recent_runtime, operators, parse, report_of, run, seeds

TYPES = {"float16": np.float16, "float": np.float32}


def model_of(kind, body, w, last="Mul(x, v)", **others):
    constants = {name: np.array(value, TYPES[kind]) for name, value in {"w": w, **others}.items()}
    return parse(f"g ({kind}[1] x) => ({kind}[] y) {{ {body} y = {last} }}", **constants)


def checked_operators(kind, body, w, last="Mul(x, v)", **others):
    """Fold, compare with onnxruntime, and return the operators that stay beside the last."""
    model = model_of(kind, body, w, last, **others)
    folded, x = fold(model), np.ones(1, TYPES[kind])
    (ours,), (theirs,) = run(folded, x=x), run(model, x=x)
    np.testing.assert_allclose(ours, theirs, rtol=4e-3, atol=1e-3 * np.median(abs(theirs)))
    return [node.op_type for node in folded.graph.node][:-1]


@pytest.mark.parametrize(
    ("body", "w", "left"),
    [
        ("a = Mul(w, w) v = Sqrt(a)", [300, 1], "Mul Sqrt"),
        ("a = Mul(w, w) b = Sqrt(a) v = Div(w, b)", [1e-4, 1], "Mul Sqrt Div"),
        ("n = Neg(w) a = Exp(n) v = Log(a)", [-12], "Exp Log"),
        ("a = Add(w, large) v = Sub(a, large)", [0.3], "Add Sub"),
        ("a = Mul(w, w) t = Transpose(a) v = Div(t, large)", [[300]], "Mul Transpose Div"),
        ("a = Div(w, large) b = Mul(a, large) v = Floor(b)", range(1, 99), "Div Mul Floor"),
    ],
)
def test_a_float16_chain_that_depends_on_the_width_between_nodes_stays(body, w, left):
    assert checked_operators("float16", body, w, large=1000) == left.split()


@pytest.mark.parametrize(
    ("w", "last"), [([300], "Div(x, v)"), ([300], "Sub(v, x)"), ([1e-4], "Div(x, v)")]
)
def test_an_overflow_or_underflow_is_not_stored_for_a_node_that_would_undo_it(w, last):
    model = model_of("float16", "v = Mul(w, w)", w, last)
    assert operators(fold(model))["Mul"] == 1


@pytest.mark.parametrize(
    "step",
    [
        "v = Floor(e)",
        "v = Ceil(e)",
        "h = Add(e, half) v = Round(h)",
        "i = Cast<to = 7>(e) v = Cast<to = 1>(i)",
        "c = GreaterOrEqual(e, exact) v = Where(c, w, half)",
        "c = Equal(e, exact) v = Cast<to = 1>(c)",
        "d = Sub(e, exact) v = Sign(d)",
        "v = Mod<fmod = 1>(e, half)",
        "j = Concat<axis = 0>(exact, e) i = ArgMax(j) v = Cast<to = 1>(i)",
        "z = Mul(w, zero) l = Log(z) j = Concat<axis = 0>(l, e) m = Max(j, j) i = Cast<to = 7>(m) "
        "k = Cast<to = 1>(i) v = Relu(k)",
    ],
)
def test_a_step_at_its_edge_stays_with_all_that_is_rounded_before_it(step):
    body = f"n = Abs(w) a = Log(n) e = Div(a, ln2) {step}"
    constants = {"ln2": np.log(2), "half": 0.5, "zero": 0, "exact": [13] * 16}
    left = checked_operators("float", body, [8192] * 16, **constants)
    assert left[:2] == ["Log", "Div"]


def test_a_branch_is_not_decided_at_an_edge():
    body = """a = Log(w) e = Div(a, ln2) c = Less(e, exact) v = If(c) <
        then_branch = t () => (float[] p) { p = Neg(x) },
        else_branch = f () => (float[] q) { q = Abs(x) }>"""
    assert "If" in checked_operators("float", body, [8192], ln2=np.log(2), exact=13)


def test_the_logarithm_of_a_function_near_zero_stays():
    assert checked_operators("float", "a = Sigmoid(w) v = Log(a)", [-15]) == ["Sigmoid", "Log"]


@pytest.mark.parametrize(
    ("kind", "body", "w"),
    [
        ("float", "a = Log(w) v = Floor(a)", [5, 100, 8000]),
        ("float", "a = ReduceSum(w) i = Cast<to = 7>(a) v = Cast<to = 1>(i)", [1, 0, 1, 1]),
        ("float", "a = Pow(w, half) v = Floor(a)", np.arange(200) ** 2),
        ("float", "a = Div(w, half) v = Floor(a)", [1, 2, 3]),
        ("float", "a = Log(w) b = Min(a, half) e = Equal(b, half) v = Cast<to = 1>(e)", [9]),
        ("float", "f = Pow(half, half) a = Mul(w, f) v = Sin(a)", np.arange(256)),
        ("float", "n = ReduceL2(w) v = Div(w, n)", np.linspace(-1, 1, 99)),
        (
            "float16",
            "a = Add(w, half) b = Sqrt(a) c = Div(w, b) v = Sub(c, half)",
            np.arange(99) / 9,
        ),
        ("float16", "v = Mul(w, half)", [6e-8, 1, 2]),
    ],
)
def test_rounding_alone_stops_no_fold(kind, body, w):
    assert not checked_operators(kind, body, w, half=0.5)


def test_an_unused_chain_goes_although_it_ends_at_an_edge():
    body = "a = Log(w) e = Div(a, ln2) unused = Floor(e) v = Neg(w)"
    assert not checked_operators("float", body, [8192], ln2=np.log(2))


def test_the_report_names_the_step(tmp_path):
    model = model_of("float", "a = Log(w) e = Div(a, ln2) v = Floor(e)", [8192], ln2=np.log(2))
    (entry,) = report_of(model, tmp_path).skipped
    assert entry["operator"] == "Log"
    assert "Floor 'v'" in entry["reason"]


def test_a_product_that_overflows_on_the_way_stays():
    assert checked_operators("float", "v = ReduceProd(w)", [1e14] * 3 + [1e-14] * 3) == [
        "ReduceProd"
    ]


UNARY = [
    "Abs",
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Log",
    "Neg",
    "Reciprocal",
    "Round",
    "Sigmoid",
]
UNARY += ["Sign", "Sin", "Softplus", "Sqrt", "Tanh", "ReduceSum", "ReduceMean", "ReduceL2"]
BINARY = ["Add", "Div", "Div", "Max", "Mul", "Mul", "Pow", "Sub"]
NUMBERS = [1e-4, 0.01, 0.1, 0.5, 1, 2, 3, 8, 10, 20, 300, 1000, 8192, -1, -15]


@needs_recent_runtime
@pytest.mark.parametrize("batch", seeds(4))
@pytest.mark.parametrize("kind", TYPES)
def test_random_chains_agree_with_onnxruntime(kind, batch):
    folded_whole = 0
    for seed in range(50):
        draw, names, nodes = random.Random(f"{kind} {batch} {seed}"), ["w", "u"], []
        for name in [*"abcde"[: draw.randint(1, 5)], "v"]:
            op_type = draw.choice(UNARY + BINARY * 2)
            inputs = [names[-1], draw.choice(names)][: 1 + (op_type in BINARY)]
            nodes.append(f"{name} = {op_type}({', '.join(draw.sample(inputs, len(inputs)))})")
            names.append(name)
        w, u = ([draw.choice(NUMBERS)] * 9 for _ in range(2))
        model, x = model_of(kind, " ".join(nodes), w, u=u), np.ones(1, TYPES[kind])
        folded = fold(model)
        (ours,), (theirs,) = run(folded, x=x), run(model, x=x)
        if np.isnan(theirs).any():  # onnxruntime's float16 and float32 kernels differ on NaN.
            continue
        tiniest = 1e-6 if kind == "float" else 1e-4
        np.testing.assert_allclose(ours, theirs, 2e-2, tiniest, err_msg=f"{nodes} {w[0]} {u[0]}")
        folded_whole += len(folded.graph.node) == 1
    assert folded_whole > 20
