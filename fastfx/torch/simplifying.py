"""`simplify` for PyTorch: what `freeze` does, after rewriting, merging and pruning."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, Final

from fastfx.rewrite import Rule, RuleError
from fastfx.rewrite.rule import as_rules
from fastfx.torch.pipeline.steps import merge_subexpressions, remove_dead_code
from fastfx.torch.rules import adapters, merges, no_ops

RULES: Final = (*no_ops.RULES, *adapters.RULES, *merges.RULES)


def simplify_options(
    *, exact: bool = False, rules: Iterable[Rule] = (), skip_rules: Collection[str] = ()
) -> dict[str, Any]:
    """Return the `FoldOptions` that turn a freeze into a simplification.

    A user's rules see the graph as it is, then without its no-ops, and only then with merges.
    """
    skipped = {skip_rules} if isinstance(skip_rules, str) else set(skip_rules)
    if unknown := sorted(skipped - {rule.name for rule in RULES}):
        known = ", ".join(rule.name for rule in RULES)
        raise RuleError(f"no built-in PyTorch rule is named {unknown[0]!r}; there are {known}")
    built_in = tuple(rule for rule in RULES if rule.name not in skipped)
    groups: tuple[tuple[Rule, ...], ...] = (built_in,)
    if own := as_rules(rules):
        groups = (own, tuple(rule for rule in built_in if rule in no_ops.RULES), built_in)
    return {"rules": groups, "exact": exact, "rewrites": (merge_subexpressions, remove_dead_code)}
