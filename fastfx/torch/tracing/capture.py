"""The graph of a plain module for one way of calling it."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastfx.torch.tracing.audit import Untraceable
from fastfx.torch.tracing.symbol import Symbol
from fastfx.torch.tracing.tracer import NeedsCall, Tracer
from fastfx.torch.watching.guard import Guard

# The shape of a call's arguments: `Tensor` or `float` for a value that the graph receives,
# `object` for one of any type, `Fixed` for one that is baked in, and (type, items) for a container.
Pattern = Any

_FIXED_TYPES = frozenset([type(None), bool, str, torch.dtype, torch.device])
_CONTAINERS = (tuple, list, dict)
_KEY_TYPES = frozenset([str, int])
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Fixed:
    value: Hashable


@dataclass(frozen=True)
class Capture:
    """A graph, the holder of its attributes, and whether it is right only without gradients."""

    graph: Any
    root: Any
    needs_no_grad: bool = False


def pattern_of(value: Any, inputs: list[Any], depth: int = 0) -> Pattern:
    """Describe arguments, and append to `inputs` those that a graph receives.

    Raises:
        Untraceable: They include an object that only Python code can use.
    """
    kind = type(value)
    if kind in _FIXED_TYPES:
        return Fixed(value)
    if kind in _CONTAINERS and depth < _MAX_DEPTH:
        if kind is not dict or _KEY_TYPES.issuperset(map(type, value)):
            items = value.items() if kind is dict else enumerate(value)
            return kind, tuple([(key, pattern_of(item, inputs, depth + 1)) for key, item in items])
    elif isinstance(value, Tensor) or kind is int or kind is float:
        inputs.append(value)
        return Tensor if isinstance(value, Tensor) else float
    raise Untraceable(f"it was given a {kind.__qualname__}")


def call_pattern(args: list[Pattern], kwargs: dict[str, Pattern]) -> Pattern:
    """Return what `pattern_of((args, kwargs))` would for arguments with these patterns."""
    return tuple, ((0, (tuple, tuple(enumerate(args)))), (1, (dict, tuple(kwargs.items()))))


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    """Return the parameters of a module's `forward` that have a name of their own."""
    parameters = inspect.signature(module.forward).parameters.values()
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def usual_pattern(module: nn.Module) -> Pattern:
    """Describe a call with a tensor for each required parameter."""
    required = [p for p in parameters_of(module) if p.default is p.empty]
    return call_pattern(
        [Tensor for p in required if p.kind is not p.KEYWORD_ONLY],
        {p.name: Tensor for p in required if p.kind is p.KEYWORD_ONLY},
    )


def capture(module: nn.Module, pattern: Pattern, guards: list[Guard]) -> Capture:
    """Trace a module. What the outcome depends on is appended to `guards`, even on failure.

    Raises:
        Untraceable: No graph would do exactly what the module does.
    """
    called: set[type] = set()
    while True:
        guard = Guard()
        try:
            result = _attempt(Tracer(module, guard, called), module, pattern)
        except NeedsCall as failure:
            called.add(type(failure.module))
            continue
        except Exception as error:
            guards.append(guard)
            if isinstance(error, Untraceable):
                raise
            summary = str(error).partition("\n")[0]
            raise Untraceable(f"tracing raised {type(error).__name__}: {summary}") from error
        guards.append(guard)
        return result


def _attempt(tracer: Tracer, module: nn.Module, pattern: Any) -> Capture:
    if "forward" in vars(module):
        raise Untraceable("its forward has been replaced")
    arguments = Guard()

    def build(part: Any, name: str) -> Any:
        if isinstance(part, Fixed):
            return part.value
        if not isinstance(part, tuple):
            tracer.may_hide_none |= part is object
            node = tracer.graph.placeholder(name, Tensor if part is Tensor else None)
            return Symbol(tracer, node, is_tensor=part is Tensor)
        kind, items = part
        built = {key: build(item, f"{name}_{index}") for index, (key, item) in enumerate(items)}
        container = built if kind is dict else kind(built.values())
        arguments.hold_all(container)
        return container

    (_, (_, positional)), (_, (_, named)) = pattern[1]
    names = [p.name for p in parameters_of(module) if p.kind is not p.KEYWORD_ONLY]
    args = tuple(build(part, names[i] if i < len(names) else f"arg_{i}") for i, part in positional)
    tracer.trace(args, {name: build(part, name) for name, part in named})
    if not arguments.holds():
        raise Untraceable("it changes a list or dict that it is given")
    if tracer.may_hide_none and tracer.audit.tests_none:
        raise Untraceable("it asks whether a value is None, and a traced value cannot tell")
    return Capture(tracer.graph, tracer.root, tracer.audit.reads_grad_mode)
