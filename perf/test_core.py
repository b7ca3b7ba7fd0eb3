"""fastfx.Graph against torch.fx.Graph."""

import copy
from functools import partial

from torch import fx

import fastfx
from perf.graphs import mixed
from perf.setups import on

SIZE = 10_000


def test_build(race):
    stock, ours = (partial(mixed, SIZE, cls) for cls in (fx.Graph, fastfx.Graph))
    race("fastfx.Graph, build", "torch.fx.Graph", lambda: stock, lambda: ours)


def test_deepcopy(race):
    def copying(cls):
        return on(partial(mixed, SIZE, cls), copy.deepcopy)

    race("fastfx.Graph, deepcopy", "torch.fx.Graph", copying(fx.Graph), copying(fastfx.Graph))
