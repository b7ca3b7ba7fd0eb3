"""Choosing, for each call of a model, between a fold, the Dynamo route and the model itself."""

from __future__ import annotations

import functools
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.fx.graph import _PyTreeCodeGen

from fastfx.ir.graph import Graph
from fastfx.passes.fold.cache import FoldCache
from fastfx.passes.report import FoldReport
from fastfx.torch.capture.interpreter import Untraceable
from fastfx.torch.dialect import settings
from fastfx.torch.dialect.dialect import GRAPH_MODULES, runs_its_graph
from fastfx.torch.pipeline.calls import (
    CallSignature,
    is_data,
    split_call,
    trace_call,
    usual_signature,
)
from fastfx.torch.pipeline.compiled import CompiledGraph
from fastfx.torch.pipeline.live import LiveFold, can_run
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.pacing import Pacers
from fastfx.torch.watching.assumptions import Assumptions
from fastfx.torch.watching.dialect import hold_forward

if TYPE_CHECKING:
    from fastfx.torch.dynamo.route import DynamoRoute

_MAX_FOLDS = 8
_TOO_SLOW = "calls run the original, because checking for changes costs more than folding saves"
_BYPASSED = (
    "only calls of the folded module itself count: if a method such as generate calls a submodule "
    "instead, nothing is folded, so fold that submodule"
)
_REPLACED = "it is replaced on the instance: patch the class, or wrap the folded module's forward"


class CapturedFold(LiveFold):
    """The fold of a model for one way of calling it, with all that its capture assumed.

    Attributes:
        obstacle: Why there is no graph to be had without Dynamo, if so.
    """

    def __init__(
        self, model: Any, call: CallSignature | None, options: FoldOptions, *, escapes: bool
    ) -> None:
        self._assumptions = Assumptions()
        self.obstacle: str | None = None
        try:
            graph, root = self._capture(model, call)
        except Untraceable as error:
            self.obstacle = str(error)
            graph, root = _call_of(model)
        super().__init__(graph, root, options, escapes=escapes)

    def _capture(self, model: Any, call: CallSignature | None) -> tuple[Any, Any]:
        if call is not None:
            tracer = trace_call(model, call, self._assumptions)
            return tracer.graph, tracer.root
        hold_forward(self._assumptions, model)
        if not runs_its_graph(model) or not can_run(model.graph._codegen):
            raise Untraceable("its forward is not just its graph")
        return model.graph, model

    def is_current(self) -> bool:
        return self._assumptions.holds() and super().is_current()


