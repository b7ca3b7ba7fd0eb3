from typing import Any, final

from typing_extensions import Self

from fastfx.torch.upstream.originals import Original

@final
class Memo:
    def __new__(cls, stock: Original) -> Self: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

def has_default_parameters() -> bool: ...
