"""Typed code only: see the .pxd."""
