"""A GraphModule for a plain module from the direct route, which needs no example inputs."""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from torch import Tensor, fx, nn

from fastfx.torch.capture.interpreter import Untraceable
from fastfx.torch.capture.state import LITERALS
from fastfx.torch.capture.tracer import DirectTracer, TracedValue
from fastfx.torch.dialect.effects.modules import stock_effect
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.checks import require_tensor, require_value
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.fx.modules import has_stock_call, is_intercepted
from fastfx.torch.watching.assumptions import Assumptions


@dataclass(frozen=True)
class TracedModule:
    """A GraphModule, and whether the code that it came from asked for a training mode."""

    module: fx.GraphModule
    reads_training: bool


def trace_module(module: nn.Module) -> TracedModule:
    """Trace for any arguments or, failing that, for tensors and for flags at their defaults.

    Raises:
        Untraceable: Neither keeps to the closed list.
    """
    if is_intercepted(module) or not has_stock_call(type(module)):
        raise Untraceable("it has hooks, or a call of its own")
    parameters = _parameters(module)
    try:
        tracer = _trace(module, parameters, is_specialized=False)
    except Untraceable:
        if isinstance(module, nn.Sequential) or stock_effect(module).unknown:
            tracer = _trace(module, parameters, is_specialized=True)
        else:
            tracer = _trace(caller_of(module), parameters, is_specialized=False)
    _respell_operators(tracer.graph)
    traced = graph_module(tracer.root, to_fx(tracer.graph), type(module).__name__)
    traced.training = module.training
    return TracedModule(traced, any(read[-1] == "training" for read in tracer.state.held))


def _parameters(module: nn.Module) -> list[Parameter]:
    """Return the parameters of `forward`, if a graph's placeholders can stand for them."""
    parameters = inspect.signature(module.forward, follow_wrapped=False).parameters.values()
    named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    is_optional = False
    for each in named:
        if each.kind is each.VAR_POSITIONAL:
            raise Untraceable(f"it takes *{each.name}")
        if each.default is each.empty and is_optional:
            raise Untraceable(f"its required argument {each.name} follows an optional one")
        if (is_optional := each.default is not each.empty) and not _is_literal(each.default):
            raise Untraceable(f"a graph cannot hold the default of {each.name}")
    return named


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in LITERALS


def _trace(module: nn.Module, parameters: list[Parameter], *, is_specialized: bool) -> DirectTracer:
    tracer = DirectTracer(module, Assumptions())
    graph, values, nodes = tracer.graph, {}, {}
    for each in parameters:
        is_required = each.default is each.empty
        nodes[each.name] = node = graph.placeholder(each.name)
        node.args = () if is_required else (each.default,)
        is_flag = each.default is None or isinstance(each.default, bool | str)
        kind = Tensor if is_specialized and is_required else None
        values[each.name] = each.default if is_specialized and is_flag else TracedValue(node, kind)
    keywords = {p.name: values[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY}
    tracer.trace([value for name, value in values.items() if name not in keywords], keywords)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for name, value in values.items():
            if type(value) is not TracedValue:
                require_value(graph, nodes[name], value, name)
            elif value.is_asked:
                require_tensor(graph, value.node, name)
    return tracer


def caller_of(module: nn.Module) -> nn.Module:
    """Return a parent that only calls a module, and has its signature."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(type(module).forward)
    caller: nn.Module = type(type(module).__name__, (nn.Module,), {"forward": forward})()
    caller.module, caller.training = module, module.training
    return caller


def _respell_operators(graph: Any) -> None:
    """Replace the operators that torch.fx's generated code would get wrong."""
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", None)
        is_augmented = name != "setitem" and name in fx.graph.inplace_methods
        if not is_augmented and node.target is not operator.pow:
            continue
        if not hasattr(node.args[0], "users"):  # It would write `1 += x`, and `-1 ** x`.
            plain = str(name).removeprefix("i")
            node.target = pow if plain == "pow" else getattr(operator, f"__{plain}__")
        elif is_augmented and len(node.args[0].users) > 1:  # `n += 1` would rebind their `n` too.
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(operator.getitem, ((node.args[0],), 0)))
