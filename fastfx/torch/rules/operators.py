"""The ATen operator behind each way of writing a call, and the overload that its arguments pick."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any, Final, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn import functional

from fastfx.analysis.python_effects import words
from fastfx.rewrite import RuleError, Schema
from fastfx.torch.dialect.effects.operators import dispatcher_operator

aten: Final = torch.ops.aten

PYTHON_OPERATORS: Final[dict[Any, OpOverloadPacket]] = {
    **{
        getattr(operator, name): getattr(aten, name)
        for name in words("add sub mul neg matmul pow abs eq ne lt le gt ge")
    },
    operator.truediv: aten.div,
    operator.floordiv: aten.floor_divide,
    operator.mod: aten.remainder,
    operator.and_: aten.bitwise_and,
    operator.or_: aten.bitwise_or,
    operator.invert: aten.bitwise_not,
}
# The functions of torch.nn.functional that only pass their arguments to the operator of their name.
_WRAPPERS = {
    getattr(functional, name)
    for name in words(
        """alpha_dropout batch_norm celu dropout elu feature_alpha_dropout group_norm hardsigmoid
        hardswish hardtanh layer_norm leaky_relu log_softmax mish relu relu6 rms_norm selu silu
        softmax"""
    )
}
_DTYPE_METHODS = {
    name: getattr(torch, name) for name in words("bfloat16 bool double float half int long")
}
# Operators of other namespaces that stand for one of ATen's.
_STAND_INS = {
    "dim_order_ops::_to_dim_order_copy": aten._to_copy,
    "dim_order_ops::_clone_dim_order": aten.clone,
}
_COMMUTATIVE = words("""add mul eq ne maximum minimum logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor""")
_BINDINGS = {"torch", "torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"}
_NUMBERS = (int, float, complex)
_LITERAL_TYPES: dict[str, Any] = {
    "IntType": int,
    "SymIntType": int,
    "FloatType": (int, float),
    "NumberType": _NUMBERS,
    "BoolType": int,
    "StringType": str,
    "DeviceObjType": (torch.device, str),
    "ScalarTypeType": torch.dtype,
    "LayoutType": torch.layout,
    "MemoryFormatType": torch.memory_format,
}
_SYMBOLIC_TYPES = words("IntType SymIntType FloatType NumberType BoolType SymBoolType ListType")

#: Tells of a node whether it is a tensor, and returns None for a literal.
IsTensor = Callable[[Any], bool | None]


class BoundCall(NamedTuple):
    """A call as export would write it: of one overload, with keywords only where it needs them."""

    overload: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def find_operator(name: Any) -> Any:
    """Return the overload or packet that a rule names, or its own function."""
    if not isinstance(name, str):
        target = getattr(dispatcher_operator(name), "_opoverload", dispatcher_operator(name))
        return target if isinstance(target, OpOverload) else packet_of(target) or target
    path = name.replace("::", ".")
    for full_path in (f"aten.{path}", path):
        try:
            found = operator.attrgetter(full_path)(torch.ops)
        except AttributeError:
            continue
        if isinstance(found, OpOverload | OpOverloadPacket):
            return found
    raise RuleError(f"neither torch.ops.aten nor torch.ops has an operator {path!r}")


def packet_of(target: Any) -> OpOverloadPacket | None:
    """Return the operator that a function, an overload or the method of some name calls."""
    target = dispatcher_operator(target)
    if isinstance(target, OpOverload):
        name = target._schema.name
        if torch.Tag.view_copy in target.tags:
            return getattr(aten, name.removeprefix("aten::").removesuffix("_copy"), None)
        return _STAND_INS.get(name, target.overloadpacket)
    if isinstance(target, OpOverloadPacket):
        return target
    if isinstance(target, MethodDescriptorType) and target.__objclass__ is torch._C.TensorBase:
        target = target.__name__
    if isinstance(target, str):
        # `x.where(mask, y)` has its arguments in another order than the operator.
        is_method = hasattr(torch.Tensor, target) and target != "where"
        return _packet("to" if target in _DTYPE_METHODS else target) if is_method else None
    if isinstance(target, BuiltinFunctionType) and target.__module__ in _BINDINGS:
        return _packet(target.__name__)
    if isinstance(target, BuiltinFunctionType | FunctionType):
        return _packet(target.__name__) if target in _WRAPPERS else PYTHON_OPERATORS.get(target)
    return None


def _packet(name: str) -> OpOverloadPacket | None:
    found = getattr(aten, name, None)
    return found if isinstance(found, OpOverloadPacket) else None


def name_of(node: Any) -> str:
    """Return the name of the ATen operator that a node calls, however it is spelled, or ""."""
    packet = packet_of(node.target) if node.op in ("call_function", "call_method") else None
    return "" if packet is None else packet._qualified_op_name.removeprefix("aten::")


@cache
def schema_of(overload: OpOverload) -> Schema:
    """Return an overload's parameters. Whoever names a custom operator may replace it."""
    parameters: list[Any] = overload._schema.arguments
    return Schema(
        inputs=tuple(each.name for each in parameters if not each.kwarg_only),
        defaults={each.name: _default(each) for each in parameters if each.has_default_value()},
        repeats={each.name: each.N for each in parameters if each.N},
        commutes=overload._schema.name.removeprefix("aten::") in _COMMUTATIVE,
        replaceable=overload.namespace != "aten",
    )


