"""Making a graph break of each construct that would behave otherwise in one of Dynamo's graphs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    DeletedVariable,
    ListVariable,
    RandomVariable,
    RangeVariable,
    TensorVariable,
    UserDefinedClassVariable,
    ctx_manager,
    lists,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.sets import FrozensetVariable, SetVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from fastfx.torch.dialect.dialect import name_of
from fastfx.torch.dynamo.exceptions import ExceptionPolicy, has_handler
from fastfx.torch.fx.modules import package_of

# CPython's flag for a class that cannot be changed, which none that is written in Python has.
_IMMUTABLE_TYPE = 1 << 8

# `closing_regions` ends the first three, and `ExceptionPolicy` covers those written in Python.
_REGIONS = (
    ctx_manager.GradModeVariable,
    ctx_manager.AutocastModeVariable,
    ctx_manager.SDPAKernelVariable,
    ctx_manager.GenericContextWrappingVariable,
    ctx_manager.NullContextVariable,
    ctx_manager.ProfilerRecordFunctionContextVariable,
)


@contextmanager
def more_graph_breaks(policy: ExceptionPolicy) -> Iterator[None]:
    """Put a check in front of some of Dynamo's methods. It takes their arguments."""
    reversed_lists: list[Any] = []
    checks: list[tuple[Any, str, Callable[..., str | None]]] = [
        (SubgraphTracer, "create_proxy", functools.partial(_operator, policy)),
        (InstructionTranslatorBase, "enter_ctx", _with_block),
        (VariableBuilder, "_wrap", _extension_object),
        (UserDefinedClassVariable, "call_function", _finalized_object),
        (LocalGeneratorObjectVariable, "__init__", _finalized_generator),
        (BuiltinVariable, "_call_min_max_binary", _extreme_of_tensors),
        (SymNodeVariable, "__init__", _symbolic_float),
        (RangeVariable, "__init__", _range_without_step),
        (RangeVariable, "range_count", lambda *_: "it searches a range"),  # `in` would give 1.
        (lists, "iter_contains", _search_among_unknowns),
        (lists.BaseListVariable, "call_method", functools.partial(_list_method, reversed_lists)),
        (SideEffects, "mutation", functools.partial(_write_to_reversed, reversed_lists)),
        (SideEffects, "store_attr", _store_after_deletion),
        (SideEffects, "store_instance_dict_attr", _store_after_deletion),
        (TensorVariable, "method_attr_requires_grad", _stale_requires_grad),
        (TensorVariable, "call_method", _strides_of_result),
        (RandomVariable, "__init__", lambda *_, **__: "it uses one of Python's random generators"),
    ]
    for kind in (ListVariable, FrozensetVariable, SetVariable):
        checks += [(kind, name, _loop_over_set) for name in ("unpack_var_sequence", "tp_iter_impl")]
        checks.append((kind, "call_method", _items_from_set))
    with ExitStack() as stack:
        for check in checks:
            stack.enter_context(_checking(*check))
        yield


def _checking(
    owner: Any, name: str, reason_for: Callable[..., str | None]
) -> AbstractContextManager[Any]:
    usual = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if reason := reason_for(*args, **kwargs):
            unimplemented(gb_type="fastfx", context="", explanation=reason, hints=[])
        return usual(*args, **kwargs)

    return mock.patch.object(owner, name, method)


def _operator(
    policy: ExceptionPolicy, tracer: Any, kind: str, target: Any, *_: Any, **__: Any
) -> str | None:
    if isinstance(target, torch._ops.HigherOrderOperator):  # A checkpoint would draw anew.
        return f"{target.name()} takes a function, and runs as it is"
    if _changes_layout(name_of(target)):  # Dynamo would go on giving the old shape.
        return "it changes the shape, strides or data of a tensor in place"
    if name_of(target) == "_assert_async":  # Its stand-in for `torch._assert`, with another error.
        return "it asserts something about the value of a tensor"
    if target == "__round__":  # A symbolic integer ignores the number of digits.
        return "it rounds a size that varies"
    return policy.refusal(tracer.output_graph.current_tx) if kind.startswith("call") else None


def _changes_layout(name: str) -> bool:
    """Tell an operator like `unsqueeze_`, or the `set_` that stands in for `w.data = value`."""
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    return any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads())


def _stale_requires_grad(tensor: Any, *_: Any) -> str | None:
    if tensor.requires_grad == tensor.proxy.node.meta["example_value"].requires_grad:
        return None
    return "it reads requires_grad of a tensor that was written through a view"


