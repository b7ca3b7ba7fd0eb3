from typing import final

@final
class Stem: ...

__pyx_capi__: dict[str, object]
