"""Keeping the folds of one model up to date, and choosing the one that suits each call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import fx
from torch.fx._pytree import tree_flatten_spec
from torch.fx.graph import _PyTreeCodeGen

from fastfx.ir.executor import Executor
from fastfx.ir.graph import Graph
from fastfx.ir.signature import Signature
from fastfx.passes.report import FoldReport
from fastfx.torch import tensors
from fastfx.torch.bodies import LiveBody
from fastfx.torch.convert import to_fx
from fastfx.torch.dialect import GRAPH_MODULES, TorchDialect, constant_names, runs_its_graph
from fastfx.torch.options import Options
from fastfx.torch.scopes import Scopes
from fastfx.torch.tracing.audit import Untraceable
from fastfx.torch.tracing.capture import Capture, Pattern, capture, pattern_of, usual_pattern
from fastfx.torch.watching import ambient
from fastfx.torch.watching.dialect import WatchingDialect
from fastfx.torch.watching.guard import Guard

_AS_IT_IS = nullcontext()
_MAX_FOLDS = 8
# After this many folds in a row that served one call each, folding pauses for longer and longer.
_PATIENCE = 8
_LONGEST_PAUSE = 1024


class Fold:
    """One folding of a model, with all that it assumed. It never changes, so threads share it.

    Attributes:
        obstacle: Why the model has no graph, if so.
        skipped: The names of the nodes that stay on request.
        is_idle: Whether the model's own `forward` may as well be called.
    """

    def __init__(self, model: Any, pattern: Pattern, options: Options, *, escapes: bool) -> None:
        self._guards: list[Guard] = []
        self.obstacle: str | None = None
        try:
            captured = self._capture(model, pattern)
        except Untraceable as error:
            self.obstacle = str(error)
            captured = _call_of(model)
        self._guards.append(Guard())
        dialect = WatchingDialect(captured.root, self._guards[-1])
        dialect.outputs_escape = escapes
        scopes = Scopes(captured.graph, dialect, options)
        folding = scopes.fold(keep_sources=True)
        sources, watch_bytes = dialect.watch(folding)

        count = len(folding.values)
        names = constant_names(captured.root, count + scopes.count)
        self.root, self.skipped = captured.root, frozenset(scopes.skipped)
        self.graph = folding.remaining_graph(names[:count])
        bodies = scopes.close(self.graph, folding.report.stored)
        for node, name in zip(bodies, names[count:], strict=True):
            node.target = name
        self.values = (*folding.values, *map(LiveBody, bodies.values()))
        self.constants = dict(zip(names, self.values, strict=True))
        self.report = replace(folding.report, bytes_added=folding.report.bytes_added + watch_bytes)
        if self.obstacle:
            self.report = FoldReport(left={"forward": f"it cannot be traced: {self.obstacle}"})
        self.executor = Executor(self.graph, names, function=TorchDialect().function)
        self._trainable = [
            tensor
            for node, held in sources.items()
            for tensor in held
            if tensor.requires_grad and scopes.passes_gradients(node)
        ]
        watched = list(chain.from_iterable(sources.values()))
        self.is_idle = bool(self.obstacle) or (captured.root is not model and not folding.changed)
        self._needs_no_grad = captured.needs_no_grad
        self._exposed = dialect.memory_of(watched) if folding.writes_inputs else set()
        if not all(tensor.is_cpu for tensor in watched):
            torch.accelerator.synchronize()  # The next call may come on another stream.

    def _capture(self, model: Any, pattern: Pattern) -> Capture:
        if not isinstance(model, GRAPH_MODULES):
            return capture(model, pattern, self._guards)
        if isinstance(model, fx._lazy_graph_module._LazyGraphModule):
            model.real_recompile()
            self._hold(vars(type(model)), "forward")
        self._hold(vars(model), "_graph", "_code", "forward")
        if not runs_its_graph(model) or not _can_imitate(model.graph._codegen):
            raise Untraceable("its forward is not just its graph")
        return Capture(model.graph, model)

    def _hold(self, mapping: Any, *names: str) -> None:
        self._guards.append(guard := Guard())
        for name in names:
            guard.hold(mapping, name)

    @functools.cached_property
    def torch_graph(self) -> fx.Graph:
        return to_fx(self.graph)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the per-call graph as a GraphModule's generated code would."""
        codegen = self.graph._codegen
        if type(codegen) is not _PyTreeCodeGen:
            return self.executor.run(self.root, args, kwargs, self.values)
        inputs = _flatten(codegen.pytree_info, self.root, args, kwargs)
        return codegen.process_outputs(self.executor.run_flat(self.root, inputs, self.values))

    def is_current(self) -> bool:
        return all(guard.holds() for guard in self._guards)

    def would_lose_gradients(self) -> bool:
        return torch.is_grad_enabled() and (
            self._needs_no_grad or any(tensor.requires_grad for tensor in self._trainable)
        )

    def may_be_changed_through(self, arguments: Any) -> bool:
        """Tell whether the graph writes to its arguments, and one of these overlaps a source."""
        return bool(self._exposed) and any(
            not self._exposed.isdisjoint(tensors.memory_keys(tensor))
            for tensor in tensors.reachable_tensors(arguments)
        )


