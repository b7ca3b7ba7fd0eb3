"""Fake tensors come out of the cache, and out of real tensors, exactly as PyTorch makes them."""

import contextlib
import gc
import logging
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fastfx.errors import VerificationError
from fastfx.torch import dropin
from tests.torch.dropin.traces import Values, outcome

MODE = "torch._subclasses.fake_tensor:FakeTensorMode"
REPLACED = [f"{MODE}._cached_dispatch_impl"]
aten = torch.ops.aten

CALLS = {
    "pointwise": lambda x: (x + 1, x + 1.0, x + True, x * x, x.double() - x),
    "views": lambda x: (x.transpose(0, 1), x[1:, ::2], x.view(-1), x.expand(2, *x.shape)),
    "plain views": lambda x: (x[0, 0, 0, 0], x.as_strided((70,), (2,), 3)),
    "views that copy": lambda x: (x.transpose(0, 1).reshape(-1), x.mT.contiguous()),
    "uncached views": lambda x: (
        aten._unsafe_view(x, [-1, 4]),
        aten._unsafe_view(x, x.shape),
        x.flatten(1),
        x.mT.flatten(1),
        x.to(torch.float32),
        x.to(torch.float16),
    ),
    "another dtype's view": lambda x: x.view(torch.int32),
    "in place": lambda x: (x.clone().add_(x), x.clone().unsqueeze_(0), torch.add(x, x, out=x + 1)),
    "several results": lambda x: (x.max(dim=1), x.sort(), x.split(2, 1), x.unbind()),
    "many operands": lambda x: torch.cat([x[:, :, :1] * 2 for _ in range(9)] + [x[:, :, 1:]], 2),
    "no result": lambda x: aten._assert_tensor_metadata(x, dtype=x.dtype),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last).relu(),
    "conjugate": lambda x: (c := x.cfloat().conj(), c[0], c.imag, c + 1),
    "empty": lambda x: (x[:0] + 1, x[:0].view(-1), x.sum()),
    "factories": lambda x: (torch.ones(x.shape, device="cuda"), x.new_empty(3, device="meta")),
    "constants": lambda x: (c := torch.tensor(2.0), c + 1, (c * 3).item(), x * c),
    "sparse": lambda x: x.to_sparse() * 2,
    "data dependent": lambda x: (x.nonzero(), x[x > 0] + 1, x.sum().item()),
    "an error": lambda x: x + x.transpose(1, 3),
}
SETTINGS = {
    "plain": contextlib.nullcontext,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "python dispatcher": torch._dispatch.python.enable_python_dispatcher,
}


def thrice(call, mode, x):
    """A miss, a hit and one more, since an uncached view takes two calls to learn."""
    FakeTensorMode.cache_clear()
    values = Values()
    with mode:
        results = [outcome(call, x) for _ in range(3)]
    return values([x, results]), values.symbols(), FakeTensorMode.cache_info()


def fake(mode, device="cpu", **options):
    x = mode.from_tensor(torch.ones(2, 3, 4, 6, **options))
    x.fake_device = torch.device(device)
    return x


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CALLS)
def test_hits_and_misses(off_and_on, name, setting):
    def work():
        mode = FakeTensorMode()
        x = fake(mode, requires_grad=name in ("pointwise", "views", "uncached views"))
        with SETTINGS[setting]():
            return thrice(CALLS[name], mode, x)

    is_rare = name in ("constants", "sparse", "data dependent", "an error") or (
        name in ("views", "plain views") and setting == "inference"
    )
    stock, fast = off_and_on(work, may_hand_over=is_rare)
    assert stock == fast


@pytest.mark.parametrize("name", CALLS)
def test_symbolic_sizes(off_and_on, name):
    def work():
        mode = FakeTensorMode(shape_env=ShapeEnv())
        return thrice(CALLS[name], mode, fake(mode))

    stock, fast = off_and_on(work, may_hand_over=name not in ("pointwise", "views", "in place"))
    assert stock == fast


@pytest.mark.parametrize("name", ["pointwise", "views", "uncached views", "several results"])
def test_cuda_tensors_without_a_gpu(off_and_on, name):
    def work():
        mode = FakeTensorMode()
        with mode:
            x = torch.ones(2, 3, 4, 6, device="cuda")
        return thrice(CALLS[name], mode, x)

    stock, fast = off_and_on(work)
    assert stock == fast and "cuda:0" in str(fast)


def test_a_plain_view_of_a_symbolic_tensor_adds_no_guard(off_and_on):
    def guards():
        mode = FakeTensorMode(shape_env=ShapeEnv())
        return thrice(lambda x: x.as_strided((2, 2), (1, 2), 1), mode, mode.from_tensor(real))[1]

    real = torch.ones(5)
    stock, fast = off_and_on(guards)
    assert stock == fast