def _default(parameter: torch.Argument) -> Any:
    if parameter.name.startswith("cudnn_enable"):  # It does nothing, and export passes False.
        return False
    is_contiguous = parameter.name == "memory_format" and parameter.default_value == 0
    return torch.contiguous_format if is_contiguous else parameter.default_value


def bind_node(node: Any, is_tensor: IsTensor) -> BoundCall | None:
    """Return a call of Python's API in ATen's terms, or None if it fits no overload."""
    target, args, kwargs = node.target, node.args, dict(node.kwargs)
    packet = packet_of(target)
    if packet is None:
        return None
    if target in _WRAPPERS:
        args, kwargs = _unwrapped(target, args, kwargs)
    elif target in _DTYPE_METHODS:
        kwargs["dtype"] = _DTYPE_METHODS[target]
    elif packet is aten.to and len(args) == 2 and isinstance(args[1], torch.device | str):
        args, kwargs = args[:1], {"device": args[1], **kwargs}
    elif not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    if target in PYTHON_OPERATORS and not any(map(is_tensor, args)):
        return None
    call = bind(packet, args, kwargs, is_tensor)
    if call is None and node.op == "call_method":  # as in `x.view(2, 3)`
        return bind(packet, (args[0], list(args[1:])), kwargs, is_tensor)
    return call


def _unwrapped(function: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    named = dict(bound.arguments)
    named.pop("_stacklevel", None)
    if named.get("inplace") is False:
        del named["inplace"]
    if function is functional.batch_norm:
        named["cudnn_enabled"] = torch.backends.cudnn.enabled
    elif "training" in named:
        named["train"] = named.pop("training")
    return (named.pop("input"),), named


def bind(
    target: OpOverload | OpOverloadPacket, args: Any, kwargs: Mapping[str, Any], is_tensor: IsTensor
) -> BoundCall | None:
    """Pick the first overload that takes these arguments."""
    if not kwargs and all(map(is_tensor, args)):
        overload = _overload_for_tensors(target, len(args))
        return None if overload is None else BoundCall(overload, tuple(args), {})
    calls = (_fit(overload, args, kwargs, is_tensor) for overload in _overloads(target))
    return next(filter(None, calls), None)


@cache
def _overload_for_tensors(target: OpOverload | OpOverloadPacket, count: int) -> OpOverload | None:
    tensors = [object()] * count
    return next((each for each in _overloads(target) if _fit(each, tensors, {}, bool)), None)


@cache
def _overloads(target: OpOverload | OpOverloadPacket) -> list[OpOverload]:
    if isinstance(target, OpOverload):
        return [target]
    overloads = [getattr(target, name) for name in target.overloads()]
    # The others are TorchScript's operators on numbers and lists, which share these names.
    return [each for each in overloads if torch._C._dispatch_has_kernel(each.name())] or overloads


@cache
def _parameter_types(overload: OpOverload) -> dict[str, Any]:
    return {each.name: each.real_type for each in overload._schema.arguments}


def _fit(
    overload: OpOverload, args: Any, kwargs: Mapping[str, Any], is_tensor: IsTensor
) -> BoundCall | None:
    schema, types = schema_of(overload), _parameter_types(overload)
    given = dict(zip(schema.inputs, args, strict=False), **kwargs)
    if len(given) != len(args) + len(kwargs) or not given.keys() <= types.keys():
        return None
    takes_numbers = torch._C._should_allow_numbers_as_tensors(overload._opname)
    for name, kind in types.items():
        if name not in given:
            if name not in schema.defaults:
                return None
        elif type(given[name]) is int and name in schema.repeats:
            given[name] = [given[name]] * schema.repeats[name]
        elif not _accepts(kind, given[name], is_tensor, takes_numbers):
            return None
    count = max((at + 1 for at, name in enumerate(schema.inputs) if name in given), default=0)
    positional = tuple(given.pop(name, schema.defaults.get(name)) for name in schema.inputs[:count])
    return BoundCall(overload, positional, given)


def _accepts(kind: Any, value: Any, is_tensor: IsTensor, takes_numbers: bool) -> bool:
    name = kind.kind()
    if name == "OptionalType":
        return value is None or _accepts(kind.getElementType(), value, is_tensor, False)
    if name == "ListType" and isinstance(value, tuple | list):
        return all(_accepts(kind.getElementType(), item, is_tensor, False) for item in value)
    tensor = is_tensor(value)
    if name == "TensorType":
        return tensor or (takes_numbers and (tensor is False or isinstance(value, _NUMBERS)))
    if tensor is None:
        return name != "ListType" and isinstance(value, _LITERAL_TYPES.get(name, object))
    return not tensor and name in _SYMBOLIC_TYPES
