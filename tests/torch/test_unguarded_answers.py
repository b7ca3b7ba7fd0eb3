"""What Dynamo and export would answer otherwise than eager code, or bake in unchecked."""

import pytest
import torch
from torch import nn

import fastfx

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "take",
    [lambda s: [each for each in s], lambda s: [*frozenset(s)], lambda s: [s.pop()], list, tuple],  # noqa: C416
)
@torch.no_grad()
def test_a_set_gives_its_items_in_pythons_order(take):
    class Model(nn.Module):
        def forward(self, x):
            sizes = set()
            for size in (5, 1, 3):
                sizes.add(size)
            for size in take(sizes):
                x = x * 2 + size
            return x

    model, x = Model(), torch.ones(2)
    folded = fastfx.fold_constants(model)
    assert [folded(x).tolist() for _ in range(2)] == [model(x).tolist()] * 2


@pytest.mark.parametrize("shapes", [None, [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]])
def test_a_branch_on_the_layout_is_checked(shapes):
    class Model(nn.Module):
        def forward(self, x):
            return x + 1 if x.is_contiguous() else x - 1

    frozen = fastfx.freeze(Model(), (torch.ones(3, 4),), dynamic_shapes=shapes)
    assert frozen(torch.zeros((5, 2) if shapes else (3, 4))).max() == 1
    with pytest.raises(AssertionError, match=r"frozen for .*stride"):
        frozen(torch.zeros(4, 3).t())
