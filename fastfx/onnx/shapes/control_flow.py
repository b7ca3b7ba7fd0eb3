"""What is known of the inputs of a subgraph, and of the outputs of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.model.operators import INT, Operator
from fastfx.onnx.shapes.facts import BOOL, Facts
from fastfx.onnx.shapes.sizes import Size, low, unknown

# Before this opset, the checker demands that the branches of an If give equal shapes.
_BRANCHES_MAY_DIFFER = 11
_FIRST_SCAN_WITHOUT_BATCH = 9


def taken_branch(operator: Operator, condition: Facts) -> Scope | None:
    """Return the branch that a well-formed If takes on a constant condition."""
    if (operator.opset or 0) > kernels.NEWEST_OPSET or (value := _truth(condition)) is None:
        return None
    attribute = operator.attribute("then_branch" if value else "else_branch")
    branch = attribute.parts[0][1] if attribute and len(attribute.parts) == 1 else None
    if not isinstance(branch, Scope) or branch.inputs or branch.pinned:
        return None
    return branch if len(branch.outputs) == len(operator.present) else None


def _truth(condition: Facts) -> bool | None:
    value = condition.elements if condition.constant and condition.element_type == BOOL else None
    return None if value is None or value.size != 1 else bool(value.item())


def either(node: Node, a: Facts, b: Facts) -> Facts:
    """Return what holds for a value that is one of two."""
    element_type = a.element_type or b.element_type
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Facts(element_type, cause=a.cause or b.cause or node)
    pairs = zip(a.shape, b.shape, strict=True)
    return Facts(element_type, tuple(x if x == y else unknown(node) for x, y in pairs))


def weakened(loop: Node, initial: Facts, assumed: Facts, result: Facts) -> Facts:
    """Return what is assumed of a carried value, less what an iteration does not keep.

    If nothing is lost, that is `assumed` itself.
    """
    if assumed.shape is None or initial.shape is None:
        return assumed
    if result.shape is None or len(result.shape) != len(assumed.shape):
        return Facts(assumed.element_type, cause=loop)
    sizes = zip(initial.shape, assumed.shape, result.shape, strict=True)
    shape = tuple(unknown(loop) if first == now != after else now for first, now, after in sizes)
    return assumed if shape == assumed.shape else Facts(assumed.element_type, shape)


def branches_conflict(operator: Operator, a: Facts, b: Facts) -> bool:
    """Tell whether the checker refuses an If whose branches give these values."""
    if (operator.opset or 0) >= _BRANCHES_MAY_DIFFER or a.shape is None or b.shape is None:
        return False
    pairs = zip(a.shape, b.shape, strict=False)
    return len(a.shape) != len(b.shape) or any(
        type(x) is type(y) is int and x != y for x, y in pairs
    )


def captured_values(model: Model, body: Scope) -> list[Node]:
    """Return the values from outside a subgraph on which its outputs depend."""
    captured: list[Node] = []
    seen, pending = {body.end}, [body.end]
    while pending:
        for value in pending.pop().all_input_nodes:
            if value not in seen:
                seen.add(value)
                scope: Scope | None = model.origins[value].scope
                while scope is not None and scope is not body:
                    scope = scope.parent
                (captured if scope is None else pending).append(value)
    return captured


class Iteration:
    """A Loop, or a Scan along first axes: how its inputs, its body's and its outputs line up.

    Attributes:
        initial: The first values of those that each iteration hands to the next.
        count: The number of iterations if there is sure to be one, which may be a new symbol.
    """

    def __init__(self, node: Node, inputs: Sequence[Facts | None]) -> None:
        operator = node.target
        self._node, self._is_loop = node, operator.standard == "Loop"
        self._slices: list[Facts] = []
        self.count: Size | None = None
        given = [x or Facts(cause=node) for x in inputs]
        if self._is_loop:
            self.initial = given[2:]
            limit, condition = (*inputs, None, None)[:2]
            trips = [1] if limit is None else limit.sizes() or [0]
            if low(trips[0]) >= 1 and (condition is None or _truth(condition)):
                self.count = unknown(node, low=1)
            return
        length = _scanned_inputs(operator)
        if not 0 < length <= len(given):
            self.initial = []
            return
        self.initial, sequences = given[:-length], given[-length:]
        self._slices = [
            Facts(x.element_type, x.shape[1:]) if x.shape else Facts(x.element_type, cause=node)
            for x in sequences
        ]
        self.count = next((x.shape[0] for x in sequences if x.shape and low(x.shape[0]) >= 1), None)

    def body_inputs(self, carried: Sequence[Facts]) -> list[Facts | None]:
        """Return the facts of the body's inputs, or None for one that has only its declaration."""
        return [*[None, None] * self._is_loop, *carried, *self._slices]

    def handed_on(self, results: Sequence[Facts]) -> Sequence[Facts]:
        """Return those of the body's outputs that the next iteration gets."""
        return results[self._is_loop :][: len(self.initial)]

    def outputs(self, results: Sequence[Facts]) -> tuple[Facts, ...]:
        """Return the node's outputs, given what holds for the body's in every iteration."""
        last = [
            either(self._node, *pair)
            for pair in zip(self.initial, self.handed_on(results), strict=False)
        ]
        # With no iteration, a runtime makes up the shape of a stacked output.
        stacked = [
            Facts(y.element_type, cause=self._node)
            if self.count is None or y.shape is None
            else Facts(y.element_type, (self.count, *y.shape))
            for y in results[self._is_loop + len(self.initial) :]
        ]
        return (*last, *stacked)


def _scanned_inputs(scan: Operator) -> int:
    """Return how many inputs a Scan slices along their first axes, or 0 for any other form."""
    count = scan.attribute("num_scan_inputs")
    if count is None or count.type != INT or count.reference or len(scan.attributes) != 2:
        return 0
    return int(count.value()) if (scan.opset or 0) >= _FIRST_SCAN_WITHOUT_BATCH else 0
