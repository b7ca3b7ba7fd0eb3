"""Finding a misspelled operator when a rule is made, before its framework is known.

A name is wrong only if no framework could give it a meaning, now or later. So a framework's names
are judged once the program has imported it, and those of custom operators never.
"""

from __future__ import annotations

import difflib
import operator
import pkgutil
import sys
from collections.abc import Iterable
from typing import Any

from fastfx.rewrite.language import Language, RuleError

_ONNX_OPERATORS = "fastfx.onnx.rules.signatures:standard_operators"


def check_name(name: Any) -> None:
    """Raise RuleError if a pattern's operator is known not to exist."""
    if not isinstance(name, str) or "::" in name or _has_other_language(Language):
        return
    torch = sys.modules.get("torch")
    if _has(torch, f"ops.aten.{name}") or _has(sys.modules.get("numpy"), name):
        return
    packet, _, overload = name.partition(".")
    if overload:
        # Unless it is close to an overload, it may be in a namespace that is registered later.
        is_atens = _has(torch, f"ops.aten.{packet}") and not _has(torch, f"ops.{name}")
        overloads = (
            operator.attrgetter(packet)(torch.ops.aten).overloads() if torch and is_atens else ()
        )
        if hint := _hint(overload, overloads):
            raise RuleError(f"aten.{packet} has no overload {overload!r}{hint}")
    elif name[:1].isupper():  # Only ONNX spells its operators so.
        if "onnx" in sys.modules or "fastfx.onnx" in sys.modules:
            known = pkgutil.resolve_name(_ONNX_OPERATORS)()
            if name not in known:
                hint = _hint(name, known) or ": give its _domain="
                raise RuleError(f"ONNX has no operator {name!r}{hint}")
    elif torch is not None and _has(torch, "ops.aten.add"):
        registered = (each.partition(".")[0] for each in torch._C._dispatch_get_all_op_names())
        known = [each.removeprefix("aten::") for each in registered if each.startswith("aten::")]
        raise RuleError(f"neither ATen nor NumPy has an operator {name!r}{_hint(name, known)}")


def _has_other_language(base: type[Language]) -> bool:
    """Tell whether the program has defined a language of its own, whose names may be any."""
    return any(
        not kind.__module__.startswith("fastfx.") or _has_other_language(kind)
        for kind in base.__subclasses__()
    )


def _has(module: Any, path: str) -> bool:
    try:
        return callable(operator.attrgetter(path)(module))
    except AttributeError:
        return False


def _hint(name: str, known: Iterable[str]) -> str:
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1)
    return f": did you mean {by_lower_case[close[0]]}?" if close else ""
