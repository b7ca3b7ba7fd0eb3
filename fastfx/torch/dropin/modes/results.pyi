from typing import Any

from torch import SymInt, Tensor
from torch._ops import OpOverload
from torch.fx import Proxy
from torch.fx.passes.shape_prop import TensorMetadata
from torch.fx.proxy import TracerBase

__pyx_capi__: dict[str, object]

def read_size(
    tracer: TracerBase, size: SymInt, reader: OpOverload, args: tuple[Any, ...]
) -> Proxy: ...
def extract_tensor_metadata(result: Tensor, include_contiguity: bool) -> TensorMetadata: ...
