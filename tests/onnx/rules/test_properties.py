"""Every built-in rule, on random graphs built to tempt it, against onnxruntime.

FASTFX_TEST_SCALE=100 tries a hundred times as many graphs.
"""

from collections import Counter
from functools import cache
from itertools import product

import numpy as np
import onnx
import pytest

from fastfx.onnx.api import transform_model
from fastfx.onnx.rules.catalog import GRAPH_RULES, RULES
from fastfx.onnx.simplifier import Simplifier
from tests.onnx.helpers import needs_recent_runtime, operators, seeds, session
from tests.onnx.rules.sketch import Sketch
from tests.onnx.rules.temptations import TEMPTATIONS

pytestmark = needs_recent_runtime

SEEDS = 16
EXACT_RULES = {rule.name for rule in (*RULES, *GRAPH_RULES) if rule.exact}


def assert_agree(got, want, exact):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if exact or ours.dtype.kind != "f":
            assert ours.tobytes() == theirs.tobytes()
        else:
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * largest)


def simplified(model, exact):
    """Return the result and the outcome, with no file in between."""
    outcomes = []

    def transform(*arguments):
        outcomes.append(Simplifier((), exact, ())(*arguments))
        return outcomes[0]

    return transform_model(transform, model), outcomes[0]


def check_graph(temptation, seed):
    """Simplify one graph, exactly or not, and return the uses of each rule."""
    sketch = Sketch(f"{temptation.__name__} {seed}")
    model = sketch.model(temptation(sketch))
    if model is None:
        return Counter()
    exact = seed % 4 == 3
    result, outcome = simplified(model, exact)
    # Only `layout_chain` goes further without `exact`, so the others answer for each bit anyway.
    keeps_bits = exact or outcome.rules.keys() <= EXACT_RULES - {"layout_chain"}
    try:
        assert not outcome.notes
        onnx.checker.check_model(result, full_check=True)
        assert result.opset_import == model.opset_import
        assert operators(result).total() <= operators(model).total()
        loaded = session(result)
        for feeds, want in sketch.runs:
            assert_agree(loaded.run(None, feeds), want, keeps_bits)
    except Exception as error:
        texts = "\n".join(map(onnx.printer.to_text, (model, result)))
        raise AssertionError(f"seed {seed}, {outcome.rules}:\n{texts}") from error
    return Counter(outcome.rules)


@cache
def uses_in(temptation):
    return sum((check_graph(temptation, seed) for seed in seeds(SEEDS)), Counter())


@pytest.mark.parametrize("temptation", TEMPTATIONS)
def test_outputs_are_unchanged(temptation):
    assert uses_in(temptation)


def test_every_rule_is_tempted():
    used = sum(map(uses_in, TEMPTATIONS), Counter())
    names = {rule.name for rule in (*RULES, *GRAPH_RULES)}
    # Which graphs run depends on onnxruntime's version, so a rule may need a few more of them.
    for seed, temptation in product(range(SEEDS, 4 * SEEDS), TEMPTATIONS):
        if names - set(used):
            used += check_graph(temptation, seed)
    assert names == set(used)
