"""Typed code only: see the .pxd."""

__pyx_capi__: dict[str, object]
