"""Compiled fake tensors: making them, and answering from their dispatch cache."""
