"""What Python's own operators, builtins and `math` functions do, for every dialect."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

from fastfx.analysis.dialect import ALL, PURE, VIEW, Effect

_BROADCASTS = Effect(grows=True)
_HOLDS = Effect(aliases=ALL, container=True)
# On an immutable value, `a += b` makes a new one. On a list, it also keeps the items of `b`.
_AUGMENTS = Effect(aliases=(0,), writes=(0,))
_EXTENDS = replace(_AUGMENTS, aliases=ALL, joins=True)


def words(text: str) -> frozenset[str]:
    """Return the names in a text."""
    return frozenset(text.split())


def _each(owner: Any, names: str, effect: Effect) -> dict[Any, Effect]:
    return {getattr(owner, name): effect for name in names.split()}


PYTHON_EFFECTS: dict[Any, Effect] = {
    **{function: PURE for function in vars(math).values() if type(function) is type(math.sin)},
    **_each(operator, "abs neg invert inv not_ truth index contains is_", PURE),
    **_each(operator, "sub truediv floordiv mod pow matmul lshift rshift", _BROADCASTS),
    **_each(operator, "and_ xor eq ne lt le gt ge", _BROADCASTS),
    **_each(operator, "add mul or_ concat", Effect(aliases=ALL, joins=True, grows=True)),
    **_each(operator, "isub itruediv ifloordiv imod ipow imatmul", _AUGMENTS),
    **_each(operator, "ilshift irshift iand ixor imul", _AUGMENTS),
    **_each(operator, "iadd ior iconcat", _EXTENDS),
    **dict.fromkeys([abs, bool, complex, float, int, len, round, isinstance, range], PURE),
    **dict.fromkeys([tuple, list, slice], _HOLDS),
    **dict.fromkeys([min, max], Effect(aliases=ALL)),
    pow: _BROADCASTS,
    divmod: Effect(container=True, grows=True),
    math.prod: Effect(aliases=ALL),
    operator.pos: VIEW,
    operator.getitem: Effect(aliases=(0,), grows=True),
    # A list keeps the value that is put in it, where an array copies it.
    operator.setitem: Effect(aliases=(0, 2), writes=(0,), joins=True),
    operator.delitem: Effect(writes=(0,)),
}


def python_effect(function: Any) -> Effect | None:
    """Return the effect of one of Python's functions on arrays, numbers and containers of them.

    None means that it is not one of those. `getattr` is left to each dialect.
    """
    return PYTHON_EFFECTS.get(function) if type(function) in (type(len), type) else None
