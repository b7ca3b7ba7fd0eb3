"""Classification losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.onnx.kernels.normalization import log_softmax
from fastfx.onnx.kernels.operands import FLOAT, expect
from fastfx.onnx.kernels.precision import refuse_extremes
from fastfx.onnx.kernels.registry import Array, Declined, kernel


@kernel("NegativeLogLikelihoodLoss", 12)
def _negative_log_likelihood(
    x: Array,
    labels: Array,
    weights: Array | None = None,
    /,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    expect(FLOAT, x, weights)
    expect("i", labels)
    counted = labels != ignore_index
    classes = labels[counted]
    if not classes.size or classes.min() < 0:
        raise Declined("no label counts, or one is negative")
    scores = np.moveaxis(x, 1, -1)[counted][np.arange(classes.size), classes]
    refuse_extremes(scores, weights)
    shares = np.ones(classes.size) if weights is None else weights[classes].astype(np.float64)
    losses = np.zeros(labels.shape)
    losses[counted] = -scores * shares
    total = losses.sum()
    return {"none": losses, "sum": total, "mean": total / shares.sum()}[reduction].astype(x.dtype)


@kernel("SoftmaxCrossEntropyLoss", 12)
def _cross_entropy(scores: Array, *targets: Any, **attributes: Any) -> tuple[Array, Array]:
    logarithms = log_softmax(scores, 1)
    return _negative_log_likelihood(logarithms, *targets, **attributes), logarithms
