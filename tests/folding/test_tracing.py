"""A plain module is folded through a trace, which must do exactly what its Python code does."""

import collections
import contextlib
import dataclasses
import logging
import math
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import fx, nn
from torch.nn.utils import parametrizations

import fastfx
from tests.folding.helpers import assert_same, check_fold, model, operators_run, weight

X = torch.linspace(-1, 1, 16).reshape(4, 4)
OFFSET = torch.ones(4)
GAIN = 2.0
LOG = logging.getLogger(__name__)
CALLS = SimpleNamespace(count=0)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Output:
    value: torch.Tensor


@fx.wrap
def _positive_part(value):
    return value if value.sum() > 0 else -value


def build(forward, **members):
    return model(forward, w=weight(4, 4), **members)


def unpack(self, x):
    rows, columns = x.shape
    return x.view(columns, rows) / math.sqrt(rows) + self.w.exp() * len(x)


def assign(self, x):
    y = torch.zeros(4, 4)
    y[0] = x[1]
    alias = y
    y += self.w.exp()
    return alias


@torch.no_grad()
def decorated(self, x):
    return x + self.w.exp()


def dispatch_on_type(self, x):
    return x + self.w.exp() if isinstance(x, torch.Tensor) else x[0]


def tick():
    CALLS.count += 1


def for_training_only(self, x):
    if self.training:
        LOG.warning("training")
        tick()
        return torch.utils.checkpoint.checkpoint(torch.sin, x) * random.random()
    return x + self.w.exp()


def size_by_batch(self, x):
    rows = x.shape[0]
    token = self.w.exp().expand(1, 4, 4)
    return self.w.expand(rows, -1, -1) + self.w.new_ones(rows, 4) + torch.ones(rows, 4) + token


TRACEABLE = [
    unpack,
    for_training_only,
    size_by_batch,
    assign,
    decorated,
    dispatch_on_type,
    lambda self, x: x + torch.randn(4) + self.w.exp(),
    lambda self, x: {"pair": Pair(x * OFFSET, [x + self.w.exp(), None])},
    lambda self, x: sum(x + self.w[i].exp() for i in range(self.w.shape[0])),
    lambda self, x: nn.Softmax(dim=0)(x) + self.w.exp() / np.sqrt(2),
    lambda self, x: _positive_part(x) + self.w.exp(),
    lambda self, x: x + (1 - 2 / self.w.exp() ** 2).T,
]


@pytest.mark.parametrize("forward", TRACEABLE)
@torch.no_grad()
def test_traceable_code_folds(forward):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        folded = check_fold(lambda: build(forward), X)
    assert "exp" not in operators_run(folded, X)


def count(self, x):
    self.extra.calls += 1
    return x * self.extra.calls + self.w.exp()


def remember(self, x):
    self.seen.append(x)
    return x * len(self.seen) + self.w.exp()


def catch(self, x):
    try:
        return x.view(5) + self.w.exp()
    except RuntimeError:
        return x


