"""The built-in rules, in the order in which they are tried at a node."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fastfx.onnx.rules import (
    arithmetic,
    broadcasts,
    fusions,
    gathers,
    layers,
    no_ops,
    pads,
    products,
    reductions,
    scatters,
    sequences,
    slices,
    transposes,
    views,
)
from fastfx.onnx.rules.equal_sizes import equal_sizes
from fastfx.onnx.rules.language import OnnxLanguage
from fastfx.onnx.rules.rows import flatten_rows

RULES = (
    *no_ops.RULES,
    *views.RULES,
    *reductions.RULES,
    *transposes.RULES,
    *slices.RULES,
    *sequences.RULES,
    *gathers.RULES,
    *scatters.RULES,
    *broadcasts.RULES,
    *pads.RULES,
    *fusions.RULES,
    *arithmetic.RULES,
    *layers.RULES,
    *products.RULES,
)


class GraphRule(NamedTuple):
    """A rewrite that looks at more of the graph than a pattern can.

    Attributes:
        run: Rewrites, and returns how often.
        waits: It counts nodes, and so runs only once all other rules are done.
    """

    name: str
    exact: bool
    run: Callable[[OnnxLanguage], int]
    waits: bool


GRAPH_RULES = (
    GraphRule("equal_sizes", exact=True, run=equal_sizes, waits=False),
    GraphRule("flatten_rows", exact=False, run=flatten_rows, waits=True),
)
