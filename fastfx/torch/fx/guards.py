"""The input checks of `ExportedProgram.module()` as a graph, which unlike them can be pickled."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections import defaultdict
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import fx, nn

from fastfx.errors import FastfxError


def guards_as_graph(guards: nn.Module, input_count: int) -> fx.GraphModule:
    """Trace the function that export generated: a list of assertions on its arguments' sizes."""
    # Export wraps it in a closure that tells Dynamo to trace it.
    check = inspect.getclosurevars(guards.forward).nonlocals.get("func", guards.forward)
    try:
        graph = _GuardTracer(fx.Graph()).trace(check, input_count)
    except (fx.proxy.TraceError, TypeError) as error:
        raise FastfxError(
            "this module has a shape guard that a pickle would lose: "
            "save the program with torch.export.save instead"
        ) from error
    return fx.GraphModule(nn.Module(), graph)


class _GuardTracer(fx.proxy.GraphAppendingTracer):
    """Records each assertion once for each path through its `and`, `or` and `not`.

    A graph cannot branch, so an assertion is made to hold wherever its path is not the one taken.
    """

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        # For each assertion, the first answers of each path that has yet to be traced.
        self._paths: defaultdict[int, list[list[bool]]] = defaultdict(lambda: [[]])
        self._assertion = 0
        self._branches: list[tuple[fx.Proxy, bool]] = []

    def trace(self, check: FunctionType, input_count: int) -> fx.Graph:
        getters = torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_default_dtype
        settings = self._recording({getter.__name__: getter for getter in getters})
        scope = {
            **check.__globals__,
            **self._recording({f.__name__: f for f in (max, min, abs, round, int, float)}),
            "math": SimpleNamespace(**self._recording(vars(math))),
            "torch": SimpleNamespace(**{**vars(torch), **settings, "_assert": self._require}),
        }
        inputs = [self.proxy(self.graph.placeholder(f"input_{i}")) for i in range(input_count)]
        while True:
            self._assertion = 0
            FunctionType(check.__code__, scope)(*inputs)
            if not any(self._paths.values()):
                break
        self.graph.output(None)
        self.graph.eliminate_dead_code()
        return self.graph

    def to_bool(self, obj: fx.Proxy) -> bool:
        paths, answers = self._paths[self._assertion], [answer for _, answer in self._branches]
        if paths and len(paths[0]) == len(answers):
            paths[0].append(True)
            paths.append([*answers, False])
        answer = paths[0][len(answers)] if paths else True
        self._branches.append((obj, answer))
        return answer

    def _require(self, condition: Any, message: str) -> None:
        if paths := self._paths[self._assertion]:
            del paths[0]
            for tested, answer in self._branches:
                is_other_path = self._record(operator.ne, tested, answer)
                condition = self._record(operator.or_, is_other_path, condition)
            self._record(torch._assert, condition, message)
        self._assertion, self._branches = self._assertion + 1, []

    def _record(self, function: Any, *args: Any) -> fx.Proxy:
        return self.create_proxy("call_function", function, args, {})

    def _recording(self, members: dict[str, Any]) -> dict[str, Any]:
        return {
            name: functools.partial(self._record, member) if callable(member) else member
            for name, member in members.items()
        }
