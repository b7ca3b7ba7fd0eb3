from typing import final

from fastfx.passes.dialect import NOT_CONSTANT as NOT_CONSTANT

@final
class Propagation: ...

__pyx_capi__: dict[str, object]
