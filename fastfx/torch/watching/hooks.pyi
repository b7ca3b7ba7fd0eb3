from types import CodeType
from typing import Any, final

from fastfx.torch.fx.modules import HOOKS as HOOKS

@final
class HookCheck:
    def __new__(cls, model: Any, code: CodeType) -> HookCheck: ...
    def passes(self, folded: Any) -> bool: ...
