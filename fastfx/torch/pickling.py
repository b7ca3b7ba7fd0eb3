"""Pickling a torch.fx GraphModule node by node, in terms of PyTorch alone.

PyTorch pickles the generated source and traces it again on loading. That runs buffer updates and
random draws once, and bakes in their results.
"""

from __future__ import annotations

import copy
import operator
import pkgutil
from typing import Any

import torch
from torch import fx, nn

from fastfx.torch.effects.modules import HOOKS, is_input_check, shallow_twin

_DERIVED = ("_graph", "_code", "_lineno_map", "_prologue_start", "meta")
_HOOK_FLAGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)


class Call:
    """Unpickles as `function(*args)`, given `state` if there is one."""

    def __init__(self, function: Any, args: tuple[Any, ...], state: Any = None) -> None:
        self._reduction = (function, args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def exact_reduction(module: fx.GraphModule) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return a `__reduce__` value that rebuilds the module as a plain GraphModule."""
    state = {name: value for name, value in vars(module).items() if name not in _DERIVED}
    state = _without_input_checks(state)
    state["_modules"] = _exact_children(state["_modules"])
    return fx.GraphModule, (Call(nn.Module, (), state), graph_call(module.graph)), state


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give a new GraphModule the hooks that users put on the module it was made from."""
    state = _without_input_checks(vars(source))
    vars(target).update({name: copy.copy(state[name]) for name in (*HOOKS, *_HOOK_FLAGS)})


def picklable_target(target: Any) -> Any:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return Call(pkgutil.resolve_name, (f"torch:ops.higher_order.{target.name()}",))
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return Call(pkgutil.resolve_name, (f"torch:ops.{target}",))
    return target


def graph_call(graph: fx.Graph) -> Call:
    """Each node refers only to earlier ones, so pickle does not recurse along the graph."""
    empty = Call(fx.Graph, ())
    steps: dict[fx.Node, Any] = {}
    targets: dict[int, Any] = {}
    for node in graph.nodes:
        target = targets.setdefault(id(node.target), picklable_target(node.target))
        args, kwargs = fx.map_arg((node.args, node.kwargs), steps.__getitem__)
        steps[node] = Call(fx.Graph.create_node, (empty, node.op, target, args, kwargs, node.name))
    set_codegen = Call(fx.Graph.set_codegen, (empty, graph._codegen))
    return Call(operator.getitem, ([empty, set_codegen, *steps.values()], 0))


def _exact_children(children: dict[str, Any]) -> dict[str, Any]:
    exact = dict(children)
    for name, child in children.items():
        if _is_plain_graph_module(child):
            exact[name] = Call(*exact_reduction(child))
        elif child is not None and not isinstance(child, fx.GraphModule):
            below = _exact_children(child._modules)
            if any(below[key] is not each for key, each in child._modules.items()):
                exact[name] = shallow_twin(child, _modules=below)
    return exact


def _is_plain_graph_module(module: Any) -> bool:
    return isinstance(module, fx.GraphModule) and type(module).__mro__[1] is fx.GraphModule


def _without_input_checks(state: dict[str, Any]) -> dict[str, Any]:
    """`ExportedProgram.module()` adds closures that check its inputs and forbid `train()`."""
    state = {name: value for name, value in state.items() if not _is_exports(value)}
    for name in HOOKS:
        hooks = state[name]
        state[name] = type(hooks)(
            (key, hook) for key, hook in hooks.items() if not _is_exports(hook)
        )
    state["_modules"] = {
        name: type(child)() if is_input_check(child) else child
        for name, child in state["_modules"].items()
    }
    return state


def _is_exports(value: Any) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith("torch.export.")
