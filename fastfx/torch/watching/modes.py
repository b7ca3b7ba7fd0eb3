"""Telling a mode that only counts or logs operations from one that may change their results.

People measure what a model runs with such modes, so these should see the folded call.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=64)
def only_watches(handler: Callable[..., Any]) -> bool:
    """Tell whether a mode's handler always returns `func(*args, **kwargs)`, untouched."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(handler))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(function, ast.FunctionDef) or len(function.args.args) != 5:
        return False
    _, func, _, args, kwargs = (argument.arg for argument in function.args.args)
    keywords = (kwargs, f"{kwargs} or {{}}", "{}")
    calls = {f"{func}(*{args}, **{form})" for form in keywords[:2]}
    nodes = list(ast.walk(function))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    results = {ast.unparse(a.targets[0]) for a in assignments if ast.unparse(a.value) in calls}
    harmless = [
        a.targets[0]
        for a in assignments
        if ast.unparse(a.value) in (keywords if ast.unparse(a.targets[0]) == kwargs else calls)
    ]
    passed = {func, args, kwargs, *results}
    returns = [node.value for node in nodes if isinstance(node, ast.Return)]
    return (
        bool(returns)
        and all(value and ast.unparse(value) in calls | results for value in returns)
        and not any(_may_change(node, passed) and node not in harmless for node in nodes)
    )


def _may_change(node: ast.AST, names: set[str]) -> bool:
    if isinstance(node, ast.Attribute) and node.attr.endswith("_") and "__" not in node.attr:
        return True  # An in-place method.
    if not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        return False
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name) and node.id in names
