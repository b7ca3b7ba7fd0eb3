"""The NumPy dialect, and folding for graph modules over arrays."""
