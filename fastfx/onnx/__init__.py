"""Constant folding and simplification for ONNX models."""

from fastfx.onnx.api import fold, fold_file, simplify, simplify_file
from fastfx.onnx.exporter import export
from fastfx.onnx.report import Report

__all__ = ["Report", "export", "fold", "fold_file", "simplify", "simplify_file"]