def test_the_cache_is_shared_with_pytorch_and_cleared_with_it():
    mode = FakeTensorMode()
    x = fake(mode)
    FakeTensorMode.cache_clear()
    with mode:
        x.sin()
        with dropin.install():
            x.sin(), x.cos()
        x.cos()
        assert (FakeTensorMode.cache_hits, FakeTensorMode.cache_misses) == (2, 2)
        FakeTensorMode.cache_clear()
        with dropin.install():
            x.sin()
        assert (FakeTensorMode.cache_hits, FakeTensorMode.cache_misses) == (0, 1)


def test_the_default_dtype_is_part_of_the_key(installed):
    with FakeTensorMode():
        assert [torch.ones(2).dtype for _ in range(2)] == [torch.float32] * 2
        torch.set_default_dtype(torch.float64)
        try:
            assert torch.ones(2).dtype is torch.float64
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("method", ["dispatch", "_cache_key", "_output_from_cache_entry"])
def test_a_subclass_of_the_mode_is_called(off_and_on, method):
    def work():
        calls = []

        def watch(self, *args):
            calls.append(method)
            return getattr(FakeTensorMode, method)(self, *args)

        mode = type("Watching", (FakeTensorMode,), {method: watch})()
        return thrice(torch.sin, mode, fake(mode)), calls

    stock, fast = off_and_on(work, may_hand_over=True)
    assert stock == fast and fast[1]


def test_debug_logging_and_a_disabled_cache(off_and_on, caplog):
    def work():
        mode = FakeTensorMode()
        x = fake(mode)
        with mock.patch.object(logger, "propagate", True), caplog.at_level("DEBUG", logger.name):
            caplog.clear()
            logged = thrice(torch.sin, mode, x), len(caplog.records)
        mode.cache_enabled = False
        return logged, thrice(torch.sin, mode, x)

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    stock, fast = off_and_on(work, may_hand_over=True)
    assert stock == fast


def test_nothing_outlives_its_mode(installed):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.ones(2, 4), static_shapes=True)
    with mode:
        results = [aten._unsafe_view(x, [8]) + 1 for _ in range(3)]
    references = list(map(weakref.ref, (mode, x, *results)))
    del mode, x, results
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_threads_do_not_mix_up_their_views(installed):
    def shapes(rows):
        with FakeTensorMode():
            tensors = [torch.ones(rows, size) for size in range(1, 12) for _ in range(4)]
            return [aten._unsafe_view(x, [-1]).shape[0] == x.numel() for x in tensors]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(map(all, pool.map(shapes, range(13, 19))))
    finally:
        sys.setswitchinterval(interval)


def test_verification_names_the_operator():
    def wrong(*_, empty=torch.empty, **options):
        return empty(7, **options)

    mode = FakeTensorMode()
    x = fake(mode)
    with dropin.install(verify=True), mode:
        x.sin(), x.sin()
        with (
            mock.patch.object(torch, "empty_strided", wrong),
            mock.patch.object(torch, "empty", wrong),
            pytest.raises(VerificationError, match=r"aten\.sin\.default: as the cached result"),
        ):
            x.sin()


def weights():
    shared = torch.ones(4, 6)
    with_grad = nn.Parameter(torch.ones(3))
    with_grad.grad = torch.ones(3)
    with torch.inference_mode():
        inference = torch.ones(3)
    return [
        nn.Parameter(torch.ones(2, 3)),
        nn.Parameter(torch.ones(3, 2).t().clone(), requires_grad=False),
        torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        *(shared, shared, shared.detach(), shared[1:], nn.Parameter(shared)),
        *(torch.ones(6).as_strided((2, 3), (1, 1)).detach(), torch.ones(0, 2), torch.tensor(3)),
        *(with_grad, with_grad * 2, inference, nn.Buffer(torch.ones(2), persistent=False)),
        *(torch.ones(2, device="meta"), torch.ones(2).cfloat().conj(), torch.eye(2).to_sparse()),
    ]


@pytest.mark.parametrize("export", [False, True])
@pytest.mark.parametrize("verify", [False, True])
def test_real_tensors_become_the_same_fake_tensors(export, verify):
    def work():
        mode = FakeTensorMode(export=export)
        real = weights()
        fakes = [mode.from_tensor(each) for each in real]
        assert all(type(each) is FakeTensor for each in fakes)
        assert all(mode.from_tensor(each) is made for each, made in zip(real, fakes, strict=True))
        return Values()([(each, each.is_leaf) for each in fakes])

    stock = work()
    with dropin.install(verify=verify):
        name = "torch._subclasses.fake_tensor.FakeTensorConverter.from_real_tensor"
        before = dropin.status().handovers.get(name, 0)
        assert work() == stock
        assert 0 < dropin.status().handovers[name] - before < 2 * len(weights()) - 8
