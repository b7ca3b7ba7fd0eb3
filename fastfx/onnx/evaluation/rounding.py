"""Track how far a runtime's value may lie from ours, and decline a node that magnifies that.

Runtimes differ in the last bits of transcendental functions and of sums, and some keep float32
between the nodes of a 16-bit chain. Such a value is an `Approximate`: an array with a bound on the
difference. A node that reads one is also run at both ends of that range. It is declined if a step
(Floor, a comparison, a cast to an integer) comes out differently, or if the result moves by much
more than rounding, as it does after an overflow or an underflow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from fastfx.analysis.python_effects import words
from fastfx.onnx.kernels import Declined, dtypes
from fastfx.onnx.kernels.operands import FLOAT, is_float
from fastfx.onnx.kernels.precision import working_type
from fastfx.onnx.kernels.registry import Array

Run = Callable[[Sequence[Any]], tuple[Any, ...]]

# Each element of the result is one of the input's, or a number that the node states.
_SELECTING = words("""
    Abs BitCast Ceil CenterCropPad Clip Compress Concat ConcatFromSequence ConstantOfShape
    DepthToSpace Dropout Expand EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool
    Hardmax Identity Max MaxPool Min Neg OneHot OptionalGetElement Pad ReduceMax ReduceMin Relu
    Reshape ReverseSequence Round SequenceAt Sign Slice SpaceToDepth Split Squeeze ThresholdedRelu
    Tile TopK Transpose Trilu Unique Unsqueeze Where
""")
# IEEE 754 fixes these in float32 and float64. All others are approximate in every type.
_CORRECTLY_ROUNDED = words("""
    Add Cast CastLike CumProd CumSum Div LeakyRelu Mean Mod Mul Range Reciprocal Scatter
    ScatterElements ScatterND Sqrt Sub Sum
""")
# The error of these grows with the size of their terms, which may cancel.
_SUMS = words("AveragePool Conv Einsum Gemm GlobalAveragePool MatMul ReduceMean ReduceSum Resize")
# These are exact on whole numbers, as long as the type holds every whole number up to the result.
_EXACT_ON_INTEGERS = words("Conv Einsum MatMul ReduceL1 ReduceProd ReduceSum ReduceSumSquare")
# The error of these is relative to their result. That of the rest is at least relative to 1.
_RELATIVE = words("""
    Cosh Exp Log LpNormalization Pow RMSNormalization ReduceL1 ReduceL2 ReduceProd ReduceSumSquare
    Softmax PRelu Shrink
""")
_STEPS = words("Ceil Floor Hardmax Round Sign")
_ORDERING = words("ArgMax ArgMin Hardmax TopK Unique")

_NEAR_A_STEP = "its input is so close to a step that a runtime's rounding decides it"
_FUNCTION_ROUNDINGS, _SUM_ROUNDINGS = 4, 16
# The share of its size by which a result may move. bfloat16 itself is nearly that coarse.
_TOLERANCE, _BFLOAT16_TOLERANCE = 2**-7, 2**-4


@dataclass(frozen=True, slots=True)
class Approximate:
    """A computed tensor, and for each element the most by which a runtime's may differ."""

    value: Array
    error: Array

    @property
    def nbytes(self) -> int:
        return self.value.nbytes

    def array(self) -> Array:
        return self.value

    def has_overflowed(self) -> bool:
        """Tell whether an element is infinite that float32 would hold."""
        return bool(np.isinf(self.error).any())

    def has_underflowed(self) -> bool:
        """Tell whether an element is so near zero that its size is uncertain."""
        return bool((self.error > _BFLOAT16_TOLERANCE * abs(_widened(self.value))).any())


def rounding_test(op_type: str) -> Callable[[Any], bool]:
    """Return a test of whether runtimes may differ on an operator's result for exact inputs."""
    if op_type in _SELECTING:
        return lambda result: False
    if op_type in _CORRECTLY_ROUNDED:
        return lambda result: result.itemsize == 2 and result.dtype.kind in FLOAT
    return lambda result: type(result) is np.ndarray and result.dtype.kind in FLOAT


