"""A fold that runs on a model's own weights, and can tell when it is out of date."""

from __future__ import annotations

import functools
from itertools import chain
from typing import Any

import torch
from torch import fx
from torch.fx._pytree import tree_flatten_spec
from torch.fx.graph import _PyTreeCodeGen

from fastfx.ir.code.executor import Executor
from fastfx.ir.code.signature import Signature
from fastfx.torch.dialect import tensors
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.memory import overlap
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.pipeline.bodies import LiveBody
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.steps import fold_graph
from fastfx.torch.watching.assumptions import Assumptions
from fastfx.torch.watching.dialect import WatchingDialect


class LiveFold:
    """One fold of a graph whose attributes are on `root`. It never changes, so threads share it.

    `escapes` says whether callers may change what the graph returns.

    Attributes:
        constants: What `graph` reads that `root` does not have, by target.
        skipped: The names of the nodes that stay on request.
        changed: Whether `graph` differs from the one that was given.
    """

    def __init__(
        self, graph: Any, root: Any, options: FoldOptions, *, escapes: bool = True
    ) -> None:
        self._guard = Assumptions()
        dialect = WatchingDialect(root, self._guard, trust_versions=options.trust_versions)
        dialect.outputs_escape = escapes
        # A call whose result is unused may be there to raise, as a `cholesky` that tests its input.
        result = fold_graph(graph, dialect, options, keep_sources=True, prune=False)
        sources = dialect.settle(result.plan)

        self.root, self.graph, self.changed = root, result.graph, result.plan.changed
        self.report = result.report
        self.skipped = frozenset(result.work.skipped)
        self.constants = dict(result.constants)
        names = dialect.unused_names(len(self.constants) + len(result.bodies))
        for (node, body), name in zip(
            result.bodies.items(), names[len(self.constants) :], strict=True
        ):
            node.target, self.constants[name] = name, LiveBody(body)
        self._values = tuple(self.constants.values())
        self._executor = Executor(self.graph, names, function=TorchDialect().function)
        self._trainable = [
            tensor
            for node, held in sources.items()
            for tensor in held
            if tensor.requires_grad and result.calls.passes_gradients(node)
        ]
        watched = list(chain.from_iterable(sources.values()))
        self._exposed = watched if result.plan.writes_inputs else []
        tensors.wait_for(self._values)

    @functools.cached_property
    def torch_graph(self) -> fx.Graph:
        return to_fx(self.graph)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the per-call graph as a GraphModule's generated code would."""
        codegen = self.graph._codegen
        if type(codegen) is not _PyTreeCodeGen:
            return self._executor.run(self.root, args, kwargs, self._values)
        inputs = _flatten(codegen.pytree_info, self.root, args, kwargs)
        return codegen.process_outputs(self.run_flat(inputs))

    def run_flat(self, inputs: list[Any]) -> Any:
        """Run the per-call graph with one input for each placeholder."""
        return self._executor.run_flat(self.root, inputs, self._values)

    def is_current(self) -> bool:
        """Tell whether the weights and modules that the fold read are as they were."""
        return self._guard.holds()

    def would_lose_gradients(self) -> bool:
        """Tell whether a call made now should pass gradients to a weight that was folded."""
        return bool(self._trainable) and (
            torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self._trainable)
        )

    def may_be_changed_through(self, arguments: Any) -> bool:
        """Tell whether the graph writes to its arguments, and one of these overlaps a source."""
        return bool(self._exposed) and overlap(self._exposed, tensors.reachable_tensors(arguments))


def can_run(codegen: Any) -> bool:
    """Tell whether `LiveFold.run` takes arguments as this code generator's `forward` does."""
    if type(codegen).__name__ == "CodeGen" or type(codegen) is _PyTreeCodeGen:
        return True
    return not isinstance(codegen, _PyTreeCodeGen) and "process_inputs" in vars(type(codegen))


def _flatten(info: Any, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Flatten arguments as generated code does, which takes a list for a tuple, and extra keys."""
    names = [name for name in info.orig_args if name != "self"]
    tree: Any = Signature(names, [()] * len(names)).bind(root, args, kwargs)
    parts = info.in_spec.children()
    if info.in_spec.type is tuple and [part.type for part in parts] == [tuple, dict]:
        count = parts[0].num_children
        tree = (tree[:count], dict(zip(parts[1].context, tree[count:], strict=True)))
    return tree_flatten_spec(tree, info.in_spec)
