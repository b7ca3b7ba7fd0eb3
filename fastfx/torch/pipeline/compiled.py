"""Folding a graph that Dynamo captured, whose weights come in as arguments."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from fastfx.ir.code.executor import Executor
from fastfx.passes.fold.cache import FoldCache
from fastfx.torch.dialect import settings, tensors
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.gradients import DynamoGradients
from fastfx.torch.dialect.memory import overlap
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.programs import lift_constants
from fastfx.torch.pipeline.steps import (
    FoldResult,
    fold_graph,
    merge_subexpressions,
    remove_dead_code,
)
from fastfx.torch.pipeline.working import WorkingGraph
from fastfx.torch.watching.assumptions import Assumptions
from fastfx.torch.watching.costs import WeightCosts
from fastfx.torch.watching.dialect import LiveDialect
from fastfx.torch.watching.patches import patched_method
from fastfx.torch.watching.stamps import Stamp, all_match


class CompiledGraph:
    """Runs a captured graph with its constants. Layers of one kind share it, each with its weights.

    `compiler` is the backend that gets the folded graph, with the constants as further inputs.
    `prune` says whether unused calls go, along with any error that they would raise.

    Attributes:
        graph: The folded graph.
        report: The account of the fold, for the weights that came with the graph.
        run: Takes the inputs, then the constants.
        is_needed: False if `run` can be called in place of this, there being no constants.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        options: FoldOptions,
        compiler: Callable[..., Any] | None = None,
        *,
        prune: bool,
    ) -> None:
        dialect = _CapturedDialect(module, example_inputs, trust_versions=options.trust_versions)
        pruning = [remove_dead_code] if prune else []
        steps = (merge_subexpressions, *pruning, _copy_returned_constants)
        options = replace(options, rewrites=(*options.rewrites, *steps))
        result = fold_graph(
            module.graph, dialect, options, inline=False, keep_sources=True, prune=prune
        )
        dialect, plan = cast(_CapturedDialect, result.work.dialect), result.plan
        folded = _with_constants_as_inputs(module, result, dialect.copies)
        copies = {node.name for node in dialect.copies}
        left = {name: reason for name, reason in result.report.left.items() if name not in copies}
        self.graph, self.report = folded.graph, replace(result.report, left=left)
        self.run = compiler(folded, [*example_inputs, *plan.values]) if compiler else _run(folded)
        self.is_needed = bool(plan.values or plan.sources())

        placeholders = result.work.graph.find_nodes(op="placeholder")
        position = {node: index for index, node in enumerate(placeholders)}
        sources = [node for node in plan.sources() if node in position]
        self._module, self._trust_versions = module, options.trust_versions
        self._guard = dialect.guard
        self._arguments = [position[node] for node in dialect.constant_inputs()]
        self._numbers = [position[node] for node in sources if _is_float_attribute(node)]
        self._weights = [position[node] for node in sources if not _is_float_attribute(node)]
        self._read = {position[node] for node in plan.copied_sources() if node in position}
        self._others = sorted(set(position.values()) - set(self._weights))
        self._evaluate = Executor(plan.constant_graph(), function=TorchDialect().function)
        self._unfolded = Executor(module.graph) if plan.writes_inputs else None
        self._cache: FoldCache[_ConstantSet] = FoldCache()
        # It refers weakly to the weight, which `swap_tensors` would therefore refuse.
        for node in folded.graph.find_nodes(op="placeholder"):
            node.meta.pop("grapharg", None)

    def __call__(self, *inputs: Any) -> Any:
        weights = [inputs[index] for index in self._weights]
        if self._unfolded is not None:
            others = tensors.tensors_in([inputs[index] for index in self._others])
            if overlap(weights, others):
                return self._unfolded.run_flat(self._module, inputs)
        known = None
        if not settings.is_transformed() and self._guard.holds():
            places = [(id(weight.untyped_storage()), weight.storage_offset()) for weight in weights]
            numbers = [inputs[index].item().hex() for index in self._numbers]
            key = (settings.settings(), *places)
            known = self._cache.for_call(key, self._remember, weights, numbers, inputs)
        return self.run(*inputs, *(self._compute(inputs) if known is None else known.values))

    def _compute(self, inputs: tuple[Any, ...]) -> tuple[Tensor, ...]:
        return self._evaluate.run_flat(self._module, [inputs[index] for index in self._arguments])

    def _remember(
        self, key: Hashable, weights: list[Tensor], numbers: list[str], inputs: tuple[Any, ...]
    ) -> _ConstantSet:
        stamps = [Stamp(weight) for weight in weights]
        read = [
            (s, inputs[i]) for s, i in zip(stamps, self._weights, strict=True) if i in self._read
        ]
        for stamp, weight in read:
            stamp.watch(weight, self._trust_versions)
        with settings.computing_constants(keep_autocast=True):
            values = self._compute(inputs)
        for stamp, weight in read:
            stamp.confirm(weight)
        tensors.wait_for(values)
        discard = self._cache.discard
        finalizers = [weakref.ref(w.untyped_storage(), lambda _: discard(key)) for w in weights]
        is_patched = patched_method(*map(vars, weights)) is not None
        return _ConstantSet(values, stamps, numbers, finalizers, is_patched=is_patched)


def _run(module: fx.GraphModule) -> Callable[..., Any]:
    """Return a function that runs a graph. Generated code would call a target's wrapper by name."""
    executor = Executor(module.graph)
    return lambda *inputs: executor.run_flat(module, inputs)


