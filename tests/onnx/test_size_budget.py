"""Which constants are stored: by default those that the fold pays for, or else up to a limit."""

import numpy as np
import pytest

from fastfx.onnx import fold
from tests.onnx.helpers import checked_fold, operators, parse, ramp, report_of


def filled(*lengths, **weights):
    """A model that adds up the sums of x with some constant vectors."""
    nodes = "".join(
        f"""n{i} = Constant<value_ints = [{length}]>() c{i} = Constant<value_float = {i}.0>()
        e{i} = Expand(c{i}, n{i}) a{i} = Add(v{i}, e{i}) v{i + 1} = ReduceSum(a{i}) """
        for i, length in enumerate(lengths)
    )
    return parse(f"g (float[1] v0) => (float[1] v{len(lengths)}) {{ {nodes} }}", **weights)


def stays(model, **options):
    return operators(checked_fold(model, {"v0": ramp(1)}, **options))["Expand"]


def test_without_anything_freed_the_file_barely_grows():
    model = filled(*range(100, 130), 9, 40)
    assert stays(model) >= 20
    assert fold(model).ByteSize() <= model.ByteSize() + 3072


def test_the_smallest_values_are_stored_first():
    assert stays(filled(50_000, 24, 200, 5000)) == 2


def test_an_unused_weight_pays_for_other_constants():
    assert stays(filled(*range(100, 130), 5000, unused=ramp(10_000))) == 0


def test_the_metadata_of_folded_nodes_pays_for_them():
    model = filled(*range(100, 130))
    for node in model.graph.node:
        node.doc_string = "stack trace " * 50 * (node.op_type == "Expand")
    assert stays(model) == 0
    assert fold(model).ByteSize() <= model.ByteSize()


def test_stripped_metadata_pays_too():
    model = filled(5000)
    model.graph.node[-1].doc_string = "stack trace " * 2000
    assert (stays(model), stays(model, strip_metadata=True)) == (1, 0)


@pytest.mark.parametrize(("limit", "left"), [(0, 3), (400, 2), (19_900, 1), (20_000, 0)])
def test_a_size_limit_holds_for_each_value(limit, left):
    assert stays(filled(100, 1000, 5000), size_limit=limit) == left


def test_a_size_limit_lets_a_tied_weight_be_stored_twice():
    model = parse(
        "g (float[64, 64] x) => (float[64, 64] y) { t = Transpose(w) a = Add(x, w) y = Add(a, t) }",
        w=ramp(64, 64),
    )
    assert operators(fold(model))["Transpose"] == 1
    assert operators(fold(model, size_limit=2 << 20))["Transpose"] == 0


def test_the_report_names_the_limit_that_would_help(tmp_path):
    (entry,) = report_of(filled(5000), tmp_path).skipped
    assert entry["option"] == "--size-limit 20000"
    assert "weights" not in entry["reason"]


def test_a_weight_that_is_replaced_needs_no_budget():
    model = parse("g () => (float[600, 600] y) { y = Neg(w) }", w=np.ones((600, 600), np.float32))
    assert not operators(fold(model, size_limit=0))
