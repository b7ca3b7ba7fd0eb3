"""Convolution, pooling and transforms: operators that slide a window along some axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastfx.onnx.shapes.facts import INT32, INT64, Facts, Shape, Unknown, static
from fastfx.onnx.shapes.operators.products import of_rank
from fastfx.onnx.shapes.registry import Disputed, Inferred, fixed, like, require, shape_rule
from fastfx.onnx.shapes.sizes import Size, at_least, divide, floor_divide, product


class _Window(NamedTuple):
    """How a window slides along one axis. `span` counts the gaps that dilation leaves."""

    length: Size
    span: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def room(self) -> Size:
        """How far the window can move."""
        return self.length + self.before + self.after - self.span


def _windows(
    lengths: Shape,
    auto_pad: str,
    *,
    kernel_shape: Sequence[int],
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Iterator[_Window]:
    rank = len(lengths)
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Unknown
    if auto_pad != "NOTSET" and any(pads):
        raise Unknown
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    for length, taps, stride, dilation, before, after in zip(
        lengths,
        kernel_shape,
        strides or ones,
        dilations or ones,
        pads[:rank],
        pads[rank:],
        strict=True,
    ):
        require(min(taps, stride, dilation) > 0)
        yield _Window(length, (taps - 1) * dilation + 1, stride, dilation, before, after)


def _positions(window: _Window, auto_pad: str, ceil_mode: int = 0) -> Size | Disputed | None:
    """Return how many places a window takes."""
    length, stride, room = window.length, window.stride, window.room
    if auto_pad.startswith("SAME"):  # Runtimes differ on whether the padding allows for dilation.
        is_plain = window.dilation == 1 and not (ceil_mode and stride > window.span)
        return floor_divide(length + stride - 1, stride) if is_plain else None
    if isinstance(room, int) and room < 0 and not (ceil_mode and room > -stride):
        return None
    if not ceil_mode:
        return divide(room, stride) + 1
    count = floor_divide(room + stride - 1, stride) + 1
    if window.after + stride <= window.span:  # No window can start past the input.
        return count
    if not (isinstance(count, int) and isinstance(length, int)):
        return None
    return Disputed(count - 1) if (count - 1) * stride >= length + window.before else count


@shape_rule("AveragePool LpPool MaxPool", like(0), fixed(INT64))
def pool(
    x: Facts,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    p: int = 2,
    **window: Any,
) -> list[Inferred]:
    """Give the pooled values, and the places of the maxima."""
    windows = _windows(x.dims[2:], auto_pad, **window)
    return [(*x.dims[:2], *[_positions(w, auto_pad, ceil_mode) for w in windows])] * 2


@shape_rule("Conv")
@shape_rule("ConvInteger", fixed(INT32))
def conv(
    x: Facts,
    weights: Facts,
    *_: Facts | None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    **window: Any,
) -> Inferred:
    """Give one channel for each filter."""
    window.setdefault("kernel_shape", static(weights.dims[2:]))
    batch, _channels, *lengths = of_rank(x, len(weights.dims))
    windows = _windows(tuple(lengths), auto_pad, **window)
    return batch, weights.dims[0], *[_positions(w, auto_pad) for w in windows]


@shape_rule("QLinearConv", like(7))
def _quantized_conv(*inputs: Facts, **attributes: Any) -> Inferred:
    return conv(inputs[0], inputs[3], **attributes)


@shape_rule("ConvTranspose")
def _conv_transpose(
    x: Facts,
    weights: Facts,
    *_: Facts | None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **window: Any,
) -> Inferred:
    window.setdefault("kernel_shape", static(weights.dims[2:]))
    windows = list(_windows(x.dims[2:], auto_pad, **window))
    leading = x.dims[0], weights.dims[1] * group
    if output_shape:
        if len(output_shape) != len(windows):
            raise Unknown
        # The onnx package gives up half-way on an output that is shorter than the input.
        is_plain = all(map(at_least, output_shape, x.dims[2:]))
        return tuple(size if is_plain else Disputed(size) for size in (*leading, *output_shape))
    extras = zip(windows, output_padding or [0] * len(windows), strict=True)
    return *leading, *[_stretched(window, auto_pad, extra) for window, extra in extras]


def _stretched(window: _Window, auto_pad: str, extra: int) -> Size | Disputed:
    """Return the length of a ConvTranspose's output along one axis."""
    full = (window.length - 1) * window.stride + window.span + extra
    if not auto_pad.startswith("SAME"):
        return full - window.before - window.after
    size = window.length * window.stride if window.span + extra >= window.stride else full
    return Disputed(size) if extra else size


@shape_rule("Col2Im")
def _col2im(x: Facts, image: Facts, block: Facts, **window: object) -> Inferred:
    batch, columns, _ = x.dims
    return batch, divide(columns, product(block.listed)), *image.listed


@shape_rule("STFT")
def _stft(
    signal: Facts,
    step: Facts,
    window: Facts | None = None,
    frame: Facts | None = None,
    /,
    *,
    onesided: int | None = None,
) -> Inferred:
    if onesided is None or (frame is None and window is None):
        raise Unknown
    (length,) = frame.listed if frame is not None else window.dims if window else ()
    (stride,) = static(step.listed)
    batch, samples, _ = signal.dims
    bins = floor_divide(length, 2) + 1 if onesided else length
    return batch, divide(samples - length, stride) + 1, bins, 2
