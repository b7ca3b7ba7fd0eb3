"""Sequences and optionals, in seeded models: constant ones fold, and others have known shapes."""

import random

import numpy as np
import pytest

from fastfx.onnx import fold
from tests.onnx.helpers import assert_same, checked_fold, operators, parse, ramp, run, seeds
from tests.onnx.shapes.oracle import check_outputs


def sequence_model(seed, source):
    """Split `source`, edit the sequence at random, and take tensors out of it."""
    draw = random.Random(seed)
    axis, keepdims = draw.randint(-2, 1), draw.randint(0, 1)
    split = draw.choice(["", ", two", ", parts"]) if keepdims else ""
    length = {"": 4, ", two": 2, ", parts": 3}[split]
    nodes = [f"s0 = SplitToSequence<axis = {axis}, keepdims = {keepdims}>({source}{split})"]
    for i in range(3):
        position = f"p{i} = Constant<value_int = {draw.randrange(-length, length)}>()"
        where = draw.choice(["", f", p{i}"])
        edit, length = draw.choice(
            [
                (f"SequenceInsert(s{i}, t{i}{where})", length + 1),
                (f"SequenceConstruct(t{i}, t{i})", 2),
                (f"SequenceInsert(empty, t{i})", 1),
                *[(f"SequenceErase(s{i}{where})", length - 1)] * (length > 1),
            ]
        )
        nodes += [position, f"t{i} = SequenceAt(s{i}, p{i})", f"s{i + 1} = {edit}"]
    join = f"axis = {axis}" if keepdims else f"axis = {draw.randint(-2, 1)}, new_axis = 1"
    text = f"""g (float[4, 4] x) => (float[] y, float[] t2, int64 n)
        <int64 two = {{2}}, int64[3] parts = {{1, 0, 3}}> {{ empty = SequenceEmpty()
        {" ".join(nodes)} y = ConcatFromSequence<{join}>(s3) n = SequenceLength(s3) }}"""
    return parse(text, draw.choice([11, 13, 18]), w=ramp(4, 4))


@pytest.mark.parametrize("seed", seeds(40))
def test_sequences_agree_with_onnxruntime(seed):
    feeds = {"x": ramp(4, 4)}
    constant, varying = sequence_model(seed, "w"), sequence_model(seed, "x")
    folded = fold(constant)
    assert not operators(folded)
    assert_same(run(folded, **feeds), run(constant, **feeds))
    known = check_outputs(varying, feeds, run(varying, **feeds))
    assert all(flags is not None and all(flags) for flags in known)
    assert operators(fold(varying))["SequenceLength"] == 0


@pytest.mark.parametrize("opset", [15, 18])
def test_an_optional_of_a_constant_folds(opset):
    text = """g () => (float[2] y, bool has) <float[2] w = {1, 2}> {
        maybe = Optional(w)
        has = OptionalHasElement(maybe)
        y = OptionalGetElement(maybe)
    }"""
    assert not operators(checked_fold(parse(text, opset)))


def test_a_sequence_that_is_needed_when_the_model_runs_stays():
    model = parse(
        """g (int64 i) => (float[1, 3] y)
        { n = Neg(w) s = SplitToSequence(n) y = SequenceAt(s, i) }""",
        w=ramp(2, 3),
    )
    left = operators(checked_fold(model, {"i": np.array(1)}))
    assert left == {"SplitToSequence": 1, "SequenceAt": 1}


def test_equal_sequence_outputs_are_not_merged_where_identity_cannot_copy_one():
    text = """g (float[2] x) => (seq(float[2]) a, seq(float[2]) b)
        { a = SequenceConstruct(x) b = SequenceConstruct(x) }"""
    assert operators(checked_fold(parse(text, 13), {"x": ramp(2)})) == {"SequenceConstruct": 2}


def test_a_large_weight_that_is_split_as_a_sequence_is_replaced_by_its_parts():
    model = parse(
        """g (float[1, 256] x) => (float[1, 128] y)
            <int64 rows = {128}, int64 i = {0}, int64 j = {1}> {
            parts = SplitToSequence(w, rows)
            q = SequenceAt(parts, i) k = SequenceAt(parts, j)
            tq = Transpose(q) tk = Transpose(k)
            a = MatMul(x, tq) b = MatMul(x, tk) y = Add(a, b)
        }""",
        w=ramp(256, 256) % 3,
    )
    folded = checked_fold(model, {"x": ramp(1, 256) % 2})
    assert operators(folded) == {"MatMul": 2, "Add": 1}
    assert folded.ByteSize() <= model.ByteSize()
