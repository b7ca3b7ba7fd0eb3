"""Symbolic sizes: SymInt, SymNode and the checks that are built on them."""
