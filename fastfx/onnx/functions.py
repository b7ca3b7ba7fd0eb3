"""Drop the functions whose calls have all been folded away."""

from __future__ import annotations

from fastfx.onnx.model import Model, Scope
from fastfx.onnx.operators import Operator


def called_functions(model: Model, roots: set[Scope]) -> set[Scope]:
    """Return the functions that the main graph or one of `roots` calls, directly or not."""
    if not model.functions:
        return set()
    members = model.members()
    seen = {model.main, *roots}
    pending = list(seen)
    while pending:
        for node in members[pending.pop()]:
            if type(operator := node.target) is Operator:
                reached = {operator.function, *operator.scopes} - seen
                seen.update(scope for scope in reached if scope is not None)
                pending.extend(scope for scope in reached if scope is not None)
    return seen.intersection(model.functions)


def drop_uncalled_functions(model: Model, spared: set[Scope]) -> None:
    """Remove the functions that neither the main graph nor one that is `spared` needs."""
    needed = called_functions(model, spared)
    if len(needed) < len(model.functions):
        model.erase(set(), set(model.functions) - needed)
        model.functions = [function for function in model.functions if function in needed]
