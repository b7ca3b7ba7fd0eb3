"""How much memory a value holds, and how much a call would allocate."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

_WORD = 8
_SMALL_TYPES = (bool, int, float, complex, type(None), slice, range, np.dtype, np.number, np.bool_)


def is_plain_array(value: Any) -> bool:
    """Tell whether a value is an array whose bytes are all there is to it."""
    return type(value) is np.ndarray and not value.dtype.hasobject


def owner_of(array: np.ndarray[Any, Any]) -> Any:
    """Return the object that owns an array's memory."""
    owner: Any = array
    while True:
        base = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
        if base is None:
            return owner
        owner = base


def stored_size(value: Any) -> int | None:
    """Return the bytes that a value keeps alive, or None for a kind that is not stored."""
    if is_plain_array(value):
        owner = owner_of(value)
        return int(owner.nbytes if isinstance(owner, np.ndarray) else value.nbytes)
    if isinstance(value, _SMALL_TYPES):
        return _WORD
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, tuple | list):
        sizes = [size for size in map(stored_size, value) if size is not None]
        return sum(sizes) if len(sizes) == len(value) else None
    return None


def allocated_size(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """Return about how many bytes a call would allocate, or None if that is hard to tell."""
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    try:
        if function in _COUNTS:
            count = _COUNTS[function](*args, **kwargs)
        elif function is operator.getitem or len(arrays) < 2:
            return None
        else:
            count = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
        if kwargs.get("dtype") is not None:
            return int(count) * np.dtype(kwargs["dtype"]).itemsize
        return int(count) * max((array.itemsize for array in arrays), default=_WORD)
    except (TypeError, ValueError, IndexError, ArithmeticError):
        return None  # The call itself will say what is wrong with its arguments.


def _product(shape: Any, *_args: Any, **_kwargs: Any) -> int:
    return math.prod(map(int, np.ravel(shape)))


def _matrix(N: int, M: int | None = None, *_args: Any, **_kwargs: Any) -> int:
    return N * (N if M is None else M)


def _steps(start: Any, stop: Any = None, step: Any = 1, *_args: Any, **_kwargs: Any) -> int:
    return int((start if stop is None else stop - start) / step)


def _matmul(a: Any, b: Any, *_args: Any, **_kwargs: Any) -> int:
    left, right = np.shape(a), np.shape(b)
    batch = math.prod(np.broadcast_shapes(left[:-2], right[:-2]))
    return batch * math.prod(left[-2:-1]) * (right[-1] if len(right) > 1 else 1)


def _pairs(a: Any, b: Any, *_args: Any, **_kwargs: Any) -> int:
    return np.size(a) * np.size(b)


# The number of elements in the result, for calls that do not just broadcast their arguments.
_COUNTS: dict[Any, Callable[..., int]] = {
    **dict.fromkeys([np.empty, np.full, np.ones, np.zeros], _product),
    **dict.fromkeys([np.eye, np.tri], _matrix),
    **dict.fromkeys([np.dot, np.matmul, operator.matmul], _matmul),
    **dict.fromkeys([np.kron, np.outer], _pairs),
    np.arange: _steps,
    np.identity: lambda n, *_args, **_kwargs: n * n,
    np.linspace: lambda start, stop, num=50, *_args, **_kwargs: num,
    np.repeat: lambda a, repeats, axis=None: int(np.size(a) * np.mean(repeats)),
    np.tile: lambda A, reps: np.size(A) * _product(reps),
}
