"""Compiled reads of PyTorch's config modules."""
