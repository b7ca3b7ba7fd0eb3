from typing import Any, final

from torch._dynamo.output_graph import SubgraphTracer
from torch.fx import Proxy

@final
class StackTraces: ...

def create_proxy(
    self: SubgraphTracer,
    kind: str,
    target: Any,
    args: Any,
    kwargs: Any,
    name: str | None = None,
    type_expr: Any = None,
    proxy_factory_fn: Any = None,
) -> Proxy: ...
