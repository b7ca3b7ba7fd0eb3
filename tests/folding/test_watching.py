"""The parts that notice changes, where a whole model would not reach their edges."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fastfx
from fastfx.torch.watching import marks
from fastfx.torch.watching.guard import Guard, Stamp
from fastfx.torch.watching.modes import only_watches
from tests.folding.helpers import Squared, assert_same


def stamped(tensor):
    stamp = Stamp(tensor)
    stamp.copy_contents(tensor)
    return stamp


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[1:, ::2], lambda t: t[2].expand(9, 4), lambda t: t[3, 2]]
)
def test_a_stamp_sees_each_element_of_a_view_change_sign(view):
    tensor = view(torch.zeros(4, 4))
    stamp = stamped(tensor)
    for index in torch.ones(tensor.shape).nonzero().tolist():
        tensor.data[tuple(index)].neg_()
        assert not stamp.matches(tensor)
        tensor.data[tuple(index)].neg_()
        assert stamp.matches(tensor)


def test_a_stamp_never_reads_memory_that_is_gone():
    tensor = torch.ones(1 << 20)
    stamp = stamped(tensor)
    tensor.untyped_storage().resize_(8)
    assert not stamp.matches(tensor)
    assert Stamp(tensor).copy_contents(tensor) == 0
    del tensor
    assert not stamp.matches(torch.ones(1 << 20))
    assert not stamp.matches(torch.eye(2).to_sparse())


def test_misuse_raises():
    with pytest.raises(TypeError):
        Stamp("tensor")
    assert Stamp(torch.ones(2)).copy_contents(torch.ones(2)) == 0
    with pytest.raises(TypeError):
        marks.mark(torch.ones(2))
    with pytest.raises(TypeError):
        Guard().hold_stamp(torch.ones(2), None)


def test_threads_cause_no_crash_and_no_stale_result():
    command = [sys.executable, "-m", "tests.folding.stress", "1.5"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()


def test_a_write_between_the_checksum_and_the_copy_is_noticed():
    tensor = torch.zeros(4)
    stamp = Stamp(tensor)
    stamp.note_checksum(tensor)
    tensor.numpy()[3] = 1
    stamp.copy_contents(tensor)
    assert not stamp.matches(tensor)


@torch.no_grad()
def test_a_marked_parameter_can_grow():
    module = Squared(160).requires_grad_(False)
    folded = fastfx.fold_constants(module)
    assert marks.is_marked(module.w.untyped_storage())
    module.w.resize_(200, 200).fill_(2)
    assert_same(folded(torch.ones(200)), module(torch.ones(200)))


@torch.no_grad()
def test_a_weight_that_is_copy_on_write_stays_so():
    module, x = Squared(160), torch.ones(160)
    clone, before = torch._lazy_clone(module.w), module.w.clone()
    folded = fastfx.fold_constants(module)
    module.w.data.add_(1)
    assert_same((folded(x), clone), (module(x), before))


def test_weight_normalization_needs_no_copy_among_threads():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(160, 160, bias=False))
    layer, x = layer.requires_grad_(False), torch.ones(160)
    with ThreadPoolExecutor(1) as pool:
        folded = pool.submit(fastfx.fold_constants, layer).result()
        results = list(pool.map(folded, [x] * 4))
        assert 0 < folded.report.bytes_added < 1.1 * 160 * 160 * 4
    assert_same(results, [layer(x)] * 4)


def counts(self, func, types, args=(), kwargs=None):
    kwargs = kwargs or {}
    result = func(*args, **kwargs)
    self.calls[func] += 1
    return result


def scales(self, func, types, args=(), kwargs=None):
    result = func(*args, **kwargs)
    result *= 2
    return result


def clips(self, func, types, args=(), kwargs=None):
    args[0].clamp_(min=0)
    return func(*args, **kwargs)


def swaps(self, func, types, args=(), kwargs=None):
    func = self.replacements.get(func, func)
    return func(*args, **kwargs)


def casts(self, func, types, args=(), kwargs=None):
    kwargs["dtype"] = torch.float16
    return func(*args, **kwargs)


@pytest.mark.parametrize("handler", [counts, scales, clips, swaps, casts, print])
def test_only_a_mode_that_changes_nothing_sees_the_folded_call(handler):
    assert only_watches(handler) == (handler is counts)
