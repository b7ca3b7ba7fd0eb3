from collections.abc import Mapping, Sequence
from typing import final

from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses._fake_tensor_utils import _CacheKeyState
from torch._subclasses.fake_tensor import FakeTensorMode, TensorMetadata, _DispatchCacheKey

__pyx_capi__: dict[str, object]

def cache_key(
    self: FakeTensorMode,
    state: _CacheKeyState,
    func: OpOverload,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> _DispatchCacheKey: ...
def extract_tensor_metadata(t: Tensor) -> TensorMetadata: ...

@final
class CacheKey: ...
