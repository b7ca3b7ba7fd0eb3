"""Shorten chains of transposes and views.

Such a chain cuts the input's axes into *factors*, reorders them, and joins them into new axes. It
therefore never needs more than a view, one Transpose and another view, and often needs less.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

from fastfx.onnx.rules.kinds import ELEMENTWISE, EXACT_ELEMENTWISE, LAYOUTS, VIEWS
from fastfx.onnx.rules.reading import (
    Call,
    Op,
    Shape,
    any_of,
    axes_of,
    has_one_use,
    is_scalar,
    producer,
    root_call,
    rule,
)
from fastfx.onnx.rules.views import View, find_view, target_of
from fastfx.onnx.shapes import sizes
from fastfx.rewrite import ANY, Value

_MAX_CHAIN = 8


class Factor(NamedTuple):
    """A part of an input axis. Places sort as in the input, and start with the axis."""

    place: tuple[int, ...]
    size: sizes.Size


#: The factors that make up one axis. An axis of size 1 has none.
Axis = list[Factor]


class Route(NamedTuple):
    """A view, a Transpose and a view, any of which may do nothing."""

    before: View
    perm: list[int]
    after: View

    @property
    def transposes(self) -> bool:
        return self.perm != sorted(self.perm)

    @property
    def length(self) -> int:
        return bool(self.before.op_type) + self.transposes + bool(self.after.op_type)

    def of(self, op: Op, x: Value) -> Any:
        """Emit it."""
        x = self.before.of(op, x)
        return self.after.of(op, op.Transpose(x, perm=self.perm) if self.transposes else x)


def permutation(transpose: Call) -> list[int] | None:
    """Return a Transpose's order of axes, if it is known."""
    rank, perm = transpose.inputs[0].rank, transpose.get("perm")
    if perm is None:
        return None if rank is None else list(range(rank))[::-1]
    return axes_of(perm, len(perm)) if rank in (None, len(perm)) else None


@rule(
    lambda op, x: op.Transpose(op.Transpose(x, _outputs=["inner"], **ANY), **ANY),
    exact=True,
    shared=True,
)
def transpose_chain(op: Op, x: Value, inner: Value) -> Any:
    call = producer(op, inner)
    first, second = call and permutation(call), permutation(root_call(op))
    if first is None or second is None or len(first) != len(second):
        return None
    perm = [first[axis] for axis in second]
    return x if perm == sorted(perm) else op.Transpose(x, perm=perm)


@rule(lambda op: any_of(op, LAYOUTS, ANY, **ANY), exact=True)
def layout_chain(op: Op) -> Any:
    """Functions of single elements may lie in the chain, and then follow it."""
    steps = _chain(op)
    for start in range(len(steps) - 1):
        layouts = [step for step in steps[start:] if step.op_type in LAYOUTS]
        if steps[start] is not layouts[0] or len(layouts) < 2:
            continue
        route = min(_routes(layouts), key=lambda route: route.length, default=None)
        if route is not None and route.length < len(layouts):
            value = route.of(op, layouts[0].inputs[0])
            for step in steps[start:]:
                value = value if step.op_type in LAYOUTS else _apply(op, step, value)
            return value
    return None


def _chain(op: Op) -> list[Call]:
    """Return the calls that lead to the root and to nothing else, in their order."""
    members = LAYOUTS | {"Clip"} | (EXACT_ELEMENTWISE if op.exact else ELEMENTWISE)
    steps = [root_call(op)]
    value = steps[0].inputs[0]
    while len(steps) < _MAX_CHAIN and has_one_use(value) and (step := producer(op, value, members)):
        tensors = step.inputs[:1] if step.op_type in LAYOUTS else _tensors(step)
        if len(tensors) != 1:
            break
        steps.append(step)
        value = tensors[0]
    return steps[::-1]


def _tensors(call: Call) -> list[Value]:
    return [value for value in call.inputs if value is not None and not is_scalar(value, 0)]


def _apply(op: Op, function: Call, x: Value) -> Any:
    (old,) = _tensors(function)
    return function.repeat(op, *(x if value == old else value for value in function.inputs))


