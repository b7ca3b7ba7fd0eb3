"""`freeze` refuses a module whose calls do something that its exported graph would not."""

import functools
import random
import threading
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fastfx
from tests.torch.helpers import assert_same, history, model, weight

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attribute")

X = torch.linspace(-1, 1, 16).reshape(4, 4)
TOTAL = torch.zeros(4, 4)
REGISTRY = []


def build(forward):
    torch.manual_seed(0)
    return model(forward, w=weight(4), count=0, seen=[], last=None, sum=torch.zeros(4, 4))


def counting(self, x):
    self.count += 1
    return x * self.count


def appending(self, x):
    self.seen.append(None)
    return x * len(self.seen)


def recurrent(self, x):
    y = x if self.last is None else x + self.last
    self.last = x * 2
    return y


def seeding(self, x):
    torch.manual_seed(3)
    return x + torch.rand(4)


@pytest.mark.parametrize(
    "forward",
    [
        counting,
        appending,
        recurrent,
        seeding,
        lambda self, x: x * random.uniform(1, 100),
        lambda self, x: x + torch.rand(4, generator=torch.Generator().manual_seed(3)),
    ],
)
def test_what_export_would_drop_is_refused_and_nothing_changes(forward):
    random.seed(0)
    module = build(forward)
    state = torch.get_rng_state()
    with pytest.raises(fastfx.FastfxError, match=r"torch\.export leaves out .* output 0 differs"):
        fastfx.freeze(module, (X,))
    assert (module.count, module.seen, module.last) == (0, [], None)
    assert torch.equal(torch.get_rng_state(), state)


def keeping_statistics(self, x):
    self.count += 1
    return x * self.w.exp()


def caching(self, x):
    if self.last is None:
        self.last = self.w.exp()
    return x * self.last


def summing(self, x):
    self.sum = self.sum + x
    return self.sum * self.w.exp()


def writing_everything(self, x):
    self.sum.add_(x.mul_(2))
    return self.sum, torch.rand(4) * self.w.exp()


@pytest.mark.parametrize("forward", [keeping_statistics, caching, summing, writing_everything])
def test_state_that_export_keeps_or_that_no_result_reads_is_taken(forward):
    module, x = build(forward), X.clone()
    frozen = fastfx.freeze(module, (x,))
    assert torch.equal(x, X) and not module.sum.any()
    assert_same(history(frozen, X), history(module, X))


def test_tensors_that_a_copy_would_share_are_not_written():
    module = model(lambda self, x: self.step(x), norm=nn.BatchNorm1d(4)).train()
    module.step = lambda x: module.norm(x)
    fastfx.freeze(module, (X,))
    assert not module.norm.running_mean.any()
    fastfx.freeze(build(lambda self, x: _accumulate(x) * self.w), (X,))
    assert not TOTAL.any()


def _accumulate(x):
    return TOTAL.add_(x)


def test_state_beside_what_cannot_be_copied_is_checked_and_does_not_change():
    def forward(self, x):
        with self.box.lock:
            self.box.count += 1
        return x * self.box.count

    box = SimpleNamespace(count=0, lock=threading.Lock(), library=torch)
    with pytest.raises(fastfx.FastfxError, match="second call"):
        fastfx.freeze(model(forward, box=box, sparse=torch.eye(4).to_sparse()), (X,))
    assert box.count == 0


def test_a_write_that_export_both_makes_and_records_is_refused():
    box = SimpleNamespace(steps=torch.zeros(4))
    with pytest.raises(fastfx.FastfxError, match="not a buffer"):
        fastfx.freeze(model(lambda self, x: x * self.box.steps.add_(1), box=box), (X,))
    assert not box.steps.any()


def test_uninitialized_memory_and_a_large_integer_are_no_difference():
    def forward(self, x):
        cache = x.new_empty(64, 4)
        cache[:4] = x
        torch.randn(64, 4).mul_(2)  # It leaves other bytes for the next call.
        return cache, 2**70

    cache, number = fastfx.freeze(model(forward), (X,))(X)
    assert torch.equal(cache[:4], X) and number == 2**70


class Tapped(nn.Module):
    """Reads what a hook has stored, by whichever way the hook reaches it."""

    def __init__(self, reach):
        super().__init__()
        self.first, self.second, self.taps = nn.Linear(4, 4), nn.Linear(4, 4), {}
        taps = reach(self)
        self.first.register_forward_hook(lambda _, given, result: taps().update(first=result))

    def forward(self, x):
        return self.second(self.first(x)) + self.taps["first"]


def through_a_global(module):
    REGISTRY[:] = [module]
    return lambda: REGISTRY[0].taps


@pytest.mark.parametrize(
    "reach",
    [
        lambda module: lambda: module.taps,
        lambda module: lambda taps=module.taps: taps,
        lambda module: lambda owner=weakref.ref(module): owner().taps,  # noqa: B008
        through_a_global,
    ],
)
@torch.no_grad()
def test_a_hook_and_the_model_see_one_state_and_it_does_not_change(reach):
    module = Tapped(reach)
    module(X * 2)
    taps, stale = module.taps, module.taps["first"]
    frozen = fastfx.freeze(module, (X,))
    assert module.taps is taps and taps["first"] is stale
    assert_same(frozen(X.flip(0)), module(X.flip(0)))


class Registered(nn.Module):
    count = 0

    def step(self):
        REGISTRY[0].count += 1

    def forward(self, x):
        self.step()
        return x * self.count


def test_state_that_a_closure_or_a_global_reaches_is_checked_and_does_not_change():
    REGISTRY[:] = [Registered()]
    closed = build(lambda self, x: self.step(x) * self.w)
    closed.step = lambda x: counting(closed, x)
    for module in REGISTRY[0], closed:
        with pytest.raises(fastfx.FastfxError, match="second call"):
            fastfx.freeze(module, (X,))
        assert module.count == 0


def test_state_beside_control_flow_is_checked():
    def forward(self, x):
        return counting(self, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))

    with pytest.raises(fastfx.FastfxError, match="second call"):
        fastfx.freeze(build(forward), (X,))


def test_no_fake_tensor_stays_in_a_cache_or_a_hooks_list():
    table, taps = functools.cache(lambda size: torch.tensor([2.0]).repeat(size).sin_()), []
    module = model(lambda self, x: self.part(x) * table(4), part=nn.Linear(4, 4))
    module.part.register_forward_hook(lambda _, given, result: taps.append(result))
    frozen = fastfx.freeze(module, (X,))
    assert {type(each) for each in (table(4), *taps)} == {torch.Tensor}
    assert_same(frozen(X), module(X))


def test_a_tensor_of_another_python_module_is_not_written():
    library = ModuleType("library")
    library.total = torch.zeros(4, 4)
    fastfx.freeze(model(lambda self, x: library.total.add_(x) * 2), (X,))
    assert not library.total.any()


def test_no_generator_advances():
    generator = torch.Generator()

    def forward(self, x):
        return x + torch.rand(4, generator=generator) * (random.random() + np.random.rand() < 2)

    def states():
        return generator.get_state().tolist(), random.getstate(), repr(np.random.get_state()[2:])

    before = states()
    fastfx.freeze(model(forward), (X,))
    assert states() == before
