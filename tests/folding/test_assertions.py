"""An `assert` in a plain module is checked on each call, and does not keep it from folding."""

import pytest
import torch

import fastfx
from tests.folding.helpers import assert_same, model, weight

INPUTS = [torch.full(shape, fill) for shape in [(4,), (2, 4), (4, 4), (5, 4)] for fill in (-1, 1)]
FOLDING = [
    "x.dim() == 2",
    "x.shape[0] <= 4, 'too long'",
    "x.dim() == 2 and x.size(0) != 2, 'wrong shape'",
    "x.shape == self.w.shape",
    "(x > 0).all()",
    "self.training or len(x) > 2",
]
OTHERS = [
    "x.dim() == 1 or x.shape[0] == 2",
    "not x.dim() == 1",
    "1 < len(x) < 5",
    "(x.dim(), len(x)) == (2, 4)",
    "(x.dim(), len(x)) != (2, 4)",
    "(x.dim(), len(x)) < (2, 4)",
    "2 in (x.dim(), len(x))",
    "any([x.dim() == 1, len(x) == 2])",
    "x.dim() == 1 if len(x) == 4 else len(x) == 2",
    "len(x) < 5, f'{len(x)} rows'",
]


def asserting(condition):
    """pytest rewrites the assertions of this file, so the function is compiled apart."""
    scope = {"__name__": __name__}
    exec(f"def forward(self, x):\n assert {condition}\n return x + self.w[0].exp()", scope)
    return model(scope["forward"], w=weight(4, 4))


def outcome(module, x):
    try:
        return module(x)
    except AssertionError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore:nothing in this")
@pytest.mark.parametrize("condition", FOLDING + OTHERS)
def test_a_call_passes_or_fails_as_the_original_does(condition):
    module = asserting(condition)
    results = [fastfx.fold_constants(module)]
    if condition in FOLDING:
        results.append(fastfx.freeze(module))
        assert all("exp" in result.report.folded for result in results)
    for result in results:
        assert_same([outcome(result, x) for x in INPUTS], [outcome(module, x) for x in INPUTS])
