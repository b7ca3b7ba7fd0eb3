"""What the direct route takes, what it refuses, and that it leaves everything as it was."""

import copy
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import fastfx
from tests.torch.capture.programs import INSIDE, OUTSIDE, define
from tests.torch.helpers import (
    assert_same,
    check_fold,
    history,
    model,
    operators_run,
    saved_and_loaded,
    weight,
)

X = torch.linspace(-1, 1, 16).reshape(4, 4)


def build(forward, **members):
    return model(forward, w=weight(4, 4), **members)


@pytest.mark.parametrize("statement", INSIDE)
def test_listed_code_folds_freezes_and_splits_with_no_call(statement, monkeypatch):
    def make():
        return define([statement], monkeypatch)["m"]

    expected = history(make(), X)
    for fold in (fastfx.fold_constants, fastfx.freeze, fastfx.split_const_subgraphs):
        result = fold(make())
        assert "matmul" in result.report.folded
        assert_same(history(result, X), expected)
    assert_same(history(saved_and_loaded(fastfx.freeze(make())), X), expected)


@pytest.mark.parametrize("statement", OUTSIDE[:-1])
def test_other_code_is_refused_without_being_run(statement, monkeypatch):
    scope = define([statement], monkeypatch)
    before = dict(scope), dict(vars(scope["m"])), torch.get_rng_state().tolist()
    assert "no call has run yet" in fastfx.fold_constants(scope["m"]).report.left["forward"]
    with pytest.raises(fastfx.FastfxError, match="without example inputs, because"):
        fastfx.freeze(scope["m"])
    with pytest.raises(fastfx.FastfxError, match="cannot be split, because"):
        fastfx.split_const_subgraphs(scope["m"])
    assert (scope, vars(scope["m"]), torch.get_rng_state().tolist()) == before
    assert not scope["LOG"] and not scope["noise"].cache_info().currsize


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x if x.dtype is torch.float32 else -x,
        lambda self, x: x if x.dtype in (torch.float32,) else -x,
        lambda self, x: x if x.grad is None else -x,
        lambda self, x: x if isinstance(x + 1, torch.Tensor) else -x,
        lambda self, x: x if isinstance(x, nn.Parameter) else -x,
        lambda self, x: x * next(self.ticks),
        lambda self, x: [x * tick for tick in self.ticks],
        lambda self, x: (self.seen.append(x), x),
        lambda self, x: (x, self.seen),
        lambda self, x: [row for row in x],  # noqa: C416
        lambda self, x: self.missing,
    ],
)
def test_a_refusal_names_its_cause(forward):
    module = build(forward, ticks=iter(range(9)), seen=[])
    with pytest.raises(fastfx.FastfxError, match=r"because it \w+"):
        fastfx.freeze(module)
    assert (next(module.ticks), module.seen) == (0, [])


def test_a_refusal_names_the_innermost_line():
    inner = model(lambda self, x: x if x.sum() > 0 else -x)
    report = fastfx.fold_constants(build(lambda self, x: self.inner(x), inner=inner)).report
    assert report.left["forward"].endswith(f"{__file__}:{inner.forward.__code__.co_firstlineno}")


@torch.no_grad()
def test_each_way_of_calling_has_its_own_trace():
    def forward(self, x, mask=None, *more, gain=1.0, negate=False, **named):
        y = (x["a"] if isinstance(x, dict) else x) + self.w.exp()
        for other in [*more, *named.values()]:
            y = y + other
        y = y * gain if mask is None else y * mask
        return -y if negate else y

    module = build(forward)
    folded = fastfx.fold_constants(module)
    for args, kwargs in [
        ((X,), {}),
        ((X, X), {}),
        ((X, None, X, X), {"gain": 3}),
        ((), {"negate": True, "x": {"a": X}, "other": X}),
    ]:
        assert_same(folded(*args, **kwargs), module(*args, **kwargs))
        assert "exp" in folded.report.folded and folded._runner._dynamo is None
    with pytest.raises(TypeError, match="missing"):
        folded()


