"""Large tensors during a fold, kept out of memory for as long as can be.

A weight is read only when a kernel needs its values. Rearranging it, as Transpose does, needs
none: that is put off until the result is written. Other large results wait in a temporary file.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np

from fastfx.onnx.kernels import dtypes
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.operators import Sparse
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.wire import Span

LARGE = 1 << 16
MEMORY_FOR_RESULTS = 1 << 25
_SLAB = 1 << 21
_STRIP = 32

Step = Callable[[Array], Array]


def phantom(dtype: dtypes.DType, shape: tuple[int, ...]) -> Array:
    """Return an array that has a type and a shape, and takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class Weight:
    """A large stored tensor, and the rearrangements to be made of it once it is read.

    It is also a piece of output, in the sense of `wire`.
    """

    def __init__(self, source: Tensor, steps: tuple[Step, ...], outline: Array) -> None:
        self._source, self._steps = source, steps
        #: A phantom of the result.
        self.outline = outline
        self.nbytes = outline.nbytes
        self._array: Array | None = None

    def rearranged(self, step: Step) -> Weight:
        """Return the Weight after one more step, which is tried on the outline now."""
        return Weight(self._source, (*self._steps, step), step(self.outline))

    def array(self) -> Array:
        """Return the values, and keep them for the next reader."""
        if self._array is None:
            self._array = self._compute()
        return self._array

    def tensor(self, external: bool) -> Tensor:
        """Return a tensor that is computed when it is written."""
        return Tensor.of(self.outline, Weight(self._source, self._steps, self.outline), external)

    def __len__(self) -> int:
        return self.nbytes

    def chunks(self) -> Iterator[memoryview]:
        return slabs(self._compute())

    def read(self) -> bytes:
        return self._compute().tobytes()

    def _compute(self) -> Array:
        array = self._source.array()
        for step in self._steps:
            array = step(array)
        return array


def value_of(tensor: Tensor | Sparse) -> Array | Weight:
    """Return a Weight for a large tensor that is sure to be readable, and read any other."""
    if tensor.nbytes >= LARGE and isinstance(tensor, Tensor) and tensor.raw is not None:
        dtype, dims = dtypes.to_numpy(tensor.element_type), tensor.dims
        count = math.prod(dims) if min(dims, default=0) > 0 else 0
        if dtype is not None and not dtype.hasobject and count * dtype.itemsize == tensor.nbytes:
            return Weight(tensor, (), phantom(dtype, dims))
    return tensor.array()


def slabs(array: Array) -> Iterator[memoryview]:
    """Yield an array's bytes in C order, copying only a little at a time."""
    if array.nbytes <= _SLAB:
        yield _contiguous(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from slabs(array[0])
    else:
        rows = max(_SLAB * len(array) // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield from slabs(array[start : start + rows])


def _contiguous(array: Array) -> Array:
    if array.size < 8 * array.shape[-1] or array.strides[-1] <= array.itemsize:
        return np.ascontiguousarray(array)
    # A transposed array is copied in strips, so that each line of the cache is used before it goes.
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _STRIP):
        copy[..., start : start + _STRIP] = array[..., start : start + _STRIP]
    return copy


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

    def keep(self, value: Array | Weight) -> Tensor:
        """Return a tensor that no longer refers to the value's memory."""
        if isinstance(value, Weight):
            return value.tensor(self._external)
        if value.nbytes >= LARGE and self._folder is not None and not value.dtype.hasobject:
            if value.nbytes > self._room:
                return Tensor.of(value, self._spill(value), self._external)
            self._room -= value.nbytes
        return Tensor.of(value, None, self._external)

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
