"""Pickling a torch.fx GraphModule node by node, in terms of PyTorch alone.

PyTorch pickles the generated source and traces it again on loading. That runs buffer updates and
random draws once, and bakes in their results.
"""

from __future__ import annotations

import copy
import operator
import pkgutil
import sys
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn

from fastfx.torch.fx.guards import guards_as_graph
from fastfx.torch.fx.modules import HOOKS, is_input_check, shallow_copy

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

    def __call__(self, *args: Any) -> Any:
        """Let this be the `function` of another, which pickle allows only for a callable."""
        raise TypeError("a Call runs only when it is unpickled")


def exact_reduction(module: fx.GraphModule) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return a `__reduce__` value that rebuilds the module as a plain GraphModule."""
    state = {name: value for name, value in vars(module).items() if name not in _DERIVED}
    state = _without_input_checks(state)
    children = dict(state["_modules"])
    for node in module.graph.find_nodes(op="call_module"):
        if node.target in children and is_input_check(children[node.target]):
            children[node.target] = guards_as_graph(children[node.target], len(node.args))
    state["_modules"] = _exact_children(children)
    return fx.GraphModule, (Call(nn.Module, (), state), graph_call(module.graph)), state


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give a new GraphModule the hooks that users put on the module it was made from."""
    state = _without_input_checks(vars(source))
    vars(target).update({name: copy.copy(state[name]) for name in (*HOOKS, *_HOOK_FLAGS)})


def has_user_hooks(module: nn.Module) -> bool:
    """Tell whether a module has hooks besides those with which export checks its inputs."""
    return not all(_is_exports(hook) for name in HOOKS for hook in vars(module)[name].values())


def picklable_target(target: Any) -> Any:
    """Return what to pickle for a global, such as an operator, that pickle cannot find itself."""
    if isinstance(target, torch.memory_format):  # It needs protocol 4, and `torch.save` writes 2.
        return Call(pkgutil.resolve_name, (str(target).replace(".", ":"),))
    if type(target) is FunctionType and "<locals>" in target.__qualname__:
        # A wrapper such as `max_pool2d` takes the name of what it wraps, but not the qualified one.
        home, name = target.__module__, target.__name__
        if getattr(sys.modules.get(home), name, None) is target:
            return Call(pkgutil.resolve_name, (f"{home}:{name}",))
        return target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return Call(pkgutil.resolve_name, (f"torch:ops.higher_order.{target.name()}",))
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return Call(pkgutil.resolve_name, (f"torch:ops.{target}",))
    return target


def graph_call(graph: fx.Graph) -> Call:
    """Return what unpickles as a copy of a graph, one node at a time and so without recursion."""
    empty = Call(fx.Graph, ())
    steps: dict[fx.Node, Any] = {}
    targets: dict[int, Any] = {}

    def stand_in(leaf: Any) -> Any:
        return steps[leaf] if isinstance(leaf, fx.Node) else picklable_target(leaf)

    for node in graph.nodes:
        target = targets.setdefault(id(node.target), picklable_target(node.target))
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), stand_in)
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
                exact[name] = shallow_copy(child, _modules=below)
    return exact


def _is_plain_graph_module(module: Any) -> bool:
    return isinstance(module, fx.GraphModule) and type(module).__mro__[1] is fx.GraphModule


def _without_input_checks(state: dict[str, Any]) -> dict[str, Any]:
    """Drop the closures with which export checks the inputs' structure and forbids `train()`."""
    state = {name: value for name, value in state.items() if not _is_exports(value)}
    for name in HOOKS:
        hooks = state[name]
        state[name] = type(hooks)(
            (key, hook) for key, hook in hooks.items() if not _is_exports(hook)
        )
    return state


def _is_exports(value: Any) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith("torch.export.")
