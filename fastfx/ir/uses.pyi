from typing import final

@final
class Inputs: ...

__pyx_capi__: dict[str, object]
