"""Infer types, symbolic shapes and small constants, on demand and once for each node.

Shapes follow from the model's inputs alone. Those that the file declares for other values are not
used: they go stale when someone makes an input dynamic, and a loop's body declares the shapes of
its first iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import getitem, itemgetter
from typing import Any

from fastfx.ir.node import Node
from fastfx.onnx.evaluation.lazy import LazyValue
from fastfx.onnx.io.reader import MAX_NESTING
from fastfx.onnx.model.model import Model, Scope, scope_end
from fastfx.onnx.model.operators import Attribute, Operator, Sparse
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.model.weights import value_of
from fastfx.onnx.shapes.calls import CallInference
from fastfx.onnx.shapes.control_flow import (
    Iteration,
    branches_conflict,
    captured_values,
    either,
    taken_branch,
    weakened,
)
from fastfx.onnx.shapes.facts import Facts
from fastfx.onnx.shapes.sizes import Size, unknown
from fastfx.onnx.shapes.walk import Walk

#: The most nodes that are visited again, for the calls of functions and the bodies of loops.
MAX_REVISITS = 200_000
_LEAST_REVISITS = 20  # What one visit to a body costs, however small it is.


class Inference(Walk):
    """Gives the `Facts` of any node of a model's graph, also of one that is added later.

    It never edits the graph. Facts stay true for as long as their node keeps its value.

    Args:
        stays: Tells the nodes that must not fold. Their shapes are known, but not their values.

    Attributes:
        invalid: The nodes found so far whose inputs do not fit them, so that they cannot run.
    """

    def __init__(self, model: Model, stays: Callable[[Node], bool] = lambda node: False) -> None:
        self.invalid: list[Node] = []
        self._model, self.stays = model, stays
        self._named: dict[str, Size] = {}
        # Each call of a function, and each trial of a loop's body, has an Inference of its own.
        self._root, self._depth, self._revisits = self, 0, 0
        self._given: Mapping[str, Attribute] | None = None
        self._body_inputs: dict[Scope, dict[Node, Facts | None]] = {}

    def forget(self, node: Node) -> None:
        """Infer a node again when it is next asked about, because it was changed in place."""
        self._facts.pop(node, None)

    def taken_branch(self, node: Node) -> Scope | None:
        """Return the branch that an If is sure to take."""
        if len(node.args) != 1 or node.args[0] is None or self.stays(node):
            return None
        return taken_branch(node.target, self[node.args[0]])

    def _needs(self, node: Node) -> Iterator[Node]:
        """Give the nodes to infer first. Of an If's branches, that is only one that may run."""
        if node.target is getitem:
            return iter(node.args[:1])
        if node.op == "placeholder" and (loop := self._loop_of(node)):
            body = loop.target.scopes[0]
            known = body in self._body_inputs
            return iter(() if known else (*loop.args, *captured_values(self._model, body)))
        return self._needs_of_control_flow(node) if node.kwargs else iter(node.args)

    def _needs_of_control_flow(self, node: Node) -> Iterator[Node]:
        yield from node.args
        taken = self.taken_branch(node) if node.target.standard == "If" else None
        yield from (scope.end for scope in node.target.scopes if taken in (None, scope))

    def _infer(self, node: Node) -> Facts:
        target = node.target
        if type(target) is Operator:
            facts = self._operator_facts(node, target)
            return facts.without_value() if self.stays(node) else facts
        if node.op == "get_attr":
            return _stored_facts(node, self._model.constants[target])
        if target is getitem:
            return self._output_facts(node)
        if target is scope_end:
            return Facts(items=tuple([self[value] for value in node.args]))
        return self._input_facts(node)

    def _input_facts(self, node: Node) -> Facts:
        if node.op == "placeholder" and (loop := self._loop_of(node)):
            body = loop.target.scopes[0]
            if body not in self._body_inputs:
                self._body_inputs[body] = self._invariant_inputs(loop, body)
            if (facts := self._body_inputs[body].get(node)) and facts.element_type:
                return facts
        declared = self._model.declared_type(node) if node.op == "placeholder" else None
        if declared is None or self._model.origins[node].scope.is_function:
            return Facts(cause=node)
        if declared.dims is None or node not in self._model.main.inputs:
            return Facts(declared.element_type, cause=node)
        return Facts(declared.element_type, tuple(self._size(node, dim) for dim in declared.dims))

    def _size(self, node: Node, dim: int | str | None) -> Size:
        if not isinstance(dim, str):
            return unknown(node) if dim is None else dim
        if dim not in self._named:
            self._named[dim] = unknown(node, dim)
        return self._named[dim]

    def _output_facts(self, node: Node) -> Facts:
        call, position = node.args
        whole = self[call]
        if whole.items is None or position >= len(whole.items):
            return self._typed(node, Facts(cause=whole.cause or call))
        facts = whole.items[position]
        if whole.value is not None and facts.value is None:
            facts = facts.with_value(LazyValue(itemgetter(position), [whole.value]))
        return self._typed(node, facts)

    def _typed(self, node: Node, facts: Facts) -> Facts:
        """Take an element type that no rule gives from the file, since a fold never changes it."""
        if facts.element_type or facts.items is not None or node not in self._model.origins:
            return facts
        if self._model.origins[node].scope.root().is_function:  # Its types may vary by call.
            return facts
        declared = self._model.declared_type(node)
        return Facts(declared.element_type, facts.shape, cause=facts.cause) if declared else facts

    def _operator_facts(self, node: Node, operator: Operator) -> Facts:
        inputs = tuple(map(self._facts.__getitem__, node.args))
        if operator.scopes or operator.function:
            outputs = self._body_outputs(node, operator, inputs)
            facts = outputs[0] if operator.single and outputs else Facts(cause=node, items=outputs)
        else:
            if (call := self._calls.get(operator)) is None:
                bound = operator if self._given is None else operator.bound(self._given)
                call = self._calls[operator] = CallInference(bound)
            facts = call.infer(node, inputs, self.invalid)
        return self._typed(node, facts) if operator.single else facts

    def _body_outputs(
        self, node: Node, operator: Operator, inputs: Sequence[Any]
    ) -> tuple[Facts, ...] | None:
        if operator.function is not None:
            return self._function_outputs(node, operator, inputs)
        if operator.standard == "If" and (taken := self.taken_branch(node)):
            return self[taken.end].items
        bodies = [self[scope.end].items or () for scope in operator.scopes]
        if operator.standard == "If" and len(bodies) == 2:
            pairs = list(zip(*bodies, strict=False))
            if any(branches_conflict(operator, *pair) for pair in pairs):
                self.invalid.append(node)
            return tuple(either(node, *pair) for pair in pairs)
        return Iteration(node, inputs).outputs(bodies[0]) if _iterates(operator) else None

    def _loop_of(self, placeholder: Node) -> Node | None:
        """Return the Loop or Scan whose body has an input."""
        scope = self._model.origins[placeholder].scope
        owner = next(iter(scope.end.users), None) if scope.parent else None
        return owner if owner is not None and _iterates(owner.target) else None

    def _invariant_inputs(self, loop: Node, body: Scope) -> dict[Node, Facts | None]:
        """Return what holds for a body's inputs in every iteration.

        The carried values are assumed to keep their first shapes. Each trial of the body drops the
        assumptions that it does not hand on, until the rest prove each other.
        """
        iteration = Iteration(loop, [self._facts[value] for value in loop.args])
        captured = {value: self._facts[value] for value in captured_values(self._model, body)}
        carried = [Facts(x.element_type, x.shape, cause=x.cause) for x in iteration.initial]
        while (trial := self._nested(self._given)) is not None:
            assumed = dict(zip(body.inputs, iteration.body_inputs(carried), strict=False))
            trial._facts.update(captured.items())
            trial._body_inputs[body] = assumed
            results = iteration.handed_on(self._finish(trial, body) or ())
            if len(results) < len(carried):
                break
            weaker = [
                weakened(loop, *x) for x in zip(iteration.initial, carried, results, strict=True)
            ]
            if weaker == carried:
                return assumed
            carried = weaker
        return {}

    def _nested(self, attributes: Mapping[str, Attribute] | None) -> Inference | None:
        """Return an Inference for one more visit to a body, or None if there were too many."""
        if self._depth >= MAX_NESTING or self._root._revisits > MAX_REVISITS:
            return None
        nested = Inference(self._model, self.stays)
        nested._root, nested._depth, nested._given = self._root, self._depth + 1, attributes
        return nested

    def _finish(self, nested: Inference, body: Scope) -> tuple[Facts, ...] | None:
        outputs = nested[body.end].items
        self._root._revisits += max(len(nested._facts), _LEAST_REVISITS)
        return outputs

    def _function_outputs(
        self, node: Node, operator: Operator, inputs: Sequence[Any]
    ) -> tuple[Facts, ...] | None:
        function = operator.function
        assert function is not None
        if self._given is not None:
            operator = operator.bound(self._given)
        given = {item.name: item for item in (*function.defaults, *operator.attributes)}
        if operator.scopes or (body := self._nested(given)) is None:
            return None
        body._facts.update(dict.fromkeys(function.inputs))
        body._facts.update(zip(function.inputs, inputs, strict=False))
        outputs = self._finish(body, function)
        if body.invalid:
            self.invalid += (node, *body.invalid)
        return outputs


def _iterates(operator: Operator) -> bool:
    return operator.standard in ("Loop", "Scan") and len(operator.scopes) == 1


def _stored_facts(node: Node, tensor: StoredTensor | Sparse) -> Facts:
    if not isinstance(tensor, StoredTensor) or min(tensor.dims, default=0) < 0:
        return Facts(cause=node)
    return Facts(tensor.element_type, tensor.dims, value=LazyValue(partial(value_of, tensor)))
