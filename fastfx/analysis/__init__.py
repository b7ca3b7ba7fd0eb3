"""Facts about a graph that passes rely on. Nothing here edits a graph or imports a framework."""
