"""Graphs, nodes and code generation. Nothing here imports a framework."""
