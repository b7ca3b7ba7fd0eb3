"""Decline the merges whose new constant the fold would not store.

The arithmetic on constants would stay in the model, and run on every call.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fastfx.onnx.kernels import Declined
from fastfx.onnx.model.weights import value_of
from fastfx.onnx.rules.reading import Op, static_size
from fastfx.rewrite import NoMatch, Value


def refuse_second_copy(op: Op, layer: Value, weight: Value, *operands: Value) -> None:
    """Decline unless a layer's weight would be stored, with some operands merged into it."""
    node, merge = weight.node, _merge(op, layer, (weight, *operands))
    if node.op == "get_attr":
        try:
            value_of(op.language.model.constants[node.target])
        except Declined as reason:
            raise NoMatch(f"the weight cannot be read: {reason}") from None
    if _is_stored(op, merge, [layer], [weight], static_size(weight.shape) or 0):
        return
    if node.op == "get_attr" or op.language.awaits_fold(node):
        raise NoMatch("the weight has another use, and would be stored twice")
    raise NoMatch("the weight is computed from another, and a stored copy would be larger")


def refuse_growth(op: Op, inner: Value, count: int, *operands: Value | None) -> None:
    """Decline unless the constant of so many elements that some operands make would be stored.

    Args:
        inner: The first of the calls that read the operands. The root is the last.
    """
    given = [operand for operand in operands if operand is not None]
    calls = [inner, op.root, *map(op.value_of, inner.node.users)]
    if not _is_stored(op, _merge(op, inner, given), calls, given, count):
        raise NoMatch("the merged constant would make the file larger")


def _merge(op: Op, inner: Value, operands: Sequence[Value]) -> Hashable:
    """Return what two merges have in common if they give the same constant."""
    return op.root.node.target, inner.node.target, *(operand.node for operand in operands)


def _is_stored(
    op: Op, merge: Hashable, calls: Sequence[Value], operands: Sequence[Value], count: int
) -> bool:
    """Tell whether a merge frees an operand as large as its result, or the budget has room.

    Calls that share an operand free it if all make the same merge. Each is declined until the last
    has asked, and the next sweep takes the others.
    """
    language = op.language
    language.wanted_merges.update((call.node, merge) for call in calls)
    for operand in operands:
        node = operand.node
        if (static_size(operand.shape) or 0) < count:
            continue
        if (node.op == "get_attr" or language.awaits_fold(node)) and all(
            (user, merge) in language.wanted_merges
            or (language.awaits_fold(user) and op.value_of(user).is_constant)
            for user in node.users
        ):
            return True
    return bool(language.reserve(merge, count * operands[0].dtype.itemsize))
