"""sympy's arithmetic, comparisons and simplification, on expressions of sizes and indices."""

import operator
import sys

from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.part import Part, Patch

_REMEMBERED = {
    "sympy.core.expr": [f"Expr.__{name}__" for name in ("add", "radd", "sub", "mul", "rmul")],
    "sympy.core.function": ["expand"],
    "sympy.core.relational": ["Equality.__new__", "Unequality.__new__", "_Inequality.__new__"],
    "sympy.functions.elementary.miscellaneous": ["MinMaxBase.__new__"],
    "torch.utils._sympy.functions": ["MinMaxBase.__new__"],
}


def _apply(patch: Patch) -> None:
    import sympy

    from fastfx.torch.dropin.algebra import affine, memo

    for module, names in _REMEMBERED.items():
        for name in names:
            function = operator.attrgetter(name)(sys.modules[module])
            remembered = memo.Memo(original(f"{module}:{name}"))
            patch.function(function, remembered, compare_by=_itself, traced=True)
    patch.function(sympy.simplify, affine.simplify, compare_by=_itself, traced=True)


def _itself(value: object) -> object:
    return value


PARTS = [
    Part(
        "sympy",
        {**_REMEMBERED, "sympy.simplify.simplify": ["simplify"]},
        _apply,
        needs=["dynamo inlining"],
    ),
]
