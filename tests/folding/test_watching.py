"""The parts that notice changes, where a whole model would not reach their edges."""

import pytest
import torch

from fastfx.torch.watching.guard import Guard, Stamp
from fastfx.torch.watching.modes import only_watches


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
    with pytest.raises(ValueError, match="only the stamped tensor"):
        Stamp(torch.ones(2)).copy_contents(torch.ones(2))
    with pytest.raises(TypeError):
        Guard().hold_stamp(torch.ones(2), None)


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
