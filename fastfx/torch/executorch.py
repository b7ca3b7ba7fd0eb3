"""`freeze` and `simplify` as passes for ExecuTorch's `transform` and `transform_passes`."""

from __future__ import annotations

from typing import Any

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from fastfx.passes.report import FoldReport
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.programs import freeze_program
from fastfx.torch.simplifying import simplify_options


class FoldPass(ExportedProgramPassBase):
    """Folds a program's constants. It takes `skip`, `pure` and `size_limit`, as `freeze` does.

    Attributes:
        report: The account of the last program that it ran on.
    """

    def __init__(self, **options: Any) -> None:
        self._options = FoldOptions(**options)
        self.report: FoldReport | None = None

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        frozen = freeze_program(exported_program, self._options, copy_weights=False)
        self.report = frozen.report
        return ExportedProgramPassResult(frozen, True)


class SimplifyPass(FoldPass):
    """Also rewrites the program. It takes `exact`, `rules` and `skip_rules` too."""

    def __init__(
        self, *, exact: bool = False, rules: Any = (), skip_rules: Any = (), **options: Any
    ) -> None:
        chosen = simplify_options(exact=exact, rules=rules, skip_rules=skip_rules)
        super().__init__(**chosen, **options)
