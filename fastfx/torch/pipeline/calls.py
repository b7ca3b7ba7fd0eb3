"""Telling one way of calling a plain module from another, and tracing the module for each."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastfx.torch.capture.interpreter import Untraceable
from fastfx.torch.capture.tracer import DirectTracer, TracedValue
from fastfx.torch.dialect.tensors import SCALARS
from fastfx.torch.watching.assumptions import Assumptions

_FLAGS = frozenset([type(None), bool, str, torch.dtype, torch.device])


class CallSignature(NamedTuple):
    """What a graph is specialized to.

    Attributes:
        arguments: For each, its class if the graph receives it, `(value,)` if it is baked in, or
            None if it is an object that a graph cannot take.
        keywords: The names of the last arguments.
    """

    arguments: tuple[Hashable, ...]
    keywords: tuple[str, ...]


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallSignature, list[Any]]:
    """Return a call's signature, and the inputs of a graph that was traced for it."""
    arguments: list[Any] = []
    inputs = []
    for value in (*args, *kwargs.values()):
        if type(value) in _FLAGS:
            arguments.append((value,))
        else:
            arguments.append(type(value) if is_data(value) else None)
            inputs.append(value)
    return CallSignature(tuple(arguments), tuple(kwargs)), inputs


def is_data(value: Any, depth: int = 16) -> bool:
    """Tell whether a value holds only tensors, numbers and the like, whose methods are known."""
    kind = type(value)
    if kind is tuple or kind is list or kind is dict:
        items = value.values() if kind is dict else value
        return depth > 0 and all(is_data(item, depth - 1) for item in items)
    return kind in SCALARS or isinstance(value, Tensor)


def usual_signature(module: nn.Module) -> CallSignature:
    """Return the signature of a call with a tensor for each required parameter."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    required = [
        each
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    keywords = tuple(each.name for each in required if each.kind is each.KEYWORD_ONLY)
    return CallSignature((Tensor,) * len(required), keywords)


def trace_call(module: nn.Module, call: CallSignature, assumptions: Assumptions) -> DirectTracer:
    """Trace a module by the direct route. Even a refusal rests on what is added to `assumptions`.

    Raises:
        Untraceable: The call leaves the closed list.
    """
    if None in call.arguments:
        raise Untraceable("it is given an object that is no tensor, number or container of them")
    tracer, count = DirectTracer(module, assumptions), len(call.arguments) - len(call.keywords)
    code = getattr(type(module).forward, "__code__", None)
    names = [*code.co_varnames[1 : code.co_argcount]] if code else []
    names = [*(names + [f"arg_{index}" for index in range(count)])[:count], *call.keywords]
    values = []
    for name, argument in zip(names, call.arguments, strict=True):
        if isinstance(argument, type):
            declared = Tensor if issubclass(argument, Tensor) else None
            values.append(TracedValue(tracer.graph.placeholder(name, declared), argument))
        else:
            values.append(argument[0])  # type: ignore[index]
    tracer.trace(values[:count], dict(zip(call.keywords, values[count:], strict=True)))
    return tracer
