"""Typed code only: see the .pxd."""

from typing import final

__pyx_capi__: dict[str, object]

@final
class Bulk:
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
