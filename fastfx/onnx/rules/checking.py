"""Run an ONNX model with and without one rule, for `fastfx.rewrite.check_rule`."""

from __future__ import annotations

from typing import Any

from fastfx.onnx.check.runs import Check
from fastfx.onnx.io.loading import load_bytes
from fastfx.onnx.model.model import Model
from fastfx.onnx.rules.language import OnnxLanguage
from fastfx.onnx.shapes.inference import Inference
from fastfx.rewrite import Rewriter, RewriteReport, Rule


def run_both(rule: Rule, proto: Any, inputs: Any) -> tuple[RewriteReport, list[Any], list[Any]]:
    """Return the rule's report, and the outputs before and after it, under onnxruntime."""
    original = proto.SerializeToString()
    model, check = load_bytes(original), Check(inputs, None)
    before = check.run_original(model, original)
    return apply_rules(model, [rule]), before, check.run_result(model, None)


def apply_rules(model: Model, rules: list[Rule]) -> RewriteReport:
    """Apply some rules to a loaded model, and do nothing else."""
    language = OnnxLanguage(model, Inference(model), {})
    rewriter = Rewriter(rules, describe=model.describe)
    rewriter.run(model.graph, language)
    language.declare_new_values()
    report: RewriteReport = rewriter.report
    return report
