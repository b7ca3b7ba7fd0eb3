from torch import Tensor
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, SymbolicContext

def from_real_tensor(
    self: FakeTensorConverter,
    fake_mode: FakeTensorMode,
    t: Tensor,
    make_constant: bool = False,
    shape_env: ShapeEnv | None = None,
    *,
    source: Source | None = None,
    symbolic_context: SymbolicContext | None = None,
    trace: bool = True,
) -> FakeTensor: ...
