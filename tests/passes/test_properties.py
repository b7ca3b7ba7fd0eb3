"""Random programs give the same results before and after each pass."""

import functools

import pytest

import fastfx
from fastfx import passes
from tests.passes.programs import NumpyKit, check_pass, in_place

DCE, CSE = passes.eliminate_dead_code, passes.eliminate_common_subexpressions


class TorchKit(NumpyKit):
    def __init__(self):
        self.torch = torch = pytest.importorskip("torch")
        self.graph_class, self.module_class = torch.fx.Graph, torch.fx.GraphModule
        self.wrap, self.unwrap, self.seed = torch.tensor, torch.Tensor.numpy, torch.manual_seed
        self.add, self.negative = torch.add, torch.neg

    def fresh(self, g, a, b):
        torch = self.torch
        return [
            lambda: g.call_function(torch.zeros, (2, 2), {"dtype": torch.float64}),
            lambda: g.call_method("clone", (a,)),
            lambda: g.call_function(torch.ops.aten.maximum.default, (a, b)),
        ]

    def views(self, g, a):
        return [
            lambda: g.call_function(self.torch.ops.aten.t.default, (a,)),
            lambda: g.call_method("contiguous", (a,)),
            lambda: g.call_method("double", (a,)),
        ]

    def writes(self, g, a, b):
        return [
            lambda: g.call_method("copy_", (a, b)),
            lambda: g.call_function(self.torch.ops.aten.sub_.Tensor, (a, b)),
            lambda: g.call_function(self.torch.nn.functional.relu, (a,), {"inplace": True}),
        ]

    def draw(self, g):
        return g.call_function(self.torch.randn, (2, 2), {"dtype": self.torch.float64})

    def halves(self, g, a):
        return g.call_method("chunk", (a, 2))


@pytest.fixture(params=[NumpyKit, TorchKit], ids=["numpy", "torch"])
def kit(request):
    return request.param()


@pytest.fixture
def seeds(kit):
    return range(100 if isinstance(kit, TorchKit) else 300)


def test_dead_code(kit, seeds):
    assert check_pass(kit, in_place(DCE), seeds) > len(seeds)


def test_common_subexpressions(kit, seeds):
    assert check_pass(kit, in_place(CSE), seeds) > len(seeds)


def test_fold_constants(kit, seeds):
    assert check_pass(kit, fastfx.fold_constants, seeds) > len(seeds)


@pytest.mark.parametrize("size_limit", [0, 1 << 20])
def test_freezing_numpy(size_limit):
    freeze = functools.partial(fastfx.freeze, size_limit=size_limit)
    assert check_pass(NumpyKit(), freeze, range(300), copies=True, caller_writes=False) > 300


def test_all_passes_to_a_fixed_point(kit, seeds):
    manager = passes.PassManager([CSE, passes.fold_constants, DCE], max_rounds=5, lint=True)
    assert check_pass(kit, in_place(manager), seeds, caller_writes=False) > len(seeds)
