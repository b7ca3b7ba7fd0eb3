"""The types of a graph's values, as fake tensors, and those of the nodes that rules add."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from fastfx.analysis.python_effects import python_effect, words
from fastfx.ir.node import map_aggregate
from fastfx.rewrite import NoMatch
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.effects.functions import METADATA

_MEASURING = words("size dim numel item stride ndimension nelement element_size tolist")


class Examples:
    """Export and Dynamo record an example in each node's `meta`. Elsewhere weights have one."""

    def __init__(self, graph: Any, dialect: TorchDialect) -> None:
        self._graph, self._dialect = graph, dialect
        # Making a fake tensor is much quicker than a call that returns one.
        self._memo: dict[Hashable, tuple[Any, ...]] = {}
        self._computed: dict[Any, Any] = {}  # in a graph that records none
        first = next((node for node in graph.nodes if node.op.startswith("call")), None)
        recorded = [*graph.find_nodes(op="placeholder"), *filter(None, [first])]
        keys = (key for key in ("example_value", "val") if any(key in n.meta for n in recorded))
        #: Where in `meta` the examples are, if they are.
        self.key = next(keys, None)
        found = (node.meta.get(self.key) for node in recorded)
        self._fake = next((each for each in found if isinstance(each, FakeTensor)), None)
        self._node_type = type(first)

    def of(self, node: Any) -> Any:
        """Return a node's example, or None."""
        example = node.meta.get(self.key) if self.key else self._computed.get(node)
        if example is None and node.op == "get_attr":
            weight = self._dialect.source(node)
            return weight if isinstance(weight, Tensor) else None
        return example

    def is_tensor(self, argument: Any) -> bool | None:
        """Tell whether a node gives a tensor, or return None for a literal."""
        if type(argument) is not self._node_type:
            return None
        example = self.of(argument)
        return argument not in self._numbers if example is None else isinstance(example, Tensor)

    @cached_property
    def _numbers(self) -> set[Any]:
        """The nodes that give sizes and the like, going by what they call."""
        found: set[Any] = set()
        for node in self._graph.nodes:
            if node.op == "call_method":
                is_number = node.target in _MEASURING
            elif node.target is getattr or node.target is len:
                is_number = node.target is len or node.args[1] in METADATA
            elif node.op == "call_function" and python_effect(node.target):
                is_number = found.issuperset(node.all_input_nodes)
            else:
                is_number = node.type in (int, float, bool)
            if is_number:
                found.add(node)
        return found

    @cached_property
    def _mode(self) -> FakeTensorMode:
        return FakeTensorMode() if self._fake is None else self._fake.fake_mode

    def record(self, node: Any, example: Any) -> None:
        """Give a node its example, unless that is None."""
        if example is None:
            return
        if self.key:
            node.meta[self.key] = example
        else:
            self._computed[node] = example

    def compute(self, node: Any) -> Any:
        """Return the example of a new call, or None if one of its inputs has none.

        Raises:
            NoMatch: The call fails on its inputs, or has a size that depends on their data.
        """
        examples = {each: self.of(each) for each in node.all_input_nodes}
        if any(example is None for example in examples.values()):
            return None
        key = self._memo_key(node, examples)
        if key in self._memo:
            shape, strides, dtype, device = self._memo[key]
            empty = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return FakeTensor(self._mode, empty, device)
        result = self._run(node, examples)
        if key is not None and type(result) is FakeTensor and not result.storage_offset():
            self._memo[key] = _layout(result)
        return result

    def _memo_key(self, node: Any, examples: dict[Any, Any]) -> Hashable:
        """Return what decides the type of a pointwise call's result, or None for other calls."""
        if node.kwargs or torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return None
        key = [node.target]
        for argument in node.args:
            example = examples[argument] if type(argument) is self._node_type else argument
            if type(example) is FakeTensor and not example._has_symbolic_sizes_strides:
                key.append(_layout(example))
            elif type(example) in (int, float):
                key.append((type(example), example))
            else:
                return None
        return tuple(key)

    def _run(self, node: Any, examples: dict[Any, Any]) -> Any:
        sizes = self._mode.shape_env
        with ExitStack() as stack:
            for context in (self._mode, torch.no_grad(), enable_python_dispatcher()):
                stack.enter_context(context)
            if sizes is not None:
                stack.enter_context(sizes.suppress_guards())
            pending = [] if sizes is None else sizes.pending_fresh_unbacked_symbols
            count = len(pending)
            try:
                args, kwargs = map_aggregate(
                    (node.args, node.kwargs),
                    lambda x: self._as_fake(examples[x]) if type(x) is self._node_type else x,
                )
                result = node.target(*args, **kwargs)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                raise NoMatch(f"in the replacement, {node.name} fails: {cause}") from error
        if len(pending) > count:
            del pending[count:]
            raise NoMatch(f"in the replacement, the size of {node.name} depends on data")
        return result

    def _as_fake(self, example: Any) -> Any:
        if not isinstance(example, Tensor) or getattr(example, "fake_mode", None) is self._mode:
            return example
        return torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device=example.device
        )


def _layout(example: FakeTensor) -> tuple[Any, ...]:
    return example.shape, example.stride(), example.dtype, example.fake_device
