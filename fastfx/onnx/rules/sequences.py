"""Replace sequences of a known length by their tensors."""

from __future__ import annotations

from typing import Any

from fastfx.ir.node import Node
from fastfx.onnx.rules.reading import Op, axis_of, integers, opset_of, producer, root_call, rule
from fastfx.rewrite import ANY, Value, either


@rule(lambda op, x: op.SplitToSequence(x, **ANY), exact=True)
def split_to_sequence(op: Op, x: Value) -> Any:
    """A sequence that is only indexed becomes a Split, and `sequence_item` then indexes that."""
    call, items = root_call(op), op.root.type.facts.items
    axis = axis_of(call.get("axis"), x.rank)
    if not items or axis is None or not all(_picks_item(op, user) for user in op.root.node.users):
        return None
    if call.get("split") is None and not call.get("keepdims"):
        return op.SequenceConstruct(*(op.Gather(x, n, axis=axis) for n in range(len(items))))
    split: Any = [item.shape and item.shape[axis] for item in items]
    if not all(isinstance(size, int) for size in split):
        split = call.get("split")
        if split is None or split.rank != 1 or split.dtype != "int64" or opset_of(op) < 13:
            return None
    if len(items) == 1:
        return op.SequenceConstruct(x)
    return op.SequenceConstruct(*op.Split(x, split=split, axis=axis, _outputs=len(items)))


def _picks_item(op: Op, node: Node) -> bool:
    call = producer(op, op.value_of(node), ("SequenceAt",))
    return call is not None and integers(call.get("position")) is not None


@rule(
    lambda op, items, at: op.SequenceAt(op.SequenceConstruct(*items), at), exact=True, shared=True
)
def sequence_item(items: list[Value], at: Value) -> Value | None:
    position = integers(at)
    return items[position[0]] if position and -len(items) <= position[0] < len(items) else None


def _appended(op: Op, items: Any, last: Any) -> Any:
    sequence = either(op.SequenceConstruct(*items), op.SequenceEmpty(**ANY))
    return op.SequenceInsert(sequence, last)


@rule(_appended, exact=True)
def sequence_append(op: Op, items: list[Value] | None, last: Value) -> Any:
    return op.SequenceConstruct(*items or (), last)


@rule(
    lambda op, items, axis: op.ConcatFromSequence(op.SequenceConstruct(*items), axis=axis),
    exact=True,
    shared=True,
)
def concat_from_sequence(op: Op, items: list[Value], axis: int) -> Any:
    return op.Concat(*items, axis=axis)


RULES = (split_to_sequence, sequence_item, sequence_append, concat_from_sequence)
