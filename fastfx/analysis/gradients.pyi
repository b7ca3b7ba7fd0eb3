"""Only Cython code uses this module."""

__pyx_capi__: dict[str, object]
