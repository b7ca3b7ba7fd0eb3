"""Drop the functions whose calls have all been folded away."""

from __future__ import annotations

from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.model.operators import Operator


def uncalled_functions(model: Model, spared: set[Scope]) -> set[Scope]:
    """Return the functions that neither the main graph nor one of `spared` reaches."""
    if not model.functions:
        return set()
    members = model.members()
    seen = {model.main, *spared}
    pending = list(seen)
    while pending:
        scope = pending.pop()
        reached = set(scope.carried_calls)
        for node in members[scope]:
            if type(operator := node.target) is Operator:
                reached.update(operator.scopes, [operator.function] if operator.function else [])
        pending.extend(reached - seen)
        seen |= reached
    return set(model.functions) - seen


def drop_uncalled_functions(model: Model, spared: set[Scope]) -> None:
    """Remove the functions that neither the main graph nor one of `spared` reaches."""
    if uncalled := uncalled_functions(model, spared):
        model.erase(set(), uncalled)
        model.functions = [function for function in model.functions if function not in uncalled]
