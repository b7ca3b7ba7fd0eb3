"""Rewrite rules on ONNX models: the engine's view of a model, and the built-in rules."""
