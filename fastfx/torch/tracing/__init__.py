"""Turning a module's Python `forward` into a graph, only where the graph does exactly the same."""
