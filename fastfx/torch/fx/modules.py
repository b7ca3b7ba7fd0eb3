"""Looking at an nn.Module's hooks and members, and copying it shallowly."""

import keyword
from typing import Any

from torch import fx, nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def package_of(module_name: Any) -> str:
    """Return the top package in a `__module__` or a `__name__`, which need not be a string."""
    return str(module_name).partition(".")[0]


def is_intercepted(module: nn.Module) -> bool:
    """Tell whether calling a module runs code other than its class's `forward`."""
    members = vars(module)
    return (
        any(members[hooks] for hooks in HOOKS)
        or "forward" in members
        or members.get("_compiled_call_impl") is not None
    )


def is_stock_function(function: Any, beside: type) -> bool:
    """Tell whether a function was written in the same file as one of PyTorch's classes."""
    return getattr(function, "__globals__", {}).get("__name__") == beside.__module__


def has_stock_call(kind: type) -> bool:
    """Tell whether a class of modules is called by nn.Module's own code."""
    names = ("__call__", "_call_impl")
    return all(is_stock_function(getattr(kind, name), nn.Module) for name in names)


def is_patched(kind: type) -> bool:
    """Tell whether a method of one of PyTorch's module classes has been replaced from outside."""
    return not has_stock_call(kind) or any(
        package_of(getattr(member, "__globals__", {}).get("__name__")) != "torch"
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
        for member in vars(base).values()
        if callable(member) and not isinstance(member, staticmethod)
    )


def is_valid_target(path: str) -> bool:
    """Tell whether a GraphModule can hold an attribute under a dotted name, and spell it."""
    parts = path.split(".")
    is_taken = parts[0] == "meta" or hasattr(fx.GraphModule, parts[0])
    return not is_taken and not any(map(keyword.iskeyword, parts))


def shallow_copy(module: nn.Module, /, **changes: Any) -> Any:
    """Return a module of the same class that shares all its members but `changes`."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy


def is_input_check(module: nn.Module) -> bool:
    """Tell whether this is the module in which `ExportedProgram.module()` checks its inputs."""
    kind = type(module)
    return kind.__name__ == "GuardsFn" and kind.__module__ == "torch.export._unlift"
