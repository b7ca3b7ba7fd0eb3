"""The stand-in for a value while code is traced."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from fastfx.passes.operators import words
from fastfx.torch.effects.functions import METADATA, VIEW_ATTRIBUTES
from fastfx.torch.tracing.audit import Untraceable
from fastfx.torch.tracing.bytecode import assertion_at

_ARITHMETIC = words("add sub mul truediv floordiv mod pow matmul lshift rshift and or xor")
_OTHER = words("eq ne lt le gt ge neg pos abs invert getitem setitem")


class Recorder(Protocol):
    may_hide_none: bool

    def record(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Any = None) -> Symbol: ...


class Symbol:
    """Records what is done to it, and refuses any question that only a real value can answer."""

    __slots__ = ("_is_tensor", "_node", "_recorder")
    __array_ufunc__ = None

    def __init__(self, recorder: Recorder, node: Any, *, is_tensor: bool = False) -> None:
        self._recorder = recorder
        self._node = node
        self._is_tensor = is_tensor

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Let PyTorch's functions take a Symbol. The tracer's mode receives the call."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        record = self._recorder.record
        if name not in VIEW_ATTRIBUTES and callable(getattr(Tensor, name, None)):
            return lambda *args, **kwargs: record("call_method", name, (self, *args), kwargs)
        self._recorder.may_hide_none |= name not in METADATA and name not in VIEW_ATTRIBUTES
        return record("call_function", getattr, (self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Symbol:
        self._recorder.may_hide_none = True
        return self._recorder.record("call_method", "__call__", (self, *args), kwargs)

    def __iter__(self) -> Iterator[Symbol]:
        """Only `a, b = symbol` tells how many items there are."""
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[opcode] != "UNPACK_SEQUENCE":
            self._refuse()
        record = self._recorder.record
        return iter([record("call_function", operator.getitem, (self, i)) for i in range(count)])

    def __bool__(self) -> bool:
        """Only an `assert` can go on without the answer: the graph checks it on each call."""
        caller = sys._getframe(1)
        message, comparison = assertion_at(caller.f_code, caller.f_lasti) or self._refuse()
        # To compare two tuples by `!=` or `<`, Python asks which of their items are equal.
        if comparison not in (None, "==") and self._node.target is operator.eq:
            self._refuse()
        self._recorder.record("call_function", torch._assert, (self, message))
        return True

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("its Python code depends on the value of a tensor or an argument")

    __len__ = __hash__ = __contains__ = __str__ = __format__ = _refuse


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Symbol]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, *others: Any) -> Symbol:
        args = (*others, self) if reflected else (self, *others)
        return self._recorder.record("call_function", function, args)

    return method


for _name in _ARITHMETIC:
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__i{_name}__", _operator(f"i{_name}"))
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
for _name in _OTHER:
    setattr(Symbol, f"__{_name}__", _operator(_name))
