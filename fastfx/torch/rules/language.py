"""Rewrite rules on PyTorch graphs: `op.add` is `aten.add`, however the graph spells it."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from fastfx.analysis.python_effects import python_effect, words
from fastfx.ir.node import map_aggregate
from fastfx.rewrite import Language, NoMatch, RuleError, Schema
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.effects.operators import dispatcher_operator
from fastfx.torch.rules import operators
from fastfx.torch.rules.checks import is_proved
from fastfx.torch.rules.examples import Examples
from fastfx.torch.rules.indexing import index_calls
from fastfx.torch.rules.layouts import have_same_strides, strides_matter
from fastfx.torch.rules.modules import RANKS, modules_as_operators
from fastfx.torch.rules.operators import PYTHON_OPERATORS, aten, name_of
from fastfx.torch.rules.sizes import DynamicSize, are_equal, sizes_of

# What a new node takes from the one that it replaces.
_PROVENANCE = words("""stack_trace nn_module_stack source_fn_stack torch_fn from_node custom
    seq_nr debug_handle fwd_nn_module_stack fwd_source_fn_stack""")
# These return their input itself, unless they have something to do.
_CONVERSIONS = words("to type_as contiguous")
_DROPOUTS = words("dropout feature_dropout alpha_dropout feature_alpha_dropout")
_AS_PYTHON_OPERATORS = {packet: function for function, packet in PYTHON_OPERATORS.items()}


class TorchLanguage(Language):
    """The answers about one torch.fx or fastfx graph.

    Args:
        skip: Tells which nodes must stay as they are.
        weights_change: The graph will run on other weights too, so their values are unknown.
        unfoldable: Why the new weights of a merge would not be stored, by the name of its root.
    """

    dialect: TorchDialect

    def __init__(
        self,
        dialect: TorchDialect,
        graph: Any,
        *,
        skip: Callable[[Any], bool] | None = None,
        weights_change: bool = False,
        unfoldable: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(dialect)
        self.graph, self.examples = graph, Examples(graph, dialect)
        self._skip, self._weights_change = skip, weights_change
        self._pinned = set(dialect.pinned_nodes())
        self._weights = set(dialect.constant_inputs())
        self._unfoldable = unfoldable or {}
        #: The new weights of merges, each with the name of its root.
        self.merged: dict[Any, str] = {}
        self._ranks: dict[Any, int] = {}  # of nodes that have no example
        self._find_operator = cache(operators.find_operator)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with modules_as_operators(self.graph, self.dialect) as modules:
            for node, module in modules.items():
                if rank := RANKS.get(type(module)):
                    self._ranks[node] = self._ranks[node.args[0]] = rank
            yield

    @cached_property
    def _operator_targets(self) -> set[Any]:
        calls = {id(node.target): node.target for node in self.graph.nodes}.values()
        return {each for each in calls if isinstance(dispatcher_operator(each), OpOverload)}

    @cached_property
    def is_edge(self) -> bool:
        """Whether the graph calls ExecuTorch's edge operators."""
        return not all(isinstance(each, OpOverload) for each in self._operator_targets)

    def is_specialized(self, node: Any) -> bool:
        """Tell whether a call's example holds for every input, as under export and Dynamo.

        An example that was propagated through a traced graph afterwards says nothing of others.
        """
        call = node.args[0] if node.target is operator.getitem else node
        is_aten = isinstance(dispatcher_operator(getattr(call, "target", None)), OpOverload)
        return self.examples.key == "example_value" or (is_aten and self.examples.key == "val")

    # Operators

    def lookup(self, name: Any) -> Hashable:
        return id(operators.find_operator(name))

    def keys(self, op: str, target: Any) -> tuple[Hashable, ...]:
        if op == "call_module":
            return ()
        inner = dispatcher_operator(target)
        names = (inner, getattr(inner, "overloadpacket", None), operators.packet_of(target))
        return tuple({id(name) for name in names if name is not None})

    def schema(self, op: str, target: Any) -> Schema | None:
        if isinstance(inner := dispatcher_operator(target), OpOverload):
            return operators.schema_of(inner)
        return None if operators.packet_of(target) else Schema.of_function(target)

    def normalize(self, node: Any) -> tuple[Schema, tuple[Any, ...], Mapping[str, Any]] | None:
        call = operators.bind_node(node, self.examples.is_tensor)
        return call and (operators.schema_of(call.overload), call.args, call.kwargs)

    def arguments(self, node: Any) -> dict[str, Any]:
        """Return the arguments that a matched call passes, by ATen's names for them."""
        schema = self.schema(node.op, node.target)
        call = self.normalize(node) if schema is None else (schema, node.args, node.kwargs)
        return {} if call is None else dict(zip(call[0].inputs, call[1], strict=False), **call[2])

    # Values

    def type_of(self, node: Any) -> Tensor | None:
        example = self.examples.of(node)
        return example if isinstance(example, Tensor) and not example.is_nested else None

    def shape_of(self, node: Any) -> tuple[Any, ...] | None:
        if (example := self.type_of(node)) is not None:
            return sizes_of(node, example)
        return (None,) * self._ranks[node] if node in self._ranks else None

    def is_constant(self, node: Any) -> bool:
        return node.op == "get_attr" or node in self._weights

    def constant(self, node: Any) -> Any:
        is_unknown = self._weights_change and any(map(self.is_constant, sources_of(node)))
        return None if is_unknown else super().constant(node)

    def equals(self, node: Any, literal: Any) -> bool:
        example = self.type_of(node)
        if not isinstance(literal, int | float) or (example is not None and example.dim()):
            return False
        value = self.constant(node)
        if not isinstance(value, Tensor) or value.dim() or value.is_complex():
            return False
        wanted = torch.tensor(literal, dtype=value.dtype if value.is_floating_point() else None)
        return bool(value == wanted and value.signbit() == wanted.signbit())

    def is_pinned(self, node: Any) -> bool:
        if "unbacked_bindings" in node.meta or node in self._pinned:
            return True
        return self._skip is not None and self._skip(node)

    def returned_input(self, node: Any) -> Any:
        name = name_of(node)
        is_known = name in _CONVERSIONS and self.is_specialized(node)
        returns_input = (
            name in _DROPOUTS or name == "alias" or (is_known and not self.is_copy(node))
        )
        return node.args[0] if returns_input and node.args else None

    def is_copy(self, node: Any) -> bool:
        if name_of(node) not in _CONVERSIONS or not node.args:
            return False
        before, after = self.type_of(node.args[0]), self.type_of(node)
        if before is None or after is None:
            return False
        if (before.dtype, before.device) != (after.dtype, after.device):
            return True
        return bool(self.arguments(node).get("copy")) or not have_same_strides(before, after)

    def is_proved(self, node: Any) -> bool:
        return is_proved(node, self.examples)

    # Editing

    def emit(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], root: Any) -> Any:
        kwargs.pop("_outputs", None)
        is_index = name is operator.getitem and self.examples.key == "val"
        if is_index and (indexed := self.type_of(node := args[0])) is not None:
            # A program has `getitem` only for lists of results.
            for step, *arguments in index_calls(args[1], indexed.dim()):
                node = self.emit(step, (node, *arguments), {}, root)
            return node
        args, kwargs = map_aggregate((args, kwargs), lambda leaf: self._operand(leaf, root))
        target = self._find_operator(name)
        if name in PYTHON_OPERATORS and not any(map(self.examples.is_tensor, args)):
            target = name
        elif isinstance(target, OpOverload | OpOverloadPacket):
            target, args, kwargs = self._operator_call(target, args, kwargs, root)
        elif not python_effect(target):
            return self._emit_function(target, args, kwargs, root)
        node = self._add(target, args, kwargs, root)
        self.examples.record(node, self.examples.compute(node))
        return node

    def _operand(self, leaf: Any, root: Any) -> Any:
        if isinstance(leaf, Tensor):
            raise RuleError(
                "a replacement cannot hold a tensor: compute it with `op`, to be folded"
            )
        if isinstance(leaf, DynamicSize):
            return self.emit(leaf.target, leaf.args, {}, root)
        return leaf

    def _operator_call(self, target: Any, args: Any, kwargs: Any, root: Any) -> tuple[Any, ...]:
        """Return the target, args and kwargs with which this graph calls an operator."""
        call = operators.bind(target, args, kwargs, self.examples.is_tensor)
        if call is None:
            raise NoMatch(f"in the replacement, {target} does not take {(*args, *kwargs.items())}")
        if self.is_edge:
            return self._edge_operator(call.overload), call.args, call.kwargs
        # Without examples, what looks like a tensor to `a + b` may be a number.
        is_python = root.target in PYTHON_OPERATORS and self.examples.of(root) is None
        if is_python and target in _AS_PYTHON_OPERATORS and not kwargs:
            return _AS_PYTHON_OPERATORS[target], args, kwargs
        return call

    def _edge_operator(self, overload: OpOverload) -> Any:
        """Return the edge operator for an overload. That dialect has copies in place of views."""
        edge = importlib.import_module("executorch.exir.dialects._ops").ops.edge
        if overload is aten.sym_size.int:
            return overload
        for target in self._operator_targets:
            if (
                target.namespace == "dim_order_ops"
                and overload.overloadpacket is operators.packet_of(target)
            ):
                return target
        name = overload._opname
        if overload.is_view and hasattr(aten, f"{name}_copy"):
            name += "_copy"
        return getattr(getattr(getattr(edge, overload.namespace), name), overload._overloadname)

    def _emit_function(self, function: Any, args: Any, kwargs: Any, root: Any) -> Any:
        """Add a call of the user's own function. It is not run, so it gets no example."""
        if self.dialect.lifted is not None and self.examples.key == "val":
            raise RuleError(f"an exported program calls only operators, so not {function!r}")
        return self._add(function, args, kwargs, root)

    def _add(self, target: Any, args: Any, kwargs: Any, root: Any) -> Any:
        node = self.graph.create_node("call_function", target, args, dict(kwargs))
        node.meta.update({key: value for key, value in root.meta.items() if key in _PROVENANCE})
        return node

    def expect_folded(self, weight: Any, root: Any) -> None:
        """Note that a merge pays only if a new weight is stored. Decline if it will not be."""
        if reason := self._unfoldable.get(root.name):
            raise NoMatch(f"the merged weight would be computed on every call, because {reason}")
        self.merged[weight] = root.name

    def adapt(self, old: Any, new: Any) -> Any:
        new = super().adapt(old, new)
        before, after = self.examples.of(old), self.examples.of(new)
        if before is not None and after is not None:
            _compare(before, after, old)
        return new

    def replace(self, old: Any, new: Any) -> None:
        if self.examples.of(new) is None:
            self.examples.record(new, self.examples.of(old))
        if "tensor_meta" in old.meta:
            new.meta.setdefault("tensor_meta", old.meta["tensor_meta"])
        if old in self._ranks:
            self._ranks[new] = self._ranks[old]
        super().replace(old, new)