class FoldRunner:
    """Runs a model through a fold wherever that gives what the model itself would.

    There is a fold for each combination of global settings and, for a plain module, for each
    call signature. `escapes` says whether callers may change what the model returns.
    """

    def __init__(self, model: Any, options: FoldOptions, *, escapes: bool = True) -> None:
        self.model, self.options, self._escapes = model, options, escapes
        self._call = None if isinstance(model, GRAPH_MODULES) else usual_signature(model)
        self._folds: FoldCache[CapturedFold] = FoldCache(_MAX_FOLDS)
        self._dynamo: DynamoRoute | None = None
        self.pacers = Pacers(vars(model))

    def current(self) -> CapturedFold:
        """Return an up-to-date fold for calls like the last one, made without gradients."""
        with settings.unobserved():
            return self._folds.current((settings.settings(), self._call), self._fold)

    def latest(self) -> CapturedFold:
        """Return what `current` last did, without checking it again."""
        return self._folds.peek((settings.settings(), self._call)) or self.current()

    def forget(self) -> None:
        """Release the constants of the direct route. Those of Dynamo's go with their weights."""
        self._folds.clear()

    def report(self) -> FoldReport:
        """Return the report of the route that calls like the last one take."""
        fold = self.current()
        if fold.obstacle is None:
            report = fold.report
        elif self._call is None:
            report = FoldReport(left={"forward": fold.obstacle})
        elif self._dynamo is None:
            reason = f"no call has run yet, and Dynamo has to capture one because {fold.obstacle}"
            report = FoldReport(left={"forward": reason, "methods": _BYPASSED})
        else:
            report = self._dynamo.report
        if self.pacers.latest.is_route_slower:
            report = _noting(report, _TOO_SLOW)
        if self._call is not None and "forward" in vars(self.model):
            return _noting(report, _REPLACED)
        return report

    def dynamo_graph(self) -> Any:
        """Return the folded graph that Dynamo ran last, if calls like the last one go that way."""
        if self._dynamo is None or self._dynamo.latest is None or not self.current().obstacle:
            return None
        return self._dynamo.latest.graph

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the `forward` of the model's class would."""
        return (self.run_original if self.pacers.rests() else self.run_awake)(args, kwargs)

    def run_awake(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do as `run` does, for a call of which `pacers.rests` has said False."""
        if settings.is_transformed():
            return self.run_original(args, kwargs)
        pacer = self.pacers.latest
        route = self._run_graph if self._call is None else self._run_module
        if not pacer.is_on_trial():
            return route(args, kwargs)
        start = _clock()
        result = (self.run_original if pacer.is_originals_turn() else route)(args, kwargs)
        pacer.time(_clock() - start)
        return result

    def run_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the class's `forward`, since one on the instance may wrap the folded module's."""
        return type(self.model).forward(self.model, *args, **kwargs)

    def _run_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fold = self._fold_for((settings.settings(), None), (args, kwargs))
        takes_trees = fold is not None and type(fold.graph._codegen) is _PyTreeCodeGen
        is_used = fold is not None and (takes_trees or is_data((*args, *kwargs.values())))
        self.pacers.latest.count(was_folded=is_used)
        return fold.run(args, kwargs) if fold and is_used else self.run_original(args, kwargs)

    def _run_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._call, inputs = split_call(args, kwargs)
        key = (settings.settings(), self._call)
        if (fold := self._fold_for(key, inputs)) is not None:
            self.pacers.latest.count(was_folded=True)
            return fold.run_flat(inputs)
        # While the cache pauses it has no verdict, and a model that has needed Dynamo still does.
        if getattr(self._folds.peek(key), "obstacle", self._dynamo):
            return self._run_dynamo(args, kwargs)
        self.pacers.latest.count(was_folded=False)
        return self.run_original(args, kwargs)

    def _run_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._dynamo is None:
            from fastfx.torch.dynamo.route import DynamoRoute  # Dynamo is slow to import.

            fold = functools.partial(CompiledGraph, options=self.options, prune=False)
            self._dynamo = DynamoRoute(self.model, fold, self.options.pure)
        route = self._dynamo
        folded_runs, attempts = route.folded_runs, route.attempts
        result = route.run(args, kwargs)
        self.pacers.latest.count(was_folded=route.folded_runs != folded_runs)
        if route.attempts != attempts:
            self.pacers.latest.warm_up()
        return result

    def _fold_for(self, key: Any, arguments: Any) -> CapturedFold | None:
        """Return a fold that is right for a call, and saves it some work."""
        # In training the weights change before each call, and no new fold would be used.
        if (fold := self._folds.peek(key)) is not None and fold.would_lose_gradients():
            return None
        del fold
        fold = self._folds.for_call(key, self._fold)
        if fold is None or fold.obstacle or not fold.changed or fold.would_lose_gradients():
            return None
        return None if fold.may_be_changed_through(arguments) else fold

    def _fold(self, key: Any) -> CapturedFold:
        return CapturedFold(self.model, key[1], self.options, escapes=self._escapes)


def _clock() -> float:
    """Return the time once an accelerator that is in use has finished its work."""
    if torch.cuda.is_initialized() or torch.xpu.is_initialized() or torch.mps.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def _noting(report: FoldReport, reason: str) -> FoldReport:
    return replace(report, left={**report.left, "forward": reason})


def _call_of(model: Any) -> tuple[Graph, Any]:
    """Return a graph that only calls the model, and its root."""
    graph, root = Graph(), torch.nn.Module()
    arguments = (graph.placeholder("*args"), graph.placeholder("**kwargs"))
    graph.output(graph.call_function(_call_forward, (graph.get_attr("model"), *arguments)))
    vars(root)["model"] = model
    return graph, root


def _call_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(model).forward(model, *args, **kwargs)
