"""Only compiled code uses this module: see members.pxd."""

__pyx_capi__: dict[str, object]
