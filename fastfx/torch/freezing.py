"""`freeze`: a model for deployment, with its constants baked in and unused weights dropped."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fastfx.errors import FastfxError
from fastfx.ir.module import GraphModule, attribute, attribute_targets
from fastfx.passes.folding import SIZE_LIMIT
from fastfx.torch.bodies import Body
from fastfx.torch.building import graph_module
from fastfx.torch.convert import to_fx
from fastfx.torch.dialect import GRAPH_MODULES, TorchDialect, constant_names, runs_its_graph
from fastfx.torch.folding import unfolded
from fastfx.torch.options import Options
from fastfx.torch.pickling import copy_hooks, exact_reduction
from fastfx.torch.programs import freeze_file, freeze_program
from fastfx.torch.scopes import Scopes
from fastfx.torch.tensors import exact_copies, tensors_in
from fastfx.torch.tracing.audit import Untraceable
from fastfx.torch.tracing.capture import Capture, Fixed, call_pattern, capture, parameters_of

__all__ = ["freeze", "freeze_file"]


def freeze(
    model: Any,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> Any:
    """Return a plain GraphModule, or an ExportedProgram for one, that has its own weights."""
    options = Options(skip, pure, size_limit)
    if isinstance(model, ExportedProgram):
        return freeze_program(model, options, copy_weights=True)
    model, captured = _capture(unfolded(model))
    dialect = TorchDialect(captured.root, trainable=True)
    scopes = Scopes(captured.graph, dialect, options)
    folding = scopes.fold()
    names = constant_names(captured.root, len(folding.values))
    graph = folding.remaining_graph(names)
    constants = dict(zip(names, map(_as_attribute, folding.values), strict=True))
    bodies = scopes.close(graph, folding.report.stored)
    constants |= {node.target: body for node, body in bodies.items()}
    needed = {
        target: constants[target] if target in constants else attribute(captured.root, target)
        for target in attribute_targets(graph)
    }
    if isinstance(model, GraphModule):
        frozen = GraphModule(_copied(needed), graph)
        vars(frozen).setdefault("report", folding.report)
        return frozen
    module = graph_module(_copied(needed), to_fx(graph), type(model).__name__)
    module.training = model.training
    copy_hooks(model, module)
    # Each GraphModule has a class of its own, which is no part of its pickle.
    own_class: Any = type(module)
    own_class.__reduce__ = exact_reduction
    if not hasattr(module, "report"):
        own_class.report = folding.report
    return module


def _capture(model: Any) -> tuple[Any, Capture]:
    """Return the model, or a module that calls it, and the graph of that."""
    try:
        if not isinstance(model, GRAPH_MODULES):
            return _trace(model)
        if not runs_its_graph(model):
            raise Untraceable("its forward is not just its graph")
        return model, Capture(model.graph, model)
    except Untraceable as error:
        raise FastfxError(
            f"this {type(model).__name__} cannot be frozen, because {error}; "
            "freeze the result of torch.export.export instead"
        ) from error


def _trace(module: nn.Module) -> tuple[nn.Module, Capture]:
    """Trace for any arguments or, failing that, for optional ones left at their defaults."""
    parameters = parameters_of(module)
    flags = [p for p in parameters if p.default is None or isinstance(p.default, bool | str)]
    try:
        return module, _trace_with(module, parameters, [])
    except Untraceable:
        is_stock = str(type(module).forward.__module__).startswith("torch.nn.modules.")
        if not is_stock or len(parameters) < len(inspect.signature(module.forward).parameters):
            return module, _trace_with(module, parameters, flags, others=Tensor)
    caller = _caller_of(module)
    return caller, _trace_with(caller, parameters, [])


def _caller_of(module: nn.Module) -> nn.Module:
    """The tracer calls a stock submodule as it is, and does the work of its `weight_norm`."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(type(module).forward)
    caller: nn.Module = type(type(module).__name__, (nn.Module,), {"forward": forward})()
    caller.module, caller.training = module, module.training
    return caller


def _trace_with(
    module: nn.Module, parameters: list[Any], fixed: list[Any], others: type = object
) -> Capture:
    patterns = {p.name: Fixed(p.default) if p in fixed else others for p in parameters}
    keywords = {p.name: patterns.pop(p.name) for p in parameters if p.kind is p.KEYWORD_ONLY}
    captured = capture(module, call_pattern(list(patterns.values()), keywords), [])
    graph = captured.graph
    traced = iter(graph.find_nodes(op="placeholder"))
    body = next(node for node in graph.nodes if node.op != "placeholder")
    is_optional = False
    inputs = []
    with graph.inserting_before(body):
        for parameter in parameters:
            node = graph.placeholder(parameter.name) if parameter in fixed else next(traced)
            body.prepend(node)
            inputs.append(node)
            if parameter.default is not parameter.empty:
                node.args, is_optional = (parameter.default,), True
            elif is_optional:
                raise Untraceable(f"its required argument {parameter.name} follows an optional one")
        for parameter, node in zip(parameters, inputs, strict=True):
            if parameter in fixed:
                same = operator.eq if isinstance(parameter.default, str) else operator.is_
                message = f"this module was frozen for {parameter.name}={parameter.default!r}"
                check = graph.call_function(same, (node, parameter.default))
                graph.call_function(torch._assert, (check, message))
    _protect_augmented_operands(graph)
    return captured


def _protect_augmented_operands(graph: Any) -> None:
    """Generated code spells `iadd` as `a += b`, which rebinds a number for its other users too."""
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", None)
        if name != "setitem" and name in fx.graph.inplace_methods and len(node.args[0].users) > 1:
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(operator.getitem, ((node.args[0],), 0)))


def _as_attribute(value: Any) -> Any:
    """torch.fx follows a parameter through later tracing, where it would bake in a buffer."""
    return nn.Parameter(value, requires_grad=False) if isinstance(value, Tensor) else value


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy weights so that ties, shared storage and strides stay as they are."""
    held = [list(v.attributes()) if isinstance(v, Body) else v for v in attributes.values()]
    take = partial(copy.deepcopy, memo=exact_copies(tensors_in(held)))
    return {
        target: value.snapshot(take) if isinstance(value, Body) else take(value)
        for target, value in attributes.items()
    }
