from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

__pyx_capi__: dict[str, object]

def configure(export_mode: type[TorchFunctionMode] | None) -> None: ...
def note_call(
    self: TorchFunctionMode,
    func: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None,
) -> Any: ...
def override(
    self: TorchFunctionMode, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]: ...