def _compare(before: Any, after: Any, old: Any) -> None:
    """Raise NoMatch unless one example can stand for the other, which is that of `old`."""
    if isinstance(before, tuple | list) and isinstance(after, tuple | list):
        if len(before) != len(after):
            raise NoMatch(f"the replacement has {len(after)} results, not {len(before)}")
        for one, other in zip(before, after, strict=True):
            _compare(one, other, old)
    elif isinstance(before, Tensor) != isinstance(after, Tensor):
        raise NoMatch(f"the replacement is a {type(after).__name__}, not a {type(before).__name__}")
    elif isinstance(before, Tensor):
        is_alike = (before.dtype, before.device) == (after.dtype, after.device)
        if not (is_alike and are_equal(before.shape, after.shape)):
            raise NoMatch(f"the replacement is {_spell(after)}, not {_spell(before)}")
        if not have_same_strides(before, after) and strides_matter(old):
            raise NoMatch("the replacement has other strides, and a later view depends on them")


def _spell(example: Tensor) -> str:
    return f"{str(example.dtype).removeprefix('torch.')}{list(example.shape)} on {example.device}"


def sources_of(node: Any, limit: float = math.inf) -> list[Any]:
    """Return a node and all that it is computed from, or about `limit` of those."""
    found = {node: None}
    pending = [node]
    while pending and len(found) < limit:
        new = dict.fromkeys(each for each in pending.pop().all_input_nodes if each not in found)
        found |= new
        pending += new
    return list(found)
