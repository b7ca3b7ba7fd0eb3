from typing import final

@final
class CarriedReader: ...

__pyx_capi__: dict[str, object]
