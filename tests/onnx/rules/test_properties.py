"""Every built-in rule, on random graphs built to tempt it, against onnxruntime.

FASTFX_RULE_SEEDS=2000 tries more graphs.
"""

import os
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest

from fastfx.onnx.rules.catalog import GRAPH_RULES, RULES
from tests.onnx.helpers import operators, run
from tests.onnx.rules.helpers import simplified
from tests.onnx.rules.sketch import SIZES, Sketch, try_to_run
from tests.onnx.rules.temptations import TEMPTATIONS

SEEDS = int(os.environ.get("FASTFX_RULE_SEEDS", "40"))


def assert_agree(got, want, exact):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if exact or ours.dtype.kind != "f":
            assert ours.tobytes() == theirs.tobytes()
        else:
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * largest)


def check_graph(temptation, seed):
    """Simplify one graph, exactly and not, and return the uses of each rule."""
    sketch, uses = Sketch(f"{temptation.__name__} {seed}"), Counter()
    model = sketch.model(temptation(sketch))
    if model is None:
        return uses
    is_dynamic = any(isinstance(s, str) for shape, _ in sketch.inputs.values() for s in shape)
    all_feeds = [sketch.feeds(sizes) for sizes in (SIZES if is_dynamic else SIZES[:1])]
    expected = [try_to_run(model, feeds) for feeds in all_feeds]
    for exact in (True, False):
        result, report = simplified(model, exact=exact)
        try:
            assert not report.notes
            onnx.checker.check_model(result, full_check=True)
            assert result.opset_import == model.opset_import
            assert operators(result).total() <= operators(model).total()
            for feeds, want in zip(all_feeds, expected, strict=True):
                if want is not None:
                    assert_agree(run(result, **feeds), want, exact)
        except Exception as error:
            texts = "\n".join(map(onnx.printer.to_text, (model, result)))
            raise AssertionError(f"seed {seed}, {report.rules}:\n{texts}") from error
        uses.update(report.rules)
    return uses


@cache
def uses_in(temptation):
    return sum((check_graph(temptation, seed) for seed in range(SEEDS)), Counter())


@pytest.mark.parametrize("temptation", TEMPTATIONS)
def test_outputs_are_unchanged(temptation):
    assert uses_in(temptation)


def test_every_rule_is_tempted():
    used = sum(map(uses_in, TEMPTATIONS), Counter())
    assert {rule.name for rule in (*RULES, *GRAPH_RULES)} == set(used)
