"""Effects that depend on a call's arguments, found by the names of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, reduce
from typing import Any, TypeAlias

from fastfx.analysis.dialect import PURE, Arguments, Effect

# The effect of every call of a target, or a function from a node to the effect of that call.
EffectSpec: TypeAlias = Effect | Callable[[Any], Effect]

_TRAINING_FLAGS = ("training", "train", "use_input_stats")
# Schemas call their first tensor `self` and functions call it `input`. PyTorch's argument parser
# also takes NumPy's names.
_FIRST = ("self", "input", "x", "a", "x1")
_KEYWORDS = {"self": _FIRST, "input": _FIRST, "other": ("other", "x2")}
NEEDS_GRAD = Effect(unfoldable="it makes a tensor that requires gradients")


@dataclass(frozen=True)
class Parameter:
    """Where a call passes one argument. `position` is None for a keyword-only parameter."""

    name: str
    position: int | None = None
    default: Any = None

    @property
    def slots(self) -> Arguments:
        names = _KEYWORDS.get(self.name, (self.name,))
        return names if self.position is None else (self.position, *names)

    def passed_by(self, node: Any) -> Any:
        if self.position is not None and self.position < len(node.args):
            return node.args[self.position]
        return node.kwargs.get(self.name, self.default)


@cache
def union(first: Effect, second: Effect) -> Effect:
    """Return the effect of a call that may do what either does."""

    def either(a: Any, b: Any) -> Any:
        return tuple(dict.fromkeys(a + b)) if isinstance(a, tuple) else a or b

    return Effect(*(either(getattr(first, f.name), getattr(second, f.name)) for f in fields(first)))


def effect_of(rule: EffectSpec, node: Any) -> Effect:
    return rule if isinstance(rule, Effect) else rule(node)


def any_of(rules: Iterable[EffectSpec]) -> EffectSpec:
    """Return the rule for a call that may follow any of `rules`."""
    distinct = list(dict.fromkeys(rules))
    effects = [rule for rule in distinct if isinstance(rule, Effect)]
    if len(effects) == len(distinct):
        return reduce(union, effects)
    return lambda node: reduce(union, [effect_of(rule, node) for rule in distinct])


def refine(effect: Effect, parameters: Mapping[str, Parameter]) -> EffectSpec:
    """Add to `effect` what a call's flags switch on, and take away what they switch off."""
    training = [parameters[name] for name in _TRAINING_FLAGS if name in parameters]
    rules: list[EffectSpec] = [effect]
    if effect.random:
        rates = [parameters[name] for name in ("dropout_p", "dropout") if name in parameters]
        rules = [_switched(training + rates, effect, replace(effect, random=False))]
    if "running_mean" in parameters and "running_var" in parameters:
        statistics = parameters["running_mean"].slots + parameters["running_var"].slots
        rules.append(_switched(training, Effect(writes=statistics)))
    if "inplace" in parameters:
        rules.append(_switched([parameters["inplace"]], on_input(writes=True)))
    if "max_norm" in parameters and "weight" in parameters:
        renormalizes = Effect(writes=parameters["weight"].slots)
        max_norm = parameters["max_norm"]
        rules.append(lambda node: PURE if max_norm.passed_by(node) is None else renormalizes)
    if "pin_memory" in parameters:
        rules.append(_switched([Parameter("requires_grad", default=False)], NEEDS_GRAD))
    return any_of(rules)


def on_input(*, writes: bool = False) -> Effect:
    """Return the effect of a call that may return its first argument, and perhaps write to it."""
    first = Parameter("self", 0).slots
    return Effect(aliases=first, writes=first if writes else ())


def _switched(flags: list[Parameter], on: Effect, off: Effect = PURE) -> EffectSpec:
    """A flag that another node computes may be on."""
    if not flags:
        return on
    return lambda node: off if any(_is_off(flag.passed_by(node)) for flag in flags) else on


def _is_off(value: Any) -> bool:
    return isinstance(value, int | float) and not value
