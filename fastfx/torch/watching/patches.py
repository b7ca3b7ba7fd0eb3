"""Finding monkeypatches of PyTorch's functions and tensor methods, which may have any effect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch.nn import functional

from fastfx.analysis.dialect import UNKNOWN
from fastfx.torch.dialect.effects.functions import method_rule
from fastfx.torch.fx.modules import package_of


def is_foreign(member: Any) -> bool:
    """Tell whether a value is a callable from outside PyTorch, whatever name it has taken."""
    home = getattr(member, "__globals__", {}).get("__name__", type(member).__module__)
    return callable(member) and package_of(home) not in ("torch", "builtins")


def patched_method(*namespaces: Mapping[str, Any]) -> str | None:
    """Return the name of a known tensor method that one of these binds to foreign code."""
    members = (item for namespace in namespaces for item in namespace.items())
    patched = (name for name, member in members if is_foreign(member))
    return next((name for name in patched if method_rule(name) is not UNKNOWN), None)


def functions_named_by(function: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the functions of `torch` and `functional` that a function may call, at any depth."""
    pending, seen = [function], set[str]()
    while pending:
        if type(caller := pending.pop()) is not FunctionType:
            continue
        names = set(caller.__code__.co_names) - seen
        seen |= names
        for home in (vars(torch), vars(functional)):
            for name in names:
                if callable(home.get(name)) and not isinstance(home[name], type):
                    pending.append(home[name])
                    yield home, name