def _routes(layouts: Sequence[Call]) -> Iterator[Route]:
    """Yield some ways to do what a chain does."""
    source, shape = layouts[0].inputs[0].shape, layouts[-1].value.shape
    if source is None or shape is None or 0 in source:
        return
    factors = [Factor((axis,), size) for axis, size in enumerate(source) if size != 1]
    current: Shape | None = source
    for step in layouts:
        if step.op_type in VIEWS:
            current = _shape_unless_empty(step, sizes.product(source))
            continue
        axes, perm = _cut(factors, current), permutation(step)
        if axes is None or perm is None or len(perm) != len(axes):
            return
        factors = [factor for axis in perm for factor in axes[axis]]
        current = _sizes([axes[axis] for axis in perm])
    # The axes that the one Transpose moves may be the input's, the result's, or as few as can be.
    runs = _runs(factors)
    if len(runs) < 2:
        if view := find_view(source, shape, layouts[-1]):
            yield Route(view, [], View("", {}))
        return
    yield from _input_route(source, factors, shape, layouts[-1])
    for axes in (_cut(factors, shape), runs):
        if axes is not None and (perm := _order(axes)) is not None:
            moved = _sizes(axes)
            before = find_view(source, tuple(moved[perm.index(n)] for n in range(len(perm))))
            after = find_view(moved, shape, layouts[-1])
            if before and after:
                yield Route(before, perm, after)


def _shape_unless_empty(view: Call, count: sizes.Size) -> Shape | None:
    """Return a view's shape, taking a computed size of 0 in its target for 0 and not for a copy.

    `_cut` accepts only sizes that divide the count, so this can be wrong only where the tensor has
    no elements, whose order does not matter.
    """
    target = target_of(view)
    if target is None or 0 in target:
        return view.value.shape
    rest = sizes.quotient(count, sizes.product([size for size in target if size != -1]))
    return view.value.shape if rest is None else tuple(rest if n == -1 else n for n in target)


def _input_route(source: Shape, factors: list[Factor], shape: Shape, last: Call) -> Iterator[Route]:
    """Yield the route that transposes the input as it is, if no axis of it is torn apart."""
    order = list(dict.fromkeys(factor.place[0] for factor in factors))
    if factors != sorted(factors, key=lambda factor: (order.index(factor.place[0]), factor.place)):
        return
    units = [axis for axis, size in enumerate(source) if size == 1]
    if len(shape) == len(source) and shape.count(1) == len(units):
        order = [(units if size == 1 else order).pop(0) for size in shape]
    order = units + order
    if after := find_view(tuple(source[axis] for axis in order), shape, last):
        yield Route(View("", {}), order, after)


def _cut(factors: list[Factor], shape: Shape | None) -> list[Axis] | None:
    """Deal factors out to the axes of a shape, splitting those that span two."""
    pending, axes = factors[::-1], []
    for size in shape or ():
        axis: Axis = []
        while size != 1:
            if not pending:
                return None
            place, whole = pending.pop()
            if (left := sizes.quotient(size, whole)) is not None:
                axis.append(Factor(place, whole))
                size = left
            elif (rest := sizes.quotient(whole, size)) is not None:
                axis.append(Factor((*place, 0), size))
                pending.append(Factor((*place, 1), rest))
                size = 1
            else:
                return None
        axes.append(axis)
    return None if pending or shape is None else axes


def _successors(factors: list[Factor]) -> dict[Factor, Factor]:
    """Return the factor that follows each in the input."""
    return dict(pairwise(sorted(factors, key=lambda factor: factor.place)))


def _runs(factors: list[Factor]) -> list[Axis]:
    """Group the factors that are neighbours in the input too."""
    following = _successors(factors)
    runs: list[Axis] = []
    for factor in factors:
        if not runs or following.get(runs[-1][-1]) != factor:
            runs.append([])
        runs[-1].append(factor)
    return runs


def _order(axes: list[Axis]) -> list[int] | None:
    """Return each axis's position in the input's order, if its factors are neighbours there."""
    following = _successors(list(chain(*axes)))
    if any(following.get(a) != b for axis in axes for a, b in pairwise(axis)):
        return None
    ranked = sorted(range(len(axes)), key=lambda n: axes[n][0].place if axes[n] else ())
    return [ranked.index(n) for n in range(len(axes))]


def _sizes(axes: list[Axis]) -> Shape:
    return tuple(sizes.product([factor.size for factor in axis]) for axis in axes)


def _transposed_operands(op: Op, a: Any, b: Any, perm: Any, attributes: Any) -> Any:
    operands = op.Transpose(a, perm=perm), op.Transpose(b, perm=perm)
    return any_of(op, ("Add", "Concat", "Div", "Max", "Min", "Mul", "Sub"), *operands, **attributes)


@rule(_transposed_operands, exact=True)
def transposed_operands(op: Op, a: Value, b: Value, perm: list[int], attributes: Any) -> Any:
    """Transpose one result in place of two operands."""
    if "axis" in attributes:
        return op.Transpose(op.Concat(a, b, axis=perm[attributes["axis"]]), perm=perm)
    return op.Transpose(root_call(op).repeat(op, a, b), perm=perm)


RULES = (transpose_chain, layout_chain, transposed_operands)
