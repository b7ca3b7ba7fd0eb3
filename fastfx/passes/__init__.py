"""Passes over fastfx and torch.fx graphs.

Each takes a module or a graph, works in place, and returns whether it changed anything.
"""

from fastfx.analysis.dialect import Dialect, Effect
from fastfx.passes.constant_folding import fold_constants
from fastfx.passes.dead_code import eliminate_dead_code
from fastfx.passes.manager import PassError, PassManager, PassReport
from fastfx.passes.report import FoldReport
from fastfx.passes.rewriting import rewrite
from fastfx.passes.sorting import CycleError, sort_topologically
from fastfx.passes.subexpressions import eliminate_common_subexpressions

__all__ = [
    "CycleError",
    "Dialect",
    "Effect",
    "FoldReport",
    "PassError",
    "PassManager",
    "PassReport",
    "eliminate_common_subexpressions",
    "eliminate_dead_code",
    "fold_constants",
    "rewrite",
    "sort_topologically",
]
