"""Keeping Python's behaviour when an operator raises, which Dynamo takes never to happen."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch.nn import attention

from fastfx.analysis.summary import summarize
from fastfx.torch.dialect.dialect import TorchDialect

_REGIONS = (torch._C._set_grad_enabled, torch.amp._enter_autocast, attention._sdpa_kernel)


class ExceptionPolicy:
    """Decides, for one compilation, which operators may go into the graph.

    Dynamo applies Python's side effects after the graph, and traces no handler. An operator that
    raises would lose the effects before it, and those of a `try` or an `__exit__` round it. So it
    is a graph break, unless `may_rerun` says that the frame's own code can make the call again.

    Attributes:
        needs_rerun: Whether the graph has such an operator.
    """

    def __init__(self, *, may_rerun: bool) -> None:
        self._may_rerun, self.needs_rerun = may_rerun, False

    def refusal(self, innermost: Any) -> str | None:
        """Say why the operator that Dynamo has reached must be a graph break, or return None."""
        frames = _frames(innermost)
        protected = [f for f in frames if f.block_stack or f.current_instruction.exn_tab_entry]
        effects = innermost.output.side_effects
        if effects.mutated_sources or effects.tensor_hooks:
            reason = "a change to a Python object would be lost if a later operator raised"
        elif any(f.active_generic_context_managers or _has_try(f.f_code) for f in protected):
            reason = "an except, finally or __exit__ would not run if an operator raised"
        else:
            return None
        self.needs_rerun = self._may_rerun
        return None if self._may_rerun else reason


def _frames(frame: Any) -> Iterator[Any]:
    while frame is not None:
        yield frame
        frame = frame.parent


@functools.lru_cache(maxsize=1024)
def _instruction_names(code: CodeType) -> str:
    return " ".join(step.opname for step in dis.get_instructions(code))


def has_handler(code: CodeType) -> bool:
    """Tell whether code has a `try` or a `with` statement."""
    return _has_try(code) or "WITH_EXCEPT_START" in _instruction_names(code)


def _has_try(code: CodeType) -> bool:
    names = _instruction_names(code).replace("PUSH_EXC_INFO WITH_EXCEPT_START", "")
    return "PUSH_EXC_INFO" in names or "SETUP_FINALLY" in names


def is_repeatable(module: fx.GraphModule, pure: Collection[Any]) -> bool:
    """Tell whether a graph that stops halfway has changed nothing that outlives it."""
    dialect = TorchDialect(module)
    effect = summarize(module.graph, dialect, dialect.pure_targets(pure))
    return not (effect.writes or effect.writes_state or effect.random or effect.unknown)


def closing_regions(graph: fx.Graph, run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run`, made to end a `no_grad`, autocast or `sdpa_kernel` region if it raises."""
    regions = [node for node in graph.nodes if any(node.target is each for each in _REGIONS)]
    devices = {node.args[0] for node in regions if node.args and type(node.args[0]) is str}
    sets_attention = any(node.target is attention._sdpa_kernel for node in regions)

    def run_closing(*inputs: Any) -> Any:
        grad_mode, depth = torch.is_grad_enabled(), _autocast_depth()
        casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
        kernels = attention._cur_sdpa_kernel_backends(True) if sets_attention else None
        try:
            return run(*inputs)
        except BaseException:
            if kernels is not None:
                attention._sdpa_kernel(kernels, set_priority=True)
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
