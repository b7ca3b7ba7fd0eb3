from collections.abc import Callable
from typing import Any

from torch.fx import Node, Proxy, Tracer
from torch.fx.node import Target
from torch.fx.proxy import TracerBase

def torch_function(
    cls: type[Proxy],
    orig_method: Callable[..., Any],
    types: tuple[type, ...],
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
) -> Proxy: ...
def module_attribute(
    self: Tracer, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Proxy]
) -> Any: ...
def create_proxy(
    self: TracerBase,
    kind: str,
    target: Target,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str | None = None,
    type_expr: Any = None,
    proxy_factory_fn: Callable[[Node], Proxy] | None = None,
) -> Proxy: ...
def create_node(
    self: TracerBase,
    kind: str,
    target: Target,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str | None = None,
    type_expr: Any = None,
) -> Node: ...
