"""Only for other Cython modules: see merging.pxd."""

__pyx_capi__: dict[str, object]

class OverlookedCycleError(Exception): ...
