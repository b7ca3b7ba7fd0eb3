"""Rewrite rules: a pattern, a replacement and a condition, for graphs of any framework."""

from fastfx.rewrite.checking import check_rule
from fastfx.rewrite.driver import Rewriter
from fastfx.rewrite.language import Language, NoMatch, RuleError, Schema
from fastfx.rewrite.patterns import ANY, constant, either
from fastfx.rewrite.report import RewriteReport
from fastfx.rewrite.rule import Rule
from fastfx.rewrite.values import Value

__all__ = [
    "ANY",
    "Language",
    "NoMatch",
    "RewriteReport",
    "Rewriter",
    "Rule",
    "RuleError",
    "Schema",
    "Value",
    "check_rule",
    "constant",
    "either",
]
