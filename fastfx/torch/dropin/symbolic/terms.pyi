from typing import final

@final
class Term: ...

def forget() -> None: ...

__pyx_capi__: dict[str, object]