class Folder:
    """Runs a model through a fold wherever that gives what the model itself would.

    There is a fold for each combination of global settings and, for a plain module, for each
    pattern of arguments. `escapes` says whether callers may change what the model returns.
    """

    def __init__(self, model: Any, options: Options, *, escapes: bool = True) -> None:
        self.model, self.options, self._escapes = model, options, escapes
        self._is_traced = not isinstance(model, GRAPH_MODULES)
        self._pattern = usual_pattern(model) if self._is_traced else None
        self._folds: dict[Hashable, Fold] = {}
        self._lock = threading.RLock()
        self._wasted = self._pause = 0

    def current(self) -> Fold:
        """Return an up-to-date fold for calls like the last one, made without gradients."""
        with ambient.unobserved():
            key = (ambient.settings(), self._pattern)
            fold = self._folds.get(key)
            if fold is not None and fold.is_current():
                return fold
            del fold
            return self._refold(key)

    def latest(self) -> Fold:
        """Return what `current` last did, without checking it again."""
        return self._folds.get((ambient.settings(), self._pattern)) or self.current()

    def forget(self) -> None:
        """Release all constants, and all marks on the weights."""
        with self._lock:
            self._folds = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the model's `forward` would."""
        inputs: list[Any] = []
        fold = None
        if not ambient.is_transformed():
            with ambient.unobserved() if ambient.has_modes() else _AS_IT_IS:
                fold = self._fold_for((args, kwargs), inputs)
        if fold is None or fold.is_idle or fold.may_be_changed_through((args, kwargs)):
            return self.model.forward(*args, **kwargs)
        if self._is_traced:
            return fold.executor.run_flat(fold.root, inputs, fold.values)
        return fold.run(args, kwargs)

    def _fold_for(self, arguments: Any, inputs: list[Any]) -> Fold | None:
        try:
            pattern = pattern_of(arguments, inputs) if self._is_traced else None
        except Untraceable:
            return None
        key = (ambient.settings(), pattern)
        self._pattern = pattern
        fold = self._folds.get(key)
        if fold is not None and fold.would_lose_gradients():
            return None
        if fold is not None and fold.is_current():
            self._wasted = self._pause = 0
            return fold
        del fold  # Its views would make the weights look shared.
        if self._pause > 0:
            self._pause -= 1
            return None
        self._wasted += 1
        self._pause = min(2 ** min(self._wasted, 32) >> _PATIENCE, _LONGEST_PAUSE)
        fold = self._refold(key)
        return None if fold.would_lose_gradients() else fold

    def _refold(self, key: Any) -> Fold:
        with self._lock:
            kept = [(other, fold) for other, fold in self._folds.items() if fold.is_current()]
            self._folds = dict(kept[1 - _MAX_FOLDS :])
            if key not in self._folds:
                fold = Fold(self.model, key[1], self.options, escapes=self._escapes)
                self._folds = {**self._folds, key: fold}
            return self._folds[key]


def _can_imitate(codegen: Any) -> bool:
    """Any other code generator says what it does through `process_inputs`, or not at all."""
    if type(codegen).__name__ == "CodeGen" or type(codegen) is _PyTreeCodeGen:
        return True
    return not isinstance(codegen, _PyTreeCodeGen) and "process_inputs" in vars(type(codegen))


def _flatten(info: Any, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Like generated code, and unlike the executor, take a list for a tuple and extra keys."""
    names = [name for name in info.orig_args if name != "self"]
    tree: Any = Signature(names, [()] * len(names)).bind(root, args, kwargs)
    parts = info.in_spec.children()
    if info.in_spec.type is tuple and [part.type for part in parts] == [tuple, dict]:
        count = parts[0].num_children
        tree = (tree[:count], dict(zip(parts[1].context, tree[count:], strict=True)))
    return tree_flatten_spec(tree, info.in_spec)


def _call_of(model: Any) -> Capture:
    """Return a graph that only calls the model."""
    graph, root = Graph(), torch.nn.Module()
    arguments = (graph.placeholder("*args"), graph.placeholder("**kwargs"))
    graph.output(graph.call_function(_call_forward, (graph.get_attr("model"), *arguments)))
    vars(root)["model"] = model
    return Capture(graph, root)


def _call_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model.forward(*args, **kwargs)
