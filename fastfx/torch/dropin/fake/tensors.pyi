from typing import Any

from torch._subclasses.fake_tensor import FakeTensor

__pyx_capi__: dict[str, object]

def new(cls: type[FakeTensor], *args: Any, **kwargs: Any) -> FakeTensor: ...
