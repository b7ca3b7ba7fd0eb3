"""Operators that select elements by index or by value, or sample them at coordinates."""

from __future__ import annotations

from fastfx.onnx.kernels.operands import axis_index
from fastfx.onnx.shapes.facts import INT64, Facts, Unknown, static
from fastfx.onnx.shapes.registry import Inferred, fixed, like, replaced, require, same, shape_rule
from fastfx.onnx.shapes.sizes import Size, high, low


@shape_rule("Gather")
def gather(x: Facts, indices: Facts, *, axis: int = 0) -> Inferred:
    """Replace one axis by the indices' axes."""
    return replaced(x.dims, axis, *indices.dims)


@shape_rule("GatherElements")
def _gather_elements(x: Facts, indices: Facts, *, axis: int = 0) -> Inferred:
    return indices.dims


@shape_rule("GatherND")
def _gather_nd(x: Facts, indices: Facts, *, batch_dims: int = 0) -> Inferred:
    (depth,) = static(indices.dims[-1:])
    require(batch_dims + depth <= len(x.dims))
    return indices.dims[:-1] + x.dims[batch_dims + depth :]


@shape_rule("Compress")
def _compress(x: Facts, condition: Facts, *, axis: int | None = None) -> Inferred:
    return (None,) if axis is None else replaced(x.dims, axis, None)


@shape_rule("NonZero", fixed(INT64))
def _non_zero(x: Facts) -> Inferred:
    # Runtimes differ on a scalar, which has one coordinate or none.
    return len(x.shape) if x.shape else None, None


@shape_rule("TopK", like(0), fixed(INT64))
def _top_k(
    x: Facts, count: Facts | None = None, /, *, k: Size = 0, axis: int = -1, **order: int
) -> list[Inferred]:
    if count is not None:
        (k,) = count.listed
    require(high(k) > 0 and low(k) <= high(x.dims[axis_index(axis, len(x.dims))]))
    return [replaced(x.dims, axis, k)] * 2


@shape_rule("Unique", like(0), fixed(INT64))
def _unique(x: Facts, *, axis: int | None = None, sorted: int = 1) -> list[Inferred]:
    return [(None,) if axis is None else replaced(x.dims, axis, None), (None,), (None,), (None,)]


@shape_rule("NonMaxSuppression", fixed(INT64))
def _non_max_suppression(*_: Facts | None, center_point_box: int = 0) -> Inferred:
    return None, 3


@shape_rule("GridSample")
def grid_sample(x: Facts, grid: Facts, **interpolation: object) -> Inferred:
    """Sample each channel at a grid's points."""
    return same(x.dims[0], grid.dims[0]), x.dims[1], *grid.dims[1:-1]


@shape_rule("AffineGrid")
def _affine_grid(theta: Facts, size: Facts, *, align_corners: int = 0) -> Inferred:
    batch, _, *lengths = size.listed
    if len(lengths) not in (2, 3):
        raise Unknown
    return batch, *lengths, len(lengths)


@shape_rule("RoiAlign")
def _roi_align(
    x: Facts,
    regions: Facts,
    images: Facts,
    *,
    output_height: int = 1,
    output_width: int = 1,
    **interpolation: object,
) -> Inferred:
    return same(regions.dims[0], images.dims[0]), x.dims[1], output_height, output_width
