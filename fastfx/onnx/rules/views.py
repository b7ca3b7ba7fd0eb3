"""Merge the operators that only change a shape, and give them constant targets.

In a Reshape's target, 0 copies the input's size and -1 takes what is left. So a target can be
constant while sizes vary. But -1 is undefined beside a size of 0, and so the two are combined only
where that size is never 0, or where the model did the same already.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fastfx.onnx.rules.kinds import VIEWS
from fastfx.onnx.rules.reading import Call, Op, Shape, any_of, root_call, rule
from fastfx.onnx.shapes import sizes
from fastfx.rewrite import ANY, Value


class View(NamedTuple):
    """One node that changes a shape, with its arguments by name. With no `op_type`, no node."""

    op_type: str
    arguments: dict[str, Any]

    def of(self, op: Op, x: Value) -> Any:
        """Emit it."""
        return getattr(op, self.op_type)(x, **self.arguments) if self.op_type else x


def find_view(source: Shape | None, shape: Shape | None, last: Call | None = None) -> View | None:
    """Return a node that turns one shape into another of as many elements, at every size.

    Args:
        last: The node that gives `shape` now. If its target serves, that may be a computed one.
    """
    if source is None or shape is None:
        return None
    if source == shape:
        return View("", {})
    if axes := _added_axes(source, shape):
        return View("Unsqueeze", {"axes": axes})
    if axes := _added_axes(shape, source):
        return View("Squeeze", {"axes": axes})
    wanted = target_of(last)
    # Under allowzero, onnxruntime does take -1 beside a 0, so such a target excuses nothing.
    excuse = None if last is not None and last.get("allowzero") else wanted
    if (target := _constant_target(source, shape, excuse)) is not None:
        return View("Reshape", {"shape": target})
    for axis in range(len(source) + 1 if len(shape) == 2 else 0):
        if shape == (sizes.product(source[:axis]), sizes.product(source[axis:])):
            return View("Flatten", {"axis": axis})
    if last is not None and last.op_type == "Reshape" and _copies_alike(last, wanted, source):
        return View("Reshape", {"shape": last.get("shape"), **last.schema.attributes})
    return None


def _added_axes(short: Shape, long: Shape) -> list[int] | None:
    """Return where `long` has axes of size 1 that `short` lacks, if that is all that differs."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        position = axis - len(axes)
        if position == len(short) or short[position] != size:
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) else None


def target_of(call: Call | None) -> list[sizes.Size] | None:
    """Return the elements of a Reshape's target, if they are followed."""
    if call is None or call.op_type != "Reshape":
        return None
    target: list[sizes.Size] | None = call.get("shape").type.facts.sizes()
    return target


def _constant_target(
    source: Shape, shape: Shape, wanted: list[sizes.Size] | None
) -> list[int] | None:
    """Spell a shape in positive sizes, 0 and -1. `wanted` is how the model spells it now."""
    target = [
        size
        if isinstance(size, int) and size > 0
        else 0
        if source[axis : axis + 1] == (size,)
        else -1
        for axis, size in enumerate(shape)
    ]
    if -1 not in target:
        return target
    if target.count(-1) > 1:
        return None
    if wanted is not None and len(wanted) == len(target) and wanted[target.index(-1)] == -1:
        return target
    copied = (size for size, entry in zip(shape, target, strict=True) if entry == 0)
    return target if all(sizes.low(size) > 0 for size in copied) else None


def _copies_alike(reshape: Call, target: list[sizes.Size] | None, source: Shape | None) -> bool:
    """Tell whether a Reshape's target means the same for another input."""
    if reshape.get("allowzero"):
        return True
    before, after = reshape.inputs[0].shape or (), source or ()
    return target is not None and all(
        size == -1
        or sizes.low(size) > 0
        or (axis < len(before) and before[axis : axis + 1] == after[axis : axis + 1])
        for axis, size in enumerate(target)
    )


def _view_chain(op: Op, x: Any) -> Any:
    return any_of(op, VIEWS, any_of(op, VIEWS, x, *ANY, **ANY), **ANY)


@rule(_view_chain, exact=True, shared=True)
def view_chain(op: Op, x: Value) -> Any:
    last = root_call(op)
    if view := find_view(x.shape, op.root.shape, last):
        return view.of(op, x)
    is_absolute = last.op_type == "Reshape" and _copies_alike(last, target_of(last), x.shape)
    return last.repeat(op, x) if is_absolute else None


@rule(lambda op, x, target: op.Reshape(x, target, **ANY), exact=True)
def constant_target(op: Op, x: Value, target: Value) -> Any:
    view = None if target.is_constant else find_view(x.shape, op.root.shape, root_call(op))
    return view.of(op, x) if view and not isinstance(view.arguments.get("shape"), Value) else None


RULES = (view_chain, constant_target)
