"""A fold is made only where checking its weights costs less than the work that it saves."""

import pytest
import torch
from torch import fx, nn

import fastfx
from tests.torch.helpers import assert_same, captured, history, model, weight

SIDE = 512
X = torch.ones(SIDE)

pytestmark = pytest.mark.usefixtures("threads")


def build(constant):
    return model(
        lambda self, x: x + constant(self),
        w=weight(SIDE, SIDE),
        v=weight(SIDE, SIDE),
        up=weight(SIDE, 8),
        small=weight(SIDE),
        rows=torch.arange(4),
        table=nn.Embedding(SIDE, SIDE).requires_grad_(False),
    )


def written(m):
    total = m.small * 2
    total.add_(m.w[0])
    return total.exp()


def shared(m):
    total = m.w.sum()
    return total.cos() * total.sin()


TOO_CHEAP = {
    "scaling": lambda m: m.w * 2,
    "sum of two": lambda m: m.w + m.v,
    "cast": lambda m: m.w.double(),
    "lookup": lambda m: m.w[m.rows].exp(),
    "a few rows": lambda m: m.w[:4].exp(),
    "embedding": lambda m: m.table(m.rows),
    "written temporary": written,
    "shared total": shared,
}
WORTHWHILE = {
    "low rank": lambda m: m.w + m.up @ m.up.t() * 0.5,
    "product": lambda m: m.w @ m.v,
    "exponential": lambda m: m.w.exp(),
    "transposition": lambda m: m.w.t().contiguous(),
    "small": lambda m: m.small * 2,
    "view": lambda m: m.w.t(),
    "shape": lambda m: m.small.to(m.w.dtype) * m.w.size(0),
}


@pytest.mark.parametrize("form", ["symbolic", "export"])
@pytest.mark.parametrize("name", TOO_CHEAP)
def test_cheap_work_on_a_large_weight_stays_and_the_weight_is_not_read(name, form):
    original = captured(form, build(TOO_CHEAP[name]), X)
    folded = fastfx.fold_constants(original)
    assert "would cost more than it saves: pass trust_versions=True" in str(folded.report)
    graph = folded.graph
    for large in (each for each in original.parameters() if each.numel() == SIDE * SIDE):
        large.data.add_(1)
    assert folded.graph is graph
    assert_same(history(folded, X), history(original, X))
    trusting = fastfx.fold_constants(original, trust_versions=True, size_limit=1 << 22)
    assert not trusting.report.left


@pytest.mark.parametrize("form", ["symbolic", "export"])
@pytest.mark.parametrize("name", WORTHWHILE)
def test_other_work_folds(name, form):
    original = captured(form, build(WORTHWHILE[name]), X)
    folded = fastfx.fold_constants(original)
    assert folded.report.stored and not folded.report.left
    assert_same(history(folded, X), history(original, X))


def test_each_weight_pays_for_itself():
    original = fx.symbolic_trace(
        model(
            lambda m, x: x @ (m.w * m.scale) @ (m.v @ m.v * m.scale),
            w=weight(SIDE, SIDE),
            v=weight(SIDE, SIDE),
            scale=weight(1),
        )
    )
    report = fastfx.fold_constants(original).report
    assert (report.stored, list(report.left)) == (("mul_1",), ["mul"])
