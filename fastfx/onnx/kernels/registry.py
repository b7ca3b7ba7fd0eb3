"""What a kernel is, and the table of them by operator and opset.

A kernel is written as a plain function: the node's inputs are its positional parameters, and the
node's attributes its keyword-only ones, under their ONNX names and with the spec's defaults. So an
attribute or input that a version does not have is refused by the call itself.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

OLDEST_OPSET = 7
NEWEST_OPSET = 29

Array = np.ndarray[Any, Any]
Estimator = Callable[..., int]
Function = TypeVar("Function", bound=Callable[..., Any])

# What NumPy and Python raise for operands of the wrong number, shape or type.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


class Declined(Exception):
    """A kernel will not evaluate a node. The message is a short reason, fit for a report."""


@dataclass(frozen=True, slots=True)
class Container:
    """A sequence, or an optional with one item or none. No initializer can hold either."""

    items: tuple[Any, ...]
    is_optional: bool = False

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


@dataclass(frozen=True, slots=True)
class Kernel:
    """One version of one operator.

    Inputs are arrays or `Container`s, with None for an omitted one. Attributes are ints, floats,
    ``str``, arrays and sequences of these. Both methods raise only `Declined`.
    """

    function: Callable[..., Any]
    size: Estimator | None = None
    work: Estimator | None = None
    counts_outputs: bool = False

    def estimate(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[int, int]:
        """Return the bytes of the outputs and the multiply-adds needed, without allocating.

        Both are 0 for an operator whose cost cannot exceed a small multiple of its inputs' size.
        """
        if self.size is None:
            return 0, 0
        try:
            size = self.size(*inputs, **attributes)
            return size, 0 if self.work is None else self.work(*inputs, **attributes)
        except _MALFORMED as error:
            raise _as_declined(error) from error

    @np.errstate(all="ignore")  # infinities and NaNs are results like any other
    def run(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int = 1
    ) -> tuple[Any, ...]:
        """Return the node's ``outputs`` results. They may be strided or read-only views."""
        if self.counts_outputs:
            attributes = {**attributes, "outputs": outputs}
        try:
            result = self.function(*inputs, **attributes)
        except _MALFORMED as error:
            raise _as_declined(error) from error
        if type(result) is not tuple:
            if outputs == 1:
                if type(result) is Container:
                    return (result,)
                return (np.asarray(result),)  # NumPy hands back 0-d results as scalars
            result = (result,)
        if len(result) < outputs:
            raise Declined(f"{outputs} outputs, where the operator has {len(result)}")
        return tuple(map(np.asarray, result[:outputs]))


def _as_declined(error: Exception) -> Declined:
    return Declined(f"cannot be evaluated: {' '.join(str(error).split())[:120]}")


# operator -> first opset of a version -> its kernel, or None where the operator was withdrawn
KERNELS: dict[str, dict[int, Kernel | None]] = {}


def kernel(
    op_type: str,
    since: int = OLDEST_OPSET,
    *,
    removed: int | None = None,
    size: Estimator | None = None,
    work: Estimator | None = None,
    counts_outputs: bool = False,
) -> Callable[[Function], Function]:
    """Register a function as ``op_type`` from opset ``since`` up to the next registered version.

    ``size`` and ``work`` take the function's arguments and answer for `Kernel.estimate`. With
    ``counts_outputs`` the function is also given the node's number of ``outputs``.
    """

    def register(function: Function) -> Function:
        versions = KERNELS.setdefault(op_type, {})
        versions[since] = Kernel(function, size, work, counts_outputs)
        if removed is not None:
            versions[removed] = None
        return function

    return register