class _ConstantSet:
    """The values computed from one set of weights. It goes when any of their storages does."""

    def __init__(
        self,
        values: tuple[Tensor, ...],
        stamps: list[Stamp],
        numbers: list[str],
        finalizers: Any,
        *,
        is_patched: bool,
    ) -> None:
        self.values, self._stamps, self._numbers = values, stamps, numbers
        self._finalizers, self._is_patched = finalizers, is_patched

    def is_current(self, weights: list[Tensor], numbers: list[str], _: Any) -> bool:
        return (
            not self._is_patched and numbers == self._numbers and all_match(self._stamps, weights)
        )


class _CapturedDialect(LiveDialect):
    """The dialect of a captured graph, whose constants will come in as tensor arguments.

    Attributes:
        copies: The `clone` nodes that `_copy_returned_constants` added.
    """

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], *, trust_versions: bool
    ) -> None:
        super().__init__(module, Assumptions(), trust_versions=trust_versions)
        pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        self.lifted = {n: x for n, x in pairs if _is_weight(n, x) or _is_float_attribute(n)}
        self.trainable = not torch.is_grad_enabled()
        self.copies: tuple[fx.Node, ...] = ()
        weights = self.lifted.values()
        self._weight_ids = set(map(id, weights))
        self._storages = {w.untyped_storage() for w in weights if not tensors.obstacle(w)}

    def gradient_rules(self, graph: Any) -> DynamoGradients:
        """Keep the autograd graph under `no_grad` too, since the graph may turn gradients on."""
        return DynamoGradients(self)

    def obstacle(self, tensor: Tensor) -> str | None:
        if id(tensor) not in self._weight_ids:
            return "Dynamo does not pass it to the graph as a weight"
        return super().obstacle(tensor)

    def refusal(self, value: Any) -> str | None:
        if not isinstance(value, Tensor):
            return "the backend stores only tensors"
        if not tensors.obstacle(value) and value.untyped_storage() in self._storages:
            # Stored, it would keep a deleted model's memory alive.
            return "it only views a weight, which costs next to nothing"
        return None

    def costs(self) -> WeightCosts:
        copied = {node.all_input_nodes[0] for node in self.copies}
        return WeightCosts(self, trust_versions=self.trust_versions, copied=copied)


def _copy_returned_constants(work: WorkingGraph) -> bool:
    """Return a copy of each constant that the graph both uses and returns, so that it can fold.

    A hook such as `weight_norm`'s sets its result on the module, which makes that an output.
    """
    graph, dialect = work.graph, cast(_CapturedDialect, work.dialect)
    constant = set(dialect.constant_inputs())
    for node in graph.nodes:
        if node.op.startswith("call") and constant.issuperset(node.all_input_nodes):
            constant.add(node)
    output = graph.output_node()
    returned = [
        node
        for node in output.all_input_nodes
        if node in constant
        and node.op != "placeholder"
        and len(node.users) > 1
        and _is_like_its_clone(node.meta.get("example_value"))
        and not _may_alias_a_result(node, dialect)
    ]
    for node in returned:
        with graph.inserting_before(output):
            copy = graph.call_function(torch.clone, (node,))
        dialect.copies += (copy,)
        copy.meta = dict(node.meta)
        output.replace_input_with(node, copy)
    return bool(returned)


def _may_alias_a_result(node: fx.Node, dialect: TorchDialect) -> bool:
    """Tell whether a call may return another's tensor. Examples hide that: a fake dropout copies.

    One that returns a weight is not stored, and so is not copied either.
    """
    effect = dialect.target_effect(node.op, node.target) or dialect.node_effect(node)
    is_new = effect.joins or set(effect.aliases) <= {"out"}
    return not is_new and any(each.op != "placeholder" for each in node.all_input_nodes)


def _is_like_its_clone(example: Any) -> bool:
    if not isinstance(example, Tensor) or example.layout is not torch.strided:
        return False
    if example._has_symbolic_sizes_strides or example.requires_grad:
        return False
    return example._base is None and example.is_contiguous()


def _is_weight(node: fx.Node, value: Any) -> bool:
    """Tell a parameter or buffer, which Dynamo marks as static, unless it has a dynamic size."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    if not (isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and is_static)):
        return False
    example = node.meta.get("example_value", value)
    return example.layout is torch.strided and not example._has_symbolic_sizes_strides


def _is_float_attribute(node: fx.Node) -> bool:
    """Tell a module's float, which Dynamo wraps in a new tensor on each call if it is dynamic."""
    argument = node.meta.get("grapharg")
    if argument is None or not argument.pass_arg_as_tensor or argument.source is None:
        return False
    example = node.meta.get("example_value")
    is_float = isinstance(example, Tensor) and example.dtype is torch.float64 and not example.dim()
    return is_float and "NN_MODULE" in argument.source.guard_source.name


def _with_constants_as_inputs(
    module: fx.GraphModule, result: FoldResult, copies: Sequence[fx.Node]
) -> fx.GraphModule:
    """Return the folded graph in a new module, since Dynamo goes on reading its own."""
    graph = to_fx(result.graph)
    stored = set(result.plan.nodes)
    needless = {node.name for node in copies if node.all_input_nodes[0] not in stored}
    for node in graph.find_nodes(op="call_function", target=torch.clone):
        if node.name in needless:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    inputs = graph.find_nodes(op="placeholder")
    # AOTAutograd asks each input where in the frame it came from.
    for node, original in zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True):
        vars(node)["_dynamo_source"] = getattr(original, "_dynamo_source", None)
    for node in lift_constants(graph, list(result.constants), after=inputs[-1] if inputs else None):
        vars(node)["_dynamo_source"] = None
    folded = fx.GraphModule(module, graph)
    vars(folded).update({name: x for name, x in vars(module).items() if not hasattr(folded, name)})
    folded.meta.update(module.meta)
    return folded
