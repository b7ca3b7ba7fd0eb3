"""A random valid model stays valid when it is folded, and gives the same answers.

FASTFX_TEST_SCALE=50 tries thousands.
"""

import numpy as np
import onnx
import pytest

from fastfx.onnx import fold
from tests.onnx.helpers import (
    CHECKER_ERRORS,
    RUNTIME_ERRORS,
    needs_recent_runtime,
    operators,
    seeds,
)
from tests.onnx.kernels.oracle import session
from tests.onnx.random_graphs import random_model
from tests.onnx.shapes.oracle import check_outputs

MODELS_PER_BATCH = 25


def reference_runs(model, all_feeds):
    """Return the feeds on which a model runs, with its results, or nothing if it is not valid."""
    try:
        onnx.checker.check_model(model, full_check=True)
        runner = session(model)
    except (*CHECKER_ERRORS, *RUNTIME_ERRORS):
        return []
    runs = []
    for feeds in all_feeds if model.graph.output else ():
        try:
            runs.append((feeds, runner.run(None, feeds)))
        except RUNTIME_ERRORS:
            continue
    return runs


def check_fold(seed):
    """Return how many nodes a seed's model has before and after, or None if it is not valid."""
    model, all_feeds = random_model(seed)
    if not (runs := reference_runs(model, all_feeds)):
        return None
    folded = fold(model)
    onnx.checker.check_model(folded, full_check=True)
    runner = session(folded)
    for feeds, expected in runs:
        check_outputs(model, feeds, expected)
        for ours, theirs in zip(runner.run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
    return operators(model).total(), operators(folded).total()


@needs_recent_runtime
@pytest.mark.parametrize("batch", seeds(6))
def test_random_models_fold_to_equal_ones(batch):
    counts = []
    for seed in range(batch * MODELS_PER_BATCH, (batch + 1) * MODELS_PER_BATCH):
        try:
            counts += filter(None, [check_fold(seed)])
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    before, after = np.sum(counts, axis=0)
    assert len(counts) > MODELS_PER_BATCH // 2
    assert after < 0.7 * before
