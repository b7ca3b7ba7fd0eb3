from typing import final

@final
class Propagation: ...

__pyx_capi__: dict[str, object]
