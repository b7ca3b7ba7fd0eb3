"""The terms of a pattern, and the `op` that builds them."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, NoReturn

from fastfx.rewrite.language import RuleError
from fastfx.rewrite.syntax import Operand, OperatorName, Operators, spell

# The keyword under which `**parameter` reaches a call.
_OTHERS: Final = "**"


class _PatternOperators(Operators):
    def _call(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs = kwargs.pop("_outputs", 1)
        labels = [None] * outputs if isinstance(outputs, int) else list(outputs)
        if not labels or isinstance(outputs, str):
            raise RuleError(f"_outputs is a count or a list of names, not {outputs!r}")
        call = Call(name, args, kwargs)
        results = [call] if len(labels) == 1 else [call[index] for index in range(len(labels))]
        for result, label in zip(results, labels, strict=True):
            result.label = label
        return call if len(labels) == 1 else results


PATTERN_OPERATORS: Final = _PatternOperators()


class Term(Operand):
    """A part of a pattern."""

    _op = PATTERN_OPERATORS

    def __bool__(self) -> NoReturn:
        raise RuleError("a pattern cannot branch on what it matches: use a condition, or `either`")

    def __iter__(self) -> Iterator[Any]:
        raise RuleError("to unpack a call's results, give it their number, as `_outputs=2`")

    def parts(self) -> list[Term]:
        """Return the terms directly inside this one."""
        return []


class Parameter(Term):
    """Binds a value, a literal or an attribute. `*` and `**` make it bind all that are left."""

    def __init__(self, name: str, *, is_optional: bool) -> None:
        self.name, self.is_optional = name, is_optional
        self.is_constant = False

    def __iter__(self) -> Iterator[Any]:
        yield Starred(self)

    def keys(self) -> list[str]:
        return [_OTHERS]

    def __getitem__(self, index: Any) -> Any:
        return self if index is _OTHERS else super().__getitem__(index)


#: Matches anything, and binds nothing. `*ANY` and `**ANY` match all the arguments that are left.
ANY: Final[Any] = Parameter("", is_optional=True)


@dataclass(frozen=True)
class Starred:
    """`*parameter`, at the end of a call's arguments or of a list."""

    parameter: Parameter


class Call(Term):
    """Matches a call. `others` binds the keywords that it does not name, and `label` its result."""

    def __init__(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.others: Parameter | None = kwargs.pop(_OTHERS, None)
        self.name, self.args, self.kwargs = name, args, kwargs
        self.label: str | None = None
        self._parts = list(terms_in([args, list(kwargs.values()), self.others]))

    def parts(self) -> list[Term]:
        return self._parts

    def __str__(self) -> str:
        return str(self.args[0]) if self.name is operator.getitem else spell(self.name)


class Either(Term):
    """Matches what any of its options does."""

    def __init__(self, options: tuple[Any, ...]) -> None:
        self.options = options

    def parts(self) -> list[Term]:
        return list(terms_in([[option] for option in self.options]))

    def __str__(self) -> str:
        return "|".join(dict.fromkeys(map(str, self.options)))


def either(*options: Any) -> Any:
    """Match the first of several patterns or literals that leads to a rewrite.

    A parameter that only another option mentions is None.
    """
    if not options:
        raise RuleError("either() needs at least one option")
    return Either(options)


def constant(parameter: Any) -> Any:
    """Make a parameter match only literals and constants, which is faster than a condition."""
    if not isinstance(parameter, Parameter) or parameter is ANY:
        raise RuleError("constant() takes one of the pattern's parameters")
    parameter.is_constant = True
    return parameter


def terms_in(argument: Any) -> Iterator[Term]:
    """Yield the terms in an argument, without going inside them."""
    if isinstance(argument, Term):
        yield argument
    elif isinstance(argument, Starred):
        yield argument.parameter
    elif isinstance(argument, Operators):
        raise RuleError("the pattern's first parameter is `op`, which cannot be an operand")
    elif isinstance(argument, OperatorName):
        raise RuleError("the pattern passes an operator as an operand, without calling it")
    elif isinstance(argument, tuple | list):
        if any(isinstance(item, Starred) for item in argument[:-1]):
            raise RuleError("a parameter with a * must come last")
        for item in argument:
            yield from terms_in(item)


def depths(result: Term) -> dict[Term, set[int]]:
    """Return each term of a pattern, and the numbers of calls that may lie above it."""
    found: dict[Term, set[int]] = {}
    stack = [(result, 0)]
    while stack:
        term, depth = stack.pop()
        if term is not ANY and depth not in found.setdefault(term, set()):
            found[term].add(depth)
            stack += [(part, depth + isinstance(term, Call)) for part in reversed(term.parts())]
    return found


def roots(result: Any) -> list[Any]:
    """Return the options for what stands at the top of a pattern."""
    if isinstance(result, Either):
        return [root for option in result.options for root in roots(option)]
    return [result]
