"""A rewrite rule, checked when it is made."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

from fastfx.rewrite.language import RuleError
from fastfx.rewrite.names import check_name
from fastfx.rewrite.patterns import PATTERN_OPERATORS, Call, Parameter, Term, depths, roots

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Callback(NamedTuple):
    """A condition or a replacement, and what to pass to it."""

    function: Callable[..., Any]
    takes_op: bool
    names: tuple[str, ...]


class Rule:
    """Replaces what matches a pattern, wherever that is safe and the condition holds.

    Args:
        pattern: Takes `op` and some parameters, and returns a call, or a tuple of calls.
        replacement: Takes `op` and any of those parameters, and returns as many values.
        condition: Takes the same, and tells whether to rewrite. It may raise `NoMatch`.
        name: How reports name the rule.
        exact: The replacement gives the same bits, so that the rule runs under `exact=True`.
        shared: Values inside the pattern may have other uses, and then stay in the graph.
            A list allows that only for the values to which `_outputs` gives these names.

    Raises:
        RuleError: The rule is malformed.
    """

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        condition: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        exact: bool = False,
        shared: bool | Collection[str] = False,
    ) -> None:
        self.exact = exact
        self.shared: Literal[True] | tuple[str, ...] = (
            True if shared is True else tuple(shared or ())
        )
        parameters = _pattern_parameters(pattern)
        self.results = _trace(pattern, parameters)
        _check_operators(pattern, self.results)
        #: The names that a match binds: the parameters, and those given to `_outputs`.
        self.names = _bound_names(self.results, parameters)
        if self.shared is not True and not set(self.shared) <= set(self.names):
            raise RuleError(f"shared must be a bool or a list of the pattern's names, not {shared}")
        self.name = name or _default_name(pattern, self.results[0])
        self.replacement = _callback(replacement, "replacement", self.names)
        self.condition = (
            None if condition is None else _callback(condition, "condition", self.names)
        )

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"


def as_rules(rules: Iterable[Rule] | Rule) -> tuple[Rule, ...]:
    """Return what a user gave as `rules`, or raise TypeError."""
    listed = tuple(rules) if isinstance(rules, Iterable) else (rules,)
    if others := [each for each in listed if not isinstance(each, Rule)]:
        raise TypeError(f"rules must be a list of fastfx.rewrite.Rule, but one is {others[0]!r}")
    return listed


def _signature(function: Any, role: str) -> list[inspect.Parameter]:
    if not callable(function):
        raise RuleError(f"a rule's {role} must be a function, not {function!r}")
    return list(inspect.signature(function).parameters.values())


def _pattern_parameters(pattern: Any) -> dict[str, Parameter]:
    declared = _signature(pattern, "pattern")
    if not declared or declared[0].kind not in _POSITIONAL:
        raise RuleError("a pattern's first parameter must take `op`")
    if odd := [str(each) for each in declared[1:] if each.kind not in _NAMED]:
        raise RuleError(f"a pattern's parameters must be plain names, unlike {odd[0]}")
    return {
        each.name: Parameter(each.name, is_optional=each.default is None)
        for each in declared[1:]
        if each.default is None or each.default is each.empty  # Others are the pattern's own.
    }


def _trace(pattern: Callable[..., Any], parameters: dict[str, Parameter]) -> list[Term]:
    try:
        returned = pattern(PATTERN_OPERATORS, **parameters)
    except RuleError:
        raise
    except Exception as error:
        is_method = isinstance(getattr(error, "obj", None), Term)
        hint = "; write op.exp(x) for x.exp(), and leave types to a condition" if is_method else ""
        raise RuleError(f"the pattern raised {type(error).__name__}: {error}{hint}") from error
    results = list(returned) if isinstance(returned, tuple | list) and returned else [returned]
    if not all(isinstance(root, Call) for result in results for root in roots(result)):
        raise RuleError("a pattern must return a call, such as op.neg(x), or a tuple of calls")
    if len(set(results)) < len(results):
        raise RuleError("the pattern returns the same call twice")
    reached = set(depths(results[0]))
    for number, result in enumerate(results[1:], 2):
        terms = depths(result)
        if reached.isdisjoint(terms):
            raise RuleError(f"result {number} of the pattern shares nothing with those before it")
        reached.update(terms)
    return results


def _check_operators(pattern: Any, results: list[Term]) -> None:
    """Look up a user's operators. Looking up the built-in rules' would only slow the import."""
    if not str(getattr(pattern, "__module__", "")).startswith("fastfx."):
        for term in (term for result in results for term in depths(result)):
            if isinstance(term, Call):
                check_name(term.name)


def _bound_names(results: list[Term], parameters: dict[str, Parameter]) -> tuple[str, ...]:
    terms = {term: None for result in results for term in depths(result)}
    if unused := [name for name, parameter in parameters.items() if parameter not in terms]:
        raise RuleError(f"the pattern does not use its parameter {unused[0]!r}")
    if any(isinstance(term, Parameter) and parameters.get(term.name) is not term for term in terms):
        raise RuleError("the pattern uses a parameter of another pattern")
    labels = [term.label for term in terms if isinstance(term, Call) and term.label]
    if clashes := [label for label in labels if label in parameters]:
        raise RuleError(f"{clashes[0]!r} names both a parameter and a result")
    return tuple(dict.fromkeys([*parameters, *labels]))


def _callback(function: Any, role: str, bound: Collection[str]) -> Callback:
    declared = _signature(function, role)
    first = declared[0] if declared else None
    takes_op = first is not None and first.kind in _POSITIONAL and first.name not in bound
    names: list[str] = []
    for each in declared[takes_op:]:
        if each.kind is each.VAR_KEYWORD:
            names = list(bound)
        elif each.kind in _NAMED and each.name in bound:
            names.append(each.name)
        elif each.default is each.empty:
            known = ", ".join(bound) or "nothing"
            raise RuleError(f"the {role} takes `{each}`, but the pattern binds {known}")
    return Callback(function, takes_op, tuple(names))


def _default_name(pattern: Any, result: Term) -> str:
    """Name a rule after its pattern's function, or else after its operators."""
    name = str(getattr(pattern, "__name__", "pattern")).strip("_")
    if name not in ("<lambda>", "pattern"):
        return name
    calls = (str(term) for term in depths(result) if isinstance(term, Call))
    return "_".join(dict.fromkeys(calls))
