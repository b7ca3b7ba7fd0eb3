"""fastfx.Graph against torch.fx.Graph."""

import copy
from functools import partial

from torch import fx

import fastfx
from perf.graphs import mixed

SIZE = 10_000


def test_build(race):
    stock, ours = (partial(mixed, SIZE, cls) for cls in (fx.Graph, fastfx.Graph))
    race("fastfx.Graph, build", "torch.fx.Graph", lambda: stock, lambda: ours)


def test_deepcopy(race):
    def copying(cls):
        return lambda: partial(copy.deepcopy, mixed(SIZE, cls))

    race("fastfx.Graph, deepcopy", "torch.fx.Graph", copying(fx.Graph), copying(fastfx.Graph))
