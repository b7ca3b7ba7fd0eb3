"""Sizes are followed through a model by name, for every input that it runs on."""

from itertools import product

import numpy as np
import pytest

from fastfx.onnx.io.loading import load_bytes
from fastfx.onnx.model.building import Builder
from fastfx.onnx.shapes.inference import Inference
from tests.onnx.helpers import RUNTIME_ERRORS, needs_recent_runtime, parse, ramp
from tests.onnx.kernels.oracle import session
from tests.onnx.shapes.oracle import check_outputs

NUMBERS = {"zero": 0, "one": 1, "two": 2, "last": -1, "back": -2, "end": 2**63 - 1, "far": -(2**63)}
CONSTANTS = {name: np.int64([value]) for name, value in NUMBERS.items()}
SMALL_SIZES = list(product(range(4), repeat=2))
SIZES = "n = Shape<end = 1>(x) m = Shape<start = 1, end = 2>(x) minus = Neg(m)"


def model_of(body, outputs="float[] y", functions=""):
    text = f"g (float[N, M, 4] x, bool flag) => ({outputs}) {{ {SIZES} {body} }} {functions}"
    return parse(text, domains=["local"], **CONSTANTS)


def check_every_size(model, sizes=SMALL_SIZES, flags=(True,)):
    """Check the facts of the outputs on all small inputs that onnxruntime accepts."""
    runner, runs = session(model), 0
    for (n, m), flag in product(sizes, flags):
        feeds = {"x": ramp(n, m, 4), "flag": np.array(flag)}
        try:
            results = runner.run(None, feeds)
        except RUNTIME_ERRORS:
            continue
        check_outputs(model, feeds, results)
        runs += 1
    return runs


def shape_of(model):
    """Return the first output's shape as text, in which a symbol with no name is a `?`."""
    loaded = load_bytes(model.SerializeToString())
    shape = Inference(loaded)[loaded.main.end.args[0]].shape
    return shape and " ".join("?" if "?" in str(s) else str(s).replace(" ", "") for s in shape)


@needs_recent_runtime
@pytest.mark.parametrize("allowzero", [0, 1])
def test_reshape_is_right_for_empty_tensors(allowzero):
    # With allowzero, the spec leaves open what -1 is beside a 0. For one empty axis, it is known.
    sizes = SMALL_SIZES[allowzero:]
    runs = 0
    for target in product(["n", "m", "zero", "last", "two"], repeat=3):
        if target.count("last") < 2 and not (allowzero and {"zero", "last"} <= set(target)):
            joined = f"t = Concat<axis = 0>({', '.join(target)})"
            runs += check_every_size(
                model_of(f"{joined} y = Reshape<allowzero = {allowzero}>(x, t)"), sizes
            )
    assert runs > 250


@needs_recent_runtime
@pytest.mark.parametrize("step", ["one", "two", "last", "back"])
def test_slice_is_right_for_every_length(step):
    for start, end in product([*NUMBERS, "m", "minus"], repeat=2):
        model = model_of(f"y = Slice(x, {start}, {end}, zero, {step})")
        assert check_every_size(model, list(product(range(4), (0, 2))))


def loop(carried, trips="two"):
    return f"""y, all = Loop({trips}, "", x) <body = b (int64 i, bool c, float[] v)
        => (bool d, float[] w, float[] each) {{ d = Identity(c) w = {carried} each = Neg(x) }}>"""


def branches(a, b):
    return f"""y = If(flag) <then_branch = t () => (float[] a) {{ a = {a} }},
        else_branch = e () => (float[] b) {{ b = {b} }}>"""


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Concat<axis = 1>(x, x)", "N 2*M 4"),
        ("y = Flatten<axis = 2>(x)", "N*M 4"),
        ("t = Concat<axis = 0>(zero, zero, last, two) y = Reshape(x, t)", "N M 2 2"),
        ("s = Add(n, m) p = Mul(s, two) y = ConstantOfShape(p)", "2*N+2*M"),
        ("y = Slice(x, zero, end, one)", "N M 4"),
        ("y = Slice(x, zero, m, one)", "N M 4"),
        ("f = Cast<to = 1>(m) k = Squeeze(f) a = CastLike(zero, x) b = CastLike(one, x) "
         "c = Squeeze(a) d = Squeeze(b) y = Range(c, k, d)", "M"),
        ("s = Shape(x) t = Concat<axis = 0>(n, last, last) e = Equal(t, last) "
         "w = Where(e, one, t) y = Expand(x, w)", "N M 4"),
        ("p = SplitToSequence<axis = 2>(x, halves) y = SequenceAt(p, first)", "N M 2"),
        ("y = local.twice<along = 1>(x)", "N 2*M 4"),
        (branches("Neg(x)", "Concat<axis = 0>(x, x)"), "? M 4"),
        (branches("Neg(x)", "Flatten(x)"), None),
        (loop("Add(v, x)"), "N M 4"),
        (loop("Concat<axis = 1>(v, x)"), "N ? 4"),
        (loop("Transpose<perm = [1, 2, 0]>(v)"), "? ? ?"),
        (loop("Unsqueeze(v, zero)"), None),
        (loop("Neg(v)").replace("y, all", "all, y"), "? N M 4"),
        (loop("Neg(v)", trips="n").replace("y, all", "all, y"), None),
        ("""t = Transpose<perm = [2, 0, 1]>(x) sum, y = Scan(x, t) <num_scan_inputs = 1,
            body = b (float[] v, float[] row) => (float[] w, float[] r) { w = Neg(v) r = Neg(row) }>
         """, "4 N M"),
    ],
)  # fmt: skip
def test_named_dimensions_are_followed(body, shape):
    twice = """<domain: "local", opset_import: ["" : 18]>
        twice <along> (v) => (out) { out = Concat<axis: int = @along>(v, v) }"""
    scalars = "halves = Constant<value_int = 2>() first = Constant<value_int = 0>()"
    model = model_of(f"{scalars} {body}", functions=twice)
    assert check_every_size(model, flags=(True, False))
    assert shape_of(model) == shape


def test_a_node_that_is_added_later_has_facts():
    model = load_bytes(model_of("y = Neg(x)").SerializeToString())
    inference, (y,) = Inference(model), model.main.end.args
    batch, length, _ = inference[y].shape
    builder = Builder(model, before=model.main.end)
    shape = builder.call("Shape", [builder.call("Flatten", [y])])
    assert inference[shape].sizes() == [batch, 4 * length]


def test_a_chain_deeper_than_the_interpreter_recurses_is_inferred():
    steps = "".join(f"v{i + 1} = Neg(v{i}) k{i + 1} = Neg(k{i}) " for i in range(3000))
    body = f"v0 = Neg(x) k0 = Abs(two) {steps} y = Slice(v3000, zero, k3000, two)"
    assert shape_of(model_of(body)) == "N M 2"
