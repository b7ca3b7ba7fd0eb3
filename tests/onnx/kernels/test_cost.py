"""Estimates come before any allocation, and large weights are not copied needlessly."""

import tracemalloc

import numpy as np
import pytest

from fastfx.onnx.kernels import find

MILLION = 10**6


def i64(*values):
    return np.array(values, np.int64)


def zeros(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


COLUMN, ROW = zeros(MILLION, 1), zeros(1, MILLION)
BLOW_UPS = [
    ("Add", [COLUMN, ROW], {}),
    ("Max", [ROW, ROW, COLUMN], {}),
    ("Where", [zeros(MILLION, 1, dtype=bool), ROW, ROW], {}),
    ("Expand", [zeros(), i64(MILLION, MILLION)], {}),
    ("Tile", [ROW, i64(MILLION, 1)], {}),
    ("ConstantOfShape", [i64(MILLION, MILLION)], {}),
    ("EyeLike", [zeros(MILLION, MILLION)], {}),
    ("Range", [np.array(n) for n in (0, MILLION**2, 2)], {}),
    ("Gather", [ROW, zeros(MILLION, dtype=np.int64)], {}),
    ("GatherND", [ROW, zeros(MILLION, 1, dtype=np.int64)], {}),
    ("Pad", [ROW, i64(MILLION - 1, 0, 0, 0)], {}),
    ("OneHot", [zeros(MILLION, dtype=np.int64), i64(MILLION), zeros(2)], {}),
    ("ReduceSum", [zeros(0, MILLION, MILLION), i64(0)], {}),
    ("Resize", [zeros(1, 1), None, None, i64(MILLION, MILLION)], {}),
    ("MatMul", [COLUMN, ROW], {}),
    ("Gemm", [ROW, ROW], {"transA": 1}),
    ("Einsum", [COLUMN, ROW], {"equation": "ij,jk"}),
    ("Conv", [zeros(1, 1, MILLION), zeros(MILLION, 1, 1)], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), BLOW_UPS)
def test_terabytes_are_foreseen(op_type, inputs, attributes):
    kernel = find(op_type, 21)
    (size, _), peak = peak_bytes(lambda: kernel.estimate(inputs, attributes))
    assert size == 4 * MILLION**2
    assert peak < 100_000


@pytest.mark.parametrize(
    ("op_type", "attributes"), [("MatMul", {}), ("Gemm", {}), ("Einsum", {"equation": "ij,jk->ik"})]
)
def test_work_of_a_product(op_type, attributes):
    estimate = find(op_type, 21).estimate([zeros(2, MILLION), zeros(MILLION, 3)], attributes)
    assert estimate == (24, 6 * MILLION)


@pytest.fixture(scope="module")
def weight():
    return np.random.default_rng(0).random((2048, 2048), np.float32)


@pytest.mark.parametrize(
    ("op_type", "others", "attributes", "copies"),
    [
        ("Transpose", [], {}, 0),
        ("Reshape", [i64(-1)], {}, 0),
        ("Slice", [i64(1), i64(2000)], {}, 0),
        ("Gather", [i64(5)], {"axis": 1}, 0),
        ("ReduceL2", [i64(1)], {}, 0),
        ("ReduceMean", [], {}, 0),
        ("Cast", [], {"to": 10}, 0.5),
        ("Mul", [zeros()], {}, 1),
        ("Tanh", [], {}, 1),
        ("Pow", [zeros()], {}, 1),
        ("LpNormalization", [], {}, 1),
        ("MatMul", [zeros(2048, 16)], {}, 0.5),
    ],
)
def test_memory_on_a_large_weight(weight, op_type, others, attributes, copies):
    kernel = find(op_type, 21)
    _, peak = peak_bytes(lambda: kernel.run([weight, *others], attributes))
    assert peak < (copies + 0.1) * weight.nbytes


def test_product_of_several_tiles(weight):
    a, b, c = weight[:700, :30], weight[:30, :1100], weight[0, :1100]
    (result,) = find("Gemm", 21).run([a, b, c], {"beta": 2.0})
    np.testing.assert_allclose(result, a.astype("f8") @ b + 2 * c, rtol=1e-7)