def _strides_of_result(tensor: Any, tx: Any, name: str, *_: Any, **__: Any) -> str | None:
    """Refuse to answer from a fake tensor, whose strides are not always those of the kernel."""
    if name in ("stride", "is_contiguous") and tensor.proxy.node.op != "placeholder":
        return "it reads the strides of a tensor that it has computed"
    return None


def _search_among_unknowns(items: Sequence[Any], search: Any, *_: Any, **__: Any) -> str | None:
    """Refuse an `in` that would give a tensor, or compare a constant only with other constants."""
    if search.is_constant_none():
        return None
    if any(each.is_tensor() for each in (search, *items)):
        return "a search in a list branches on the value of a tensor"
    if search.is_python_constant() and not all(each.is_python_constant() for each in items):
        return "it looks for a constant among values that vary"
    return None


def _list_method(
    reversed_lists: list[Any], variable: Any, tx: Any, name: str, args: Any = (), *_: Any, **__: Any
) -> str | None:
    """Refuse a `count` as an `in` is refused, and note a list of which `reversed` takes a copy."""
    if name == "__reversed__":
        reversed_lists.append(variable)
    return _search_among_unknowns(variable.items, args[0]) if name == "count" and args else None


def _write_to_reversed(reversed_lists: list[Any], _: Any, variable: Any) -> str | None:
    is_reversed = any(variable is each for each in reversed_lists)
    return "it changes a list that it has passed to reversed" if is_reversed else None


def _store_after_deletion(effects: Any, owner: Any, name: str, *_: Any, **__: Any) -> str | None:
    """Refuse to set a deleted attribute again, since it would keep its old place in `vars`."""
    pending = effects.store_attr_mutations.get(owner, {}).get(name)
    return f"it deletes {name} and sets it again" if type(pending) is DeletedVariable else None


def _with_block(frame: Any, context: Any, instruction: Any) -> str | None:
    if isinstance(context, _REGIONS):
        return None
    return "an operator that raised in a graph would leave this with block open"


def _extension_object(builder: Any, value: Any) -> str | None:
    """Refuse an object such as a NumPy array, whose state is in C.

    Dynamo would run its operators and read its attributes while tracing, and guard only its class.
    """
    for kind in type(value).__mro__:
        package = package_of(kind.__module__)
        is_foreign = package != "torch" and package not in sys.stdlib_module_names
        if is_foreign and kind.__flags__ & _IMMUTABLE_TYPE:
            return f"it uses a {type(value).__name__}, whose state Dynamo cannot follow"
    return None


def _finalized_object(kind: Any, *_: Any, **__: Any) -> str | None:
    if hasattr(kind.value, "__del__"):
        return f"it makes a {kind.value.__name__}, whose __del__ a graph would not run"
    return None


def _finalized_generator(
    generator: Any, code: CodeType, scope: Any, *_: Any, **__: Any
) -> str | None:
    """Refuse a generator that may be dropped halfway. That of a context manager never is."""
    is_foreign = package_of(scope.get("__name__")) not in sys.stdlib_module_names
    if type(generator) is LocalGeneratorObjectVariable and is_foreign and has_handler(code):
        return f"the generator {code.co_name} has a try or with block, which may be left open"
    return None


def _extreme_of_tensors(builtin: Any, frame: Any, *operands: Any) -> str | None:
    """Refuse what Dynamo would turn into `torch.maximum`, with another type and other NaNs."""
    if any(each is not None and each.is_tensor() for each in operands):
        return f"Python's {builtin.fn.__name__} branches on the value of a tensor"
    return None


def _symbolic_float(variable: Any, proxy: Any, sym_num: Any, **_: Any) -> str | None:
    """Refuse a float that comes from a dynamic size, since SymPy rounds otherwise than Python."""
    return (
        "it computes a float from a size that varies" if type(sym_num) is torch.SymFloat else None
    )


def _range_without_step(variable: Any, items: list[Any], **_: Any) -> str | None:
    is_zero = (
        len(items) == 3 and items[2].is_python_constant() and not items[2].as_python_constant()
    )
    return "it makes a range whose step is zero" if is_zero else None


def _loop_over_set(variable: Any, *_: Any, **__: Any) -> str | None:
    return _unordered([variable])


def _items_from_set(
    variable: Any, tx: Any, name: str, args: Any = (), *_: Any, **__: Any
) -> str | None:
    if name == "pop":
        return _unordered([variable])
    return _unordered(args) if name in ("extend", "__init__", "__iadd__") else None


def _unordered(variables: Iterable[Any]) -> str | None:
    """Refuse to take items from a set, which Dynamo keeps in another order."""
    for each in variables:
        if type(each.realize()) in (SetVariable, FrozensetVariable) and len(each.items) > 1:
            return "it depends on the order of a set"
    return None
