"""Rewrite rules on PyTorch graphs: their language, and the rules that `simplify` uses."""