@np.errstate(all="ignore")
def with_errors(
    op_type: str, run: Run, inputs: Sequence[Any], arrays: Sequence[Any], results: Sequence[Any]
) -> tuple[Any, ...]:
    """Return a node's results, as `Approximate`s where runtimes may differ, or raise Declined.

    `arrays` are the `inputs` as the kernel took them, and `run` calls the kernel.
    """
    if op_type == "BitCast" or not all(type(result) is np.ndarray for result in results):
        raise Declined("the rounding of its input, on which runtimes differ, cannot be followed")
    errors = {i: x.error for i, x in enumerate(inputs) if type(x) is Approximate}
    if any(np.isinf(error).any() for error in errors.values()):
        raise Declined("its input overflows in 16 bits, and not in a runtime that keeps more")
    is_cast = op_type in ("Cast", "CastLike")
    if is_cast and _is_narrow(results[0]):
        run = _cast_to_float32
    wide_inputs = [_widened(x) for x in arrays]
    is_wider = any(map(_is_narrow, (*arrays, *results)))
    centers = [_widened(y) for y in run(wide_inputs)] if is_wider else results

    # Both ends of a range may differ from a number within it, so a test for equality is not enough.
    tests_equality = op_type in ("Equal", "NonZero") or (is_cast and results[0].dtype == bool)
    moves = [np.zeros((), y.dtype) for y in centers]
    for shifted in _shifted_inputs(op_type, wide_inputs, errors):
        if (
            tests_equality
            and (_is_above(op_type, shifted) != _is_above(op_type, wide_inputs)).any()
        ):
            raise Declined(_NEAR_A_STEP)
        trials = zip(moves, centers, run(shifted), strict=True)
        moves = [_farther(op_type, *trial) for trial in trials]

    is_coarse = any(dtypes.is_bfloat16(x.dtype) for x in (*arrays, *results) if x is not None)
    tolerance = _BFLOAT16_TOLERANCE if is_coarse else _TOLERANCE
    tracked = []
    for result, center, move in zip(results, centers, moves, strict=True):
        if not is_float(result):
            tracked.append(result)
            continue
        if errors:
            _refuse_magnified(center, move, tolerance)
        error = move + _own_error(op_type, run, wide_inputs, center)
        if _is_narrow(result):
            error = error + _distance(center, _widened(result))
        error = np.broadcast_to(error, result.shape)
        tracked.append(Approximate(result, error) if error.any() else result)
    return tuple(tracked)


def _is_narrow(x: Any) -> bool:
    return type(x) is np.ndarray and x.itemsize == 2 and is_float(x)


def _widened(x: Any) -> Any:
    return x.astype(working_type(x)) if _is_narrow(x) else x


def _cast_to_float32(inputs: Sequence[Any]) -> tuple[Array]:
    return (inputs[0].astype(np.float32),)


def _is_above(op_type: str, inputs: Sequence[Array]) -> Array:
    """Tell where the first input is larger than what the operator compares it with."""
    return np.greater(inputs[0], inputs[1] if op_type == "Equal" else 0)


def _shifted_inputs(
    op_type: str, inputs: Sequence[Any], errors: dict[int, Array]
) -> Iterator[list[Any]]:
    """Yield the inputs at the ends of their ranges: the first against the others, too."""
    if not errors:
        return
    first = min(errors)
    patterns: list[Any] = [1]
    if op_type in _ORDERING:  # Any two elements move apart in one pattern, and closer in another.
        places = np.arange(errors[first].size).reshape(errors[first].shape)
        patterns += [1 - 2 * (places >> bit & 1) for bit in range(places.size.bit_length())]
    for pattern, *signs in product(patterns, *[(1, -1)] * min(len(errors), 2)):
        shifted = list(inputs)
        for position, error in errors.items():
            shift = error * (pattern * signs[0] if position == first else signs[1])
            shifted[position] = np.asarray(inputs[position] + shift, inputs[position].dtype)
        yield shifted


def _distance(a: Array, b: Array) -> Array:
    """Return `|a - b|`, which is 0 for equal infinities or two NaNs, and else never NaN."""
    distance = np.asarray(abs(a - b))
    if (undefined := np.isnan(distance)).any():
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        distance[undefined] = np.where(is_same, 0, np.inf)[undefined]
    return distance


def _farther(op_type: str, move: Array, center: Array, trial: Array) -> Array:
    """Return the larger of `move` and a trial's distance from the result. A step may not move."""
    if trial.shape == center.shape and is_float(center) and op_type not in _STEPS:
        return np.maximum(move, _distance(center, _widened(trial)))
    if not np.array_equal(center, trial, equal_nan=is_float(center)):
        raise Declined(_NEAR_A_STEP)
    return move


def _refuse_magnified(center: Array, move: Array, tolerance: float) -> None:
    # An element that cancels to nearly zero is judged by the size of the others.
    size = np.where(np.isfinite(center), abs(center), 0)
    if size.size and (move > tolerance * (size + size.mean(dtype=np.float64))).any():
        raise Declined("it magnifies the rounding of its input, on which runtimes differ")


def _own_error(op_type: str, run: Run, inputs: Sequence[Any], result: Array) -> Any:
    """Bound the difference that a runtime's own way of computing an operator makes."""
    if op_type in _SELECTING or op_type in _CORRECTLY_ROUNDED:
        return 0
    limits = np.finfo(result.dtype)
    size, roundings = abs(result), _FUNCTION_ROUNDINGS
    if op_type in _SUMS:
        magnitudes = [abs(x) if x is not None and is_float(x) else x for x in inputs]
        size, roundings = np.maximum(size, abs(run(magnitudes)[0])), _SUM_ROUNDINGS
    elif op_type not in _RELATIVE:
        size = np.maximum(size, 1)
    is_exact = ~np.isfinite(result)
    if op_type == "Pow":
        is_exact |= _is_whole(result) & _is_whole(inputs[0]) & (size * limits.eps <= 1)
    elif op_type in _EXACT_ON_INTEGERS and all(x is None or _is_whole(x).all() for x in inputs):
        is_exact |= size * limits.eps <= 1
    # A runtime may flush a subnormal result to zero.
    error = np.where(size < limits.tiny, size, size * (roundings * limits.eps))
    return np.where(is_exact, 0, error)


def _is_whole(x: Array) -> Array:
    return x == np.round(x)
