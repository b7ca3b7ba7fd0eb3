"""Only compiled code uses this module: see shortcuts.pxd."""

from typing import final

__pyx_capi__: dict[str, object]

@final
class Recording: ...
