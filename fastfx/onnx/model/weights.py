"""Keep large tensors out of memory during a fold.

A weight is read only when a kernel needs its values. Rearranging it, as Transpose does, or scaling
it is put off until the result is written. Other large results wait in a temporary file.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from fastfx.onnx.kernels import dtypes
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.operators import Sparse
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.model.transposing import contiguous
from fastfx.onnx.proto.wire import Span

LARGE = 1 << 16
MEMORY_FOR_RESULTS = 1 << 25
_SLAB = 1 << 21
_BLOCK = 1 << 18

Step = Callable[[Array], Array]


def phantom(dtype: dtypes.DType, shape: tuple[int, ...]) -> Array:
    """Return an array that has a type and a shape, and takes no memory."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


@dataclass(frozen=True, eq=False)
class _Scaling:
    """A step that combines each element with a factor, which is broadcast to the weight's shape."""

    function: Callable[[Array, Array], Array]
    factors: Array

    def __call__(self, array: Array, first_row: int = 0) -> Array:
        return self.function(array, self.factors[first_row : first_row + len(array)])


class Weight:
    """A large stored tensor, and the steps to be made on it once it is read.

    It can be written without being stored first: see `pieces.Deferred`.
    """

    def __init__(self, source: StoredTensor, steps: tuple[Step, ...], outline: Array) -> None:
        self._source, self._steps = source, steps
        #: An array with the result's type and shape, and no data.
        self.outline = outline
        self.nbytes = outline.nbytes
        self._array: Array | None = None

    def rearranged(self, step: Step) -> Weight:
        """Return the Weight after one more step, which is tried on the outline now."""
        return Weight(self._source, (*self._steps, step), step(self.outline))

    def scaled(self, function: Callable[[Array, Array], Array], factors: Array) -> Weight:
        """Return the Weight after an element-wise step that keeps its type and cannot fail."""
        step = _Scaling(function, np.broadcast_to(factors, self.outline.shape))
        return Weight(self._source, (*self._steps, step), self.outline)

    def unread(self) -> Weight:
        """Return an equal Weight that does not hold the values."""
        return Weight(self._source, self._steps, self.outline)

    def array(self) -> Array:
        """Return the values, and keep them for the next reader."""
        if self._array is None:
            self._array = self._compute()
        return self._array

    def tensor(self, external: bool) -> StoredTensor:
        """Return a tensor that is computed when it is written."""
        return StoredTensor.of(self.outline, self.unread(), external)

    def __len__(self) -> int:
        return self.nbytes

    def chunks(self) -> Iterator[memoryview]:
        raw, outline = self._source.raw, self.outline
        scalings = [step for step in self._steps if isinstance(step, _Scaling)]
        if not isinstance(raw, Span) or not scalings or len(scalings) < len(self._steps):
            yield from slabs(self._compute())
            return
        # No step moves an element, so a few rows at a time will do.
        row_bytes = self.nbytes // len(outline)
        rows = max(_BLOCK // row_bytes, 1)
        for number, chunk in enumerate(raw.chunks(rows * row_bytes)):
            block = np.frombuffer(chunk, outline.dtype).reshape(-1, *outline.shape[1:])
            for scaling in scalings:
                block = scaling(block, number * rows)
            yield from slabs(block)

    def read(self) -> bytes:
        return self._compute().tobytes()

    def _compute(self) -> Array:
        array = self._source.array()
        for step in self._steps:
            array = step(array)
        return array


def value_of(tensor: StoredTensor | Sparse) -> Array | Weight:
    """Return a Weight for a large tensor that is sure to be readable, and read any other."""
    if isinstance(tensor, StoredTensor) and isinstance(tensor.raw, Weight):
        return tensor.raw.unread()
    if tensor.nbytes >= LARGE and isinstance(tensor, StoredTensor) and tensor.raw is not None:
        dtype, dims = dtypes.to_numpy(tensor.element_type), tensor.dims
        count = math.prod(dims) if min(dims, default=0) > 0 else 0
        if dtype is not None and not dtype.hasobject and count * dtype.itemsize == tensor.nbytes:
            return Weight(tensor, (), phantom(dtype, dims))
    return tensor.array()


def slabs(array: Array) -> Iterator[memoryview]:
    """Yield an array's bytes in C order, copying only a little at a time."""
    if array.nbytes <= _SLAB:
        yield contiguous(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from slabs(array[0])
    else:
        rows = max(_SLAB * len(array) // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield from slabs(array[start : start + rows])


class Store:
    """Turns results into tensors. Once they fill their share of memory, large ones go to disk.

    Args:
        folder: Where the temporary file goes. With None, everything stays in memory.
        external: Whether the results belong in an external data file.
    """

    def __init__(self, folder: Path | None, external: bool) -> None:
        self._folder, self._external = folder, external
        self._room = MEMORY_FOR_RESULTS
        self._file: IO[bytes] | None = None

    def keep(self, value: Array | Weight) -> StoredTensor:
        """Return a tensor that no longer refers to the value's memory."""
        if isinstance(value, Weight):
            return value.tensor(self._external)
        if value.nbytes >= LARGE and self._folder is not None and not value.dtype.hasobject:
            if value.nbytes > self._room:
                return StoredTensor.of(value, self._spill(value), self._external)
            self._room -= value.nbytes
        return StoredTensor.of(value, None, self._external)

    def _spill(self, array: Array) -> Span:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  (see `close`)
        file = self._file
        start = file.seek(0, 2)
        file.writelines(slabs(array))
        return Span(lambda: nullcontext(file), start, array.nbytes)

    def close(self) -> None:
        """Delete the temporary file."""
        if self._file is not None:
            self._file.close()
