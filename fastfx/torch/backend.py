"""The `torch.compile` backend: `torch.compile(model, backend="fastfx")`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastfx.ir.executor import Executor
from fastfx.passes import eliminate_common_subexpressions, eliminate_dead_code
from fastfx.passes.folding import Folding
from fastfx.torch import tensors
from fastfx.torch.convert import to_fx
from fastfx.torch.dialect import TorchDialect, unused_names
from fastfx.torch.options import Options
from fastfx.torch.programs import lift_constants
from fastfx.torch.watching import ambient
from fastfx.torch.watching.contents import Watch, sparing_marks
from fastfx.torch.watching.dialect import WatchingDialect
from fastfx.torch.watching.guard import Guard, Stamp

_OPTIONS = ("backend", "skip", "pure", "size_limit")


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Merge, prune and fold a captured graph, then run it or hand it to another backend.

    Options:
        backend: The name or function of the backend that gets the folded graph.
        skip, pure, size_limit: As for `fastfx.fold_constants`.
    """
    chosen = dict(options or {})
    if unknown := sorted(chosen.keys() - _OPTIONS):
        raise ValueError(f"the fastfx backend has no option {unknown[0]!r}, only {_OPTIONS}")
    next_backend = chosen.pop("backend", None)
    folding_options = Options(**chosen)
    graph, pure = module.graph, folding_options.pure_targets()
    eliminate_common_subexpressions(graph, pure=pure, dialect=TorchDialect(module))
    eliminate_dead_code(graph, pure=pure, dialect=TorchDialect(module))

    inputs = dict(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    dialect = _WeightsDialect(module, {n: x for n, x in inputs.items() if _is_weight(n, x)})
    folding = folding_options.fold(graph, dialect, keep_sources=True)
    compiled = _CompiledGraph(module, folding, dialect)
    folded = _with_constants_as_inputs(module, folding)
    if next_backend is None:
        compiled.run = folded.forward
    else:
        compiler = torch._dynamo.lookup_backend(next_backend)
        compiled.run = compiler(folded, [*example_inputs, *folding.values])
    return compiled if folding.values or folding.sources() else compiled.run


class _WeightsDialect(WatchingDialect):
    """Views of weights are not stored: they would keep a deleted model's memory alive."""

    def __init__(self, module: fx.GraphModule, weights: dict[fx.Node, Tensor]) -> None:
        super().__init__(module, Guard())
        self.lifted, self.trainable = weights, not torch.is_grad_enabled()
        self._weight_ids = set(map(id, weights.values()))
        self._storages = {w.untyped_storage() for w in weights.values() if not tensors.obstacle(w)}

    def obstacle(self, tensor: Tensor) -> str | None:
        return super().obstacle(tensor) if id(tensor) in self._weight_ids else "it is not an input"

    def size(self, value: Any) -> int | None:
        size = super().size(value)
        return None if size is None or value.untyped_storage() in self._storages else size

    def is_view(self, value: Any, base: Any) -> bool:
        return super().is_view(value, base) and self.size(value) is not None


@dataclass(frozen=True)
class _Constants:
    """The values computed from one set of weights. It goes when any of their storages does."""

    values: tuple[Tensor, ...]
    stamps: list[Stamp]
    finalizers: list[weakref.ref[Any]]


class _CompiledGraph:
    """Feeds the folded graph its constants. Layers of one kind share it, each with its weights."""

    run: Callable[..., Any]

    def __init__(self, module: fx.GraphModule, folding: Folding, dialect: TorchDialect) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        position = {node: index for index, node in enumerate(placeholders)}
        self._module = module
        self._weights = [position[node] for node in dialect.constant_inputs()]
        self._sources = [position[node] for node in folding.sources() if node in position]
        self._others = sorted(set(position.values()) - set(self._sources))
        self._evaluate = Executor(folding.constant_graph(), function=_function)
        self._unfolded = Executor(module.graph) if folding.writes_inputs else None
        self._cache: dict[Hashable, _Constants] = {}

    def __call__(self, *inputs: Any) -> Any:
        sources = [inputs[index] for index in self._sources]
        if self._unfolded is not None and _overlap(sources, [inputs[i] for i in self._others]):
            return self._unfolded.run_flat(self._module, inputs)
        return self.run(*inputs, *self._constants(sources, inputs))

    def _constants(self, sources: list[Tensor], inputs: tuple[Any, ...]) -> tuple[Tensor, ...]:
        if ambient.is_transformed():
            return self._compute(inputs)
        places = [(id(source.untyped_storage()), source.storage_offset()) for source in sources]
        key = (ambient.settings(), *places)
        known = self._cache.get(key)
        if known is not None and all(map(Stamp.matches, known.stamps, sources)):
            return known.values
        del known
        self._cache.pop(key, None)
        stamps = [Stamp(source) for source in sources]
        watches = list(map(Watch, sources, stamps))
        with ambient.computing_constants(keep_autocast=True):
            values = self._compute(inputs)
        if all(w.is_sealed or source.is_cpu for source, w in zip(sources, watches, strict=True)):
            for watch in watches:
                watch.keep()
            self._remember(key, values, sources, stamps)
        return values

    def _compute(self, inputs: tuple[Any, ...]) -> tuple[Tensor, ...]:
        return self._evaluate.run_flat(self._module, [inputs[index] for index in self._weights])

    def _remember(
        self, key: Hashable, values: tuple[Tensor, ...], sources: list[Tensor], stamps: list[Stamp]
    ) -> None:
        cache = self._cache
        finalizers = [
            weakref.ref(source.untyped_storage(), lambda _: cache.pop(key, None))
            for source in sources
        ]
        cache[key] = _Constants(values, stamps, finalizers)


def _function(op: str, target: Any) -> Callable[..., Any]:
    return sparing_marks(target, TorchDialect().function(op, target))


def _is_weight(node: fx.Node, value: Any) -> bool:
    """Dynamo marks parameters and buffers as static. One with a dynamic size is left alone."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    if not (isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and is_static)):
        return False
    example = node.meta.get("example_value", value)
    return example.layout is torch.strided and not example._has_symbolic_sizes_strides


def _with_constants_as_inputs(module: fx.GraphModule, folding: Folding) -> fx.GraphModule:
    """Return the folded graph in a new module, since Dynamo goes on reading its own."""
    names = unused_names((), len(folding.values))
    graph = to_fx(folding.remaining_graph(names))
    inputs = graph.find_nodes(op="placeholder")
    # AOTAutograd asks each input where in the frame it came from.
    for node, original in zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True):
        vars(node)["_dynamo_source"] = getattr(original, "_dynamo_source", None)
    for node in lift_constants(graph, names, after=inputs[-1] if inputs else None):
        vars(node)["_dynamo_source"] = None
    folded = fx.GraphModule(module, graph)
    vars(folded).update({name: x for name, x in vars(module).items() if not hasattr(folded, name)})
    folded.meta.update(module.meta)
    return folded


def _overlap(sources: list[Tensor], others: list[Any]) -> bool:
    memory = {key for source in sources for key in tensors.memory_keys(source)}
    return any(not memory.isdisjoint(tensors.memory_keys(t)) for t in tensors.tensors_in(others))
