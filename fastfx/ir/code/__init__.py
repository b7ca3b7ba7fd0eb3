"""Turning a graph into Python source or printed text, and running it without either."""
