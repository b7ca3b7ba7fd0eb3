from typing import Any

from torch._subclasses._fake_tensor_utils import _CacheKeyState
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    _DispatchCacheEntryOutputInfo,
    _DispatchCacheKey,
)

__pyx_capi__: dict[str, object]

def output_tensor(
    self: FakeTensorMode,
    state: _CacheKeyState,
    entry: _DispatchCacheEntryOutputInfo,
    key: _DispatchCacheKey,
    *call: Any,
) -> FakeTensor | None: ...
def detached_view(base: FakeTensor, shape: Any, stride: Any, offset: Any) -> Any: ...
def view_of_storage(base: FakeTensor, dtype: Any, shape: Any, stride: Any, offset: Any) -> Any: ...
