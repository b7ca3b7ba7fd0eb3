"""A numerical check of a rule: run a model with and without it."""

from __future__ import annotations

import pkgutil
from typing import Any

from fastfx.rewrite.language import RuleError
from fastfx.rewrite.report import RewriteReport
from fastfx.rewrite.rule import Rule

# Each takes the rule, the model and its inputs, and returns a report and two lists of arrays.
_RUNNERS = {
    "onnx": "fastfx.onnx.rules.checking:run_both",
    "torch": "fastfx.torch.rules.checking:run_both",
    "numpy": "fastfx.numpy.language:run_both",
}


def check_rule(
    rule: Rule, model: Any, inputs: Any = None, *, rtol: float = 1e-4, atol: float = 1e-5
) -> RewriteReport:
    """Apply one rule to a copy of a model, and compare the outputs of both.

    A rule that claims to be `exact` must give the same bits.

    Args:
        model: An ONNX model, an ExportedProgram, a GraphModule, or a module or function to export.
        inputs: A tuple of arguments, or for ONNX a dict of arrays.

    Raises:
        RuleError: The rule matched nothing, never settled, or changed an output.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"check_rule takes a Rule, not {rule!r}")
    report: RewriteReport
    run_both = pkgutil.resolve_name(_RUNNERS[_framework(model, inputs)])
    report, expected, actual = run_both(rule, model, inputs)
    if not report:
        raise RuleError(f"the rule matched nothing, so nothing was checked\n{report.why(rule)}")
    if report.unsettled:
        raise RuleError(f"the rule {rule.name} never settles: it matches its own replacement")
    for number, (before, after) in enumerate(zip(expected, actual, strict=True)):
        if difference := _difference(before, after, rule.exact, rtol, atol):
            raise RuleError(f"the rule {rule.name} changes output {number}: {difference}")
    return report


def _framework(model: Any, inputs: Any) -> str:
    things = [model, *(inputs if isinstance(inputs, tuple | list) else [inputs])]
    packages = {kind.__module__.partition(".")[0] for each in things for kind in type(each).__mro__}
    return "torch" if "torch" in packages else "onnx" if hasattr(model, "opset_import") else "numpy"


def _difference(before: Any, after: Any, exact: bool, rtol: float, atol: float) -> str | None:
    import numpy as np  # Here, to keep it out of the import of every pass.

    before, after = np.asarray(before), np.asarray(after)
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        return f"{before.dtype}{list(before.shape)} became {after.dtype}{list(after.shape)}"
    if before.dtype.kind not in "fc":
        return None if np.array_equal(before, after) else "its values differ"
    wrong = ~np.isclose(after, before, rtol=rtol, atol=atol, equal_nan=True)
    if wrong.any():
        first = f"{before[wrong][0]} became {after[wrong][0]}"
        return f"{wrong.sum():,} of {wrong.size:,} values differ; {first}"
    if exact and before.tobytes() != after.tobytes():
        return "its bits differ, though the rule is marked exact"
    return None
