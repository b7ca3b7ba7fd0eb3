"""Only compiled code uses this module: see operators.pxd."""

from typing import final

__pyx_capi__: dict[str, object]

@final
class OperatorTraits: ...
