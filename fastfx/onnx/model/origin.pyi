from collections.abc import Sequence
from typing import final

from fastfx.onnx.model.model import Scope

@final
class Origin:
    rest: bytes
    @property
    def is_new(self) -> bool: ...
    @property
    def scope(self) -> Scope: ...
    @property
    def name(self) -> bytes: ...
    @property
    def outputs(self) -> Sequence[bytes]: ...

__pyx_capi__: dict[str, object]
