"""PyTorch's names for functions and constants, for graphs in a program that has imported it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx
from torch.fx import operator_schemas
from torch.utils import _pytree

import fastfx.torch.fx.host  # noqa: F401 - lets typed code read torch's graphs
from fastfx.ir.conventions import Conventions
from fastfx.ir.immutable import immutable_dict, immutable_list
from fastfx.ir.targets import is_stable

T = TypeVar("T")

_LITERAL_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.HigherOrderOperator)


def _register_container(immutable: type, plain: type) -> None:
    """Let pytree look into a node's arguments, as it does for torch.fx's."""
    rules = _pytree.SUPPORTED_NODES[plain]
    _pytree.register_pytree_node(
        immutable,
        rules.flatten_fn,
        lambda values, context: immutable(rules.unflatten_fn(values, context)),
        serialized_type_name=f"{immutable.__module__}.{immutable.__name__}",
        flatten_with_keys_fn=rules.flatten_with_keys_fn,
    )


_register_container(immutable_list, list)
_register_container(immutable_dict, dict)


def _remembered(ask: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache the answers for stable targets only, so as to keep no closure or its tensors alive."""
    answers: dict[int, tuple[Any, T]] = {}

    def recall(thing: Any) -> T:
        if id(thing) in answers:
            return answers[id(thing)][1]
        answer = ask(thing)
        if is_stable(thing):
            answers[id(thing)] = thing, answer
        return answer

    return recall


@_remembered
def _qualified_name(thing: Any) -> str:
    return fx.node._get_qualified_name(thing)


@_remembered
def _is_written_in_full(thing: Any) -> bool:
    return fx.graph._is_from_torch(thing) and thing is not torch.device


@functools.lru_cache(1)
def _standard_globals(*entries: tuple[str, Any]) -> dict[str, Any]:
    return {name: entry.obj for name, entry in entries if not _is_written_in_full(entry.obj)}


class ExactConventions(Conventions):
    """torch.fx's own answers, and its errors."""

    reserved_names = getattr(fx.graph, "_illegal_names", Conventions.reserved_names)

    def standard_globals(self) -> dict[str, Any]:
        return _standard_globals(*fx.graph._custom_builtins.items())

    def qualified_name(self, thing: Any) -> str:
        return _qualified_name(thing)

    def is_written_in_full(self, thing: Any) -> bool:
        return _is_written_in_full(thing)

    def is_operator(self, thing: Any) -> bool:
        return isinstance(thing, _OPERATOR_TYPES)

    def literal(self, value: Any) -> str | None:
        return repr(value) if type(value) in _LITERAL_TYPES else super().literal(value)

    def wrap_statement(self, name: str) -> str:
        return f'{self.qualified_name(fx.wrap)}("{name}")'


class TorchConventions(ExactConventions):
    """For fastfx's own graphs, which may also call things that torch.fx cannot name."""

    def qualified_name(self, thing: Any) -> str:
        with contextlib.suppress(AttributeError, RuntimeError):
            return super().qualified_name(thing)
        return Conventions.qualified_name(self, thing)

    def is_operator(self, thing: Any) -> bool:
        return isinstance(thing, (*_OPERATOR_TYPES, torch._ops.OpOverloadPacket))

    def pickled_name(self, thing: Any) -> str | None:
        # A memory format needs pickle's protocol 4, and `torch.save` writes 2.
        return str(thing) if type(thing) is torch.memory_format else super().pickled_name(thing)

    def tensor_annotation(self, meta: dict[str, Any]) -> str | None:
        stand_in = fx.Node(None, "", "call_method", "", (), {})  # type: ignore[arg-type]
        stand_in.meta = meta
        line = stand_in.format_node(include_tensor_metadata=True) or ""
        return line.removeprefix("% : ").partition("[num_users=")[0]

    def annotated_code(self, graph: Any, root_module: str, options: dict[str, Any]) -> Any:
        from fastfx.torch.fx.convert import to_fx

        return to_fx(graph).python_code(root_module, **options)

    def normalized_arguments(
        self, node: Any, root: Any, arg_types: Any, kwarg_types: Any, only_kwargs: bool
    ) -> Any:
        if node.op == "call_function":
            return operator_schemas.normalize_function(
                node.target, node.args, node.kwargs, arg_types, kwarg_types, only_kwargs
            )
        if node.op == "call_module":
            return operator_schemas.normalize_module(
                root, node.target, node.args, node.kwargs, only_kwargs
            )
        return None

    def is_impure_call(self, node: Any, impure_random: bool) -> bool:
        stand_in = fx.Node(None, "", node.op, node.target, node.args, {})  # type: ignore[arg-type]
        return stand_in.is_impure(impure_random)