def region(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ self.w.exp()


def convert(self, x):
    self.double()
    return x + self.w.exp()


def reseed(self, x):
    torch.manual_seed(3)
    return x + torch.rand(4) + self.w.exp()


def swallow(self, x):
    with contextlib.suppress(Exception):
        x = x * random.random()
    return x + self.w.exp()


UNTRACEABLE = [
    lambda self, x: (LOG.debug("called"), x + self.w.exp())[1],
    count,
    remember,
    catch,
    region,
    convert,
    reseed,
    lambda self, x: x + self.w.exp() if x.sum() > -1 else x,
    lambda self, x: x * self.rng.random() + self.w.exp(),
    lambda self, x: x * self.numpy_rng.random() + self.w.exp(),
    lambda self, x: x * next(self.ticks) + self.w.exp(),
    lambda self, x: x * self.array[0] + self.w.exp(),
    lambda self, x: x + self.w.exp() if x.dtype is torch.float32 else x,
    lambda self, x: x + self.w.exp() if x.dtype in {torch.float32} else x,
    lambda self, x: x + self.w.exp() if isinstance(x + 1, torch.Tensor) else x,
    lambda self, x: x + self.w.exp() if x.grad is None else x,
    lambda self, x: x if hasattr(x, "other") else x + self.w.exp(),
    lambda self, x: torch.Tensor([1, 2, 3, 4]).add_(x[0]) + self.w.exp(),
    lambda self, x: collections.OrderedDict(y=x + self.w.exp()),
]


@pytest.mark.parametrize("forward", UNTRACEABLE)
def test_other_code_runs_as_it_is(forward):
    def make():
        state = {"extra": SimpleNamespace(calls=0), "seen": [], "ticks": iter(range(9))}
        state |= {"rng": random.Random(0), "numpy_rng": np.random.default_rng(0)}
        return build(forward, array=np.ones(1), scale=torch.ones(1), **state)

    with pytest.warns(UserWarning, match="nothing in this Model was folded, because"):
        folded = check_fold(make, X)
    assert "cannot be traced" in str(folded.report)
    with pytest.raises(fastfx.FastfxError, match="cannot be frozen, because"):
        fastfx.freeze(make())


@pytest.mark.filterwarnings("ignore:nothing in this")
@torch.no_grad()
def test_a_branch_with_effects_has_them_once_it_is_taken(caplog):
    folded, before = fastfx.fold_constants(build(for_training_only)), CALLS.count
    folded.train()
    assert not torch.equal(folded(X), folded(X))
    assert (CALLS.count - before, caplog.messages) == (2, ["training"] * 2)
    swallowing = fastfx.fold_constants(build(swallow))
    assert not torch.equal(swallowing(X), swallowing(X))


@torch.no_grad()
def test_any_branch_counts_in_a_submodule_that_is_called_as_it_is():
    inner = model(lambda self, x: x if x.sum() < 1 else (tick(), x)[1])
    module = build(lambda self, x: self.inner(x) * CALLS.count + self.w.exp(), inner=inner)
    with pytest.warns(UserWarning, match="tick sets an attribute"):
        folded = fastfx.fold_constants(module)
    assert_same(folded(X + 1), (X + 1) * CALLS.count + module.w.exp())


@torch.no_grad()
def test_python_state_is_followed(monkeypatch):
    bias = 0.0

    def forward(self, x):
        scale = self.config.scale * self.table["scale"] * self.factor * GAIN * self.w.gain
        return x + self.w.exp() * scale * OFFSET + bias + self.training

    module = build(forward, config=SimpleNamespace(scale=1.0), table={"scale": 1.0})
    type(module).factor = module.w.gain = 1.0
    folded = fastfx.fold_constants(module)
    for change in [
        lambda: setattr(module.config, "scale", 2.0),
        lambda: module.table.update(scale=3.0),
        lambda: setattr(type(module), "factor", 4.0),
        lambda: setattr(folded, "factor", 5.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 6.0),
        lambda: monkeypatch.setitem(globals(), "OFFSET", torch.zeros(4)),
        lambda: OFFSET.add_(7),
        lambda: setattr(forward.__closure__[0], "cell_contents", 8.0),
        lambda: setattr(module.w, "gain", 9.0),
        folded.train,
        lambda: setattr(type(module), "forward", lambda self, x: x - self.w.exp()),
    ]:
        change()
        assert_same(folded(X), module(X))
        assert "exp" not in operators_run(folded, X)


@torch.no_grad()
def test_each_way_of_calling_has_its_own_trace():
    def forward(self, x, mask=None, *more, gain=1.0, negate=False, **named):
        y = (x["a"] if isinstance(x, dict) else x) + self.w.exp() + sum(more) + sum(named.values())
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
        assert "exp" not in operators_run(folded, *args, **kwargs)
    with pytest.raises(TypeError, match="missing"):
        folded()


@torch.no_grad()
def test_arguments_and_results_that_are_objects():
    def forward(self, x, log=None):
        if log is not None:
            log.append(x)
        return Output(x + self.w.exp())

    module, log = build(forward), []
    folded = fastfx.fold_constants(module)
    assert_same(folded(X).value, module(X).value)
    folded(X, log)
    folded(X, collections.deque())
    assert len(log) == 1


def test_a_no_grad_region_is_kept_when_gradients_are_on():
    folded = fastfx.fold_constants(build(decorated))
    assert not folded(X.clone().requires_grad_()).requires_grad


@torch.no_grad()
def test_a_submodule_that_cannot_be_traced_is_called():
    inner = model(lambda self, x: x if x.sum() > 0 else -x)
    module = build(lambda self, x: self.inner(x) + self.w.exp(), inner=inner)
    folded = fastfx.fold_constants(module)
    assert_same((folded(X + 1), folded(X - 1)), (module(X + 1), module(X - 1)))
    assert "exp" not in operators_run(folded, X)


@torch.no_grad()
def test_hooks_on_a_submodule_that_was_traced_into():
    module = model(lambda self, x: self.inner(x), inner=build(lambda self, x: x + self.w.exp()))
    folded, seen = fastfx.fold_constants(module), []
    handle = module.inner.register_forward_hook(lambda _, __, out: seen.append(out))
    result = folded(X)
    assert len(seen) == 1 and seen[0] is result
    handle.remove()
    assert "exp" not in operators_run(folded, X)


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
    module = build(lambda self, x: self.layer(x) + self.w.exp(), layer=nn.LazyLinear(4))
    folded = fastfx.fold_constants(module)
    assert_same(folded(X), module(X))
    assert "exp" not in operators_run(folded, X)


def test_tracing_leaves_everything_as_it_was():
    def forward(self, x):
        y = unpack(self, x) + for_training_only(self, x) + size_by_batch(self, x)
        return y + self.steps.add_(1)

    def patched():
        return math.sqrt, random.random, torch.ones, torch.Tensor.expand, nn.Module.__call__

    module = build(forward, steps=torch.zeros(1))
    before = (dict(vars(module)), dict(globals()), patched())
    generator = torch.get_rng_state()
    assert fastfx.fold_constants(module).report.folded
    assert (vars(module), globals(), patched()) == before
    assert module.steps == 0 and torch.equal(generator, torch.get_rng_state())