@torch.no_grad()
def test_lists_of_any_length_share_a_trace():
    module = build(lambda self, xs: torch.cat(xs) @ self.w.exp())
    folded = fastfx.fold_constants(module)
    folded([X])
    graph = folded.graph
    assert_same(folded([X] * 9), module([X] * 9))
    assert folded.graph is graph


@torch.no_grad()
def test_results_are_fresh_containers():
    folded = fastfx.fold_constants(build(lambda self, x: (x + self.w.exp(), [], {"a": [1]})))
    for _ in range(2):
        _, empty, table = folded(X)
        assert (empty, table) == ([], {"a": [1]})
        empty.append(1), table["a"].append(2)


@torch.no_grad()
def test_unpacking_the_wrong_number_of_sizes_raises():
    def forward(self, x):
        rows, _ = x.shape
        return self.w.exp() * rows

    with pytest.raises(ValueError):
        fastfx.fold_constants(build(forward))(X[None])


@pytest.mark.parametrize(
    "patch",
    [
        lambda: mock.patch.object(nn.Embedding, "forward", lambda self, i: self.weight[i] * 2),
        lambda: mock.patch.object(nn.Embedding, "__call__", lambda self, i: i * 2.0, create=True),
        lambda: mock.patch.object(F, "gelu", torch.tanh),
        lambda: mock.patch.object(torch.Tensor, "exp", lambda self: self.sin(), create=True),
    ],
)
@pytest.mark.parametrize("is_first", [False, True])
@torch.no_grad()
def test_patches_of_pytorch_are_followed(patch, is_first):
    def forward(self, x):
        return x + F.gelu(self.table(torch.arange(4))).exp()

    module = model(forward, table=nn.Embedding(4, 4))
    folded = None if is_first else fastfx.fold_constants(module)
    with patch():
        folded = folded or fastfx.fold_constants(module)
        assert_same(folded(X), module(X))
    assert_same(folded(X), module(X))


@torch.no_grad()
def test_a_tie_that_is_undone_is_followed():
    shared = weight(4, 4)
    module = model(lambda self, x: x @ self.second + self.w.exp(), first=shared, second=shared)
    module.w = weight(4, 4)
    folded = fastfx.fold_constants(module)
    module.first = weight(4, 4)
    assert_same(folded(X), module(X))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalize", [parametrizations.weight_norm, nn.utils.weight_norm])
@torch.no_grad()
def test_weight_normalization_folds(normalize):
    module = nn.Sequential(normalize(nn.Conv1d(4, 4, 3)), nn.ReLU())
    folded = fastfx.fold_constants(module)
    for parameter in module.parameters():
        parameter.data.add_(1)
        assert_same(folded(X), module(X))
    assert "_weight_norm_interface" not in operators_run(folded, X)
    assert isinstance(folded, nn.Sequential) and folded[1] is module[1]


@torch.no_grad()
def test_a_lazy_layer():
    def make():
        return build(lambda self, x: self.layer(x) + self.w.exp(), layer=nn.LazyLinear(4))

    assert "exp" not in operators_run(check_fold(make, X), X)


@torch.no_grad()
def test_refolding_keeps_the_weights_that_another_thread_loads():
    module = nn.Sequential(*(build(lambda self, x: x @ self.w.exp()) for _ in range(30)))
    folded, stop = fastfx.fold_constants(module), threading.Event()
    thread = threading.Thread(target=lambda: [folded.report for _ in iter(stop.is_set, True)])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(10):
            state = {name: torch.randn(4, 4) / 9 for name in module.state_dict()}
            module.load_state_dict(copy.copy(state), assign=True)
            assert_same(folded(X), module(X))
            assert_same(dict(module.state_dict()), state)
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


@torch.no_grad()
def test_a_nested_graph_module_is_traced_into():
    inner = torch.fx.symbolic_trace(build(lambda self, x: x + self.w.exp()))
    module = nn.Sequential(inner)
    folded = fastfx.fold_constants(module)
    assert "exp" in folded.report.folded and "exp" in fastfx.freeze(module).report.folded
    list(inner.graph.nodes)[-2].target = torch.sub
    inner.recompile()
    assert_same(folded(X), module(X))
