"""Keeping Python's behaviour when an operator raises, which Dynamo takes never to happen."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from fastfx.torch.fx.modules import package_of

_MATCHES = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH")
# How a bare `except:` begins. Before 3.11 an exception took three places on the stack.
_BARE = "PUSH_EXC_INFO POP_TOP" if sys.version_info >= (3, 11) else "POP_TOP POP_TOP POP_TOP"
_REGIONS = (torch._C._set_grad_enabled, torch.amp._enter_autocast)


def is_in_try_block(frame: Any) -> bool:
    """Tell whether the model's code might catch an exception raised where Dynamo is tracing."""
    while frame is not None:
        is_protected = frame.block_stack or frame.current_instruction.exn_tab_entry
        is_torchs = package_of(frame.f_globals.get("__name__")) == "torch"
        if is_protected and not is_torchs and _catches(frame.f_code):
            return True
        frame = frame.parent
    return False


@functools.lru_cache(maxsize=1024)
def _catches(code: CodeType) -> bool:
    names = " ".join(step.opname for step in dis.get_instructions(code))
    return "suppress" in code.co_names or any(start in names for start in (*_MATCHES, _BARE))


def closing_regions(graph: torch.fx.Graph, run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run`, made to leave the graph's `no_grad` and autocast regions if it raises."""
    regions = [node for node in graph.nodes if any(node.target is each for each in _REGIONS)]
    devices = {node.args[0] for node in regions if node.args and type(node.args[0]) is str}

    def run_closing(*inputs: Any) -> Any:
        grad_mode, depth = torch.is_grad_enabled(), _autocast_depth()
        casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
        try:
            return run(*inputs)
        except BaseException:
            torch.set_grad_enabled(grad_mode)
            for device, is_enabled, dtype in casts:
                torch.set_autocast_enabled(device, is_enabled)
                torch.set_autocast_dtype(device, dtype)
            while _autocast_depth() > depth:
                if torch.autocast_decrement_nesting() == 0:
                    torch.clear_autocast_cache()
            raise

    return run_closing if regions else run


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
