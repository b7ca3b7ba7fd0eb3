"""The spelling that patterns and replacements share: `op.name(...)`, and Python's operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn


class Operators:
    """The `op` of a rule. `op.name` names an operator, and `op[function]` any other target."""

    def __getattr__(self, name: str) -> OperatorName:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        named = vars(self)[name] = OperatorName(self, name)
        return named

    def __getitem__(self, target: Any) -> OperatorName:
        return OperatorName(self, target)

    def _call(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class OperatorName:
    """An operator to call. Its attributes extend its name, as in `op.add.Tensor`."""

    __slots__ = ("__name", "__op")

    def __init__(self, op: Operators, name: Any) -> None:
        self.__op, self.__name = op, name

    def __getattr__(self, part: str) -> OperatorName:
        if part.startswith("__") or not isinstance(self.__name, str):
            raise AttributeError(part)
        return OperatorName(self.__op, f"{self.__name}.{part}")

    def __call__(self, *args: Any, _domain: str = "", **kwargs: Any) -> Any:
        return self.__op._call(
            f"{_domain}::{self.__name}" if _domain else self.__name, args, kwargs
        )


def _applying(function: Any, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Operand, *other: Any) -> Any:
        return self._op._call(function, (*other, self) if reflected else (self, *other), {})

    return method


def _comparing(symbol: str, name: str) -> Callable[..., Any]:
    """Refuse a comparison, whose result an `if` would take for true."""

    def method(self: Operand, other: Any) -> NoReturn:
        raise TypeError(f"`{symbol}` takes no values of the graph: call an operator, as op.{name}")

    return method


class Operand:
    """Something that a rule calculates with. `a + b` is `op[operator.add](a, b)`."""

    __slots__ = ("_op",)
    __array_ufunc__ = None  # so that `array * operand` comes here
    _op: Operators

    __add__, __radd__ = _applying(operator.add), _applying(operator.add, reflected=True)
    __sub__, __rsub__ = _applying(operator.sub), _applying(operator.sub, reflected=True)
    __mul__, __rmul__ = _applying(operator.mul), _applying(operator.mul, reflected=True)
    __truediv__ = _applying(operator.truediv)
    __rtruediv__ = _applying(operator.truediv, reflected=True)
    __matmul__, __pow__ = _applying(operator.matmul), _applying(operator.pow)
    __neg__, __getitem__ = _applying(operator.neg), _applying(operator.getitem)
    __rpow__, __abs__ = _applying(operator.pow, reflected=True), _applying(operator.abs)
    __lt__, __le__ = _comparing("<", "lt(a, b)"), _comparing("<=", "le(a, b)")
    __gt__, __ge__ = _comparing(">", "gt(a, b)"), _comparing(">=", "ge(a, b)")


def spell(name: Any) -> str:
    """Word an operator's name for a message."""
    return name if isinstance(name, str) else str(getattr(name, "__name__", name))
