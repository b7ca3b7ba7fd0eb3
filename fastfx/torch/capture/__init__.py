"""The direct route from a plain module to a graph. It reads the user's code, and never runs it."""
