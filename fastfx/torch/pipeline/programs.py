"""Freezing an ExportedProgram, whose weights are placeholders."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, UntypedStorage, fx
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputSpec,
    TensorArgument,
)

from fastfx.errors import FastfxError
from fastfx.torch.dialect.program import STATE_UPDATES, WEIGHTS, ProgramDialect
from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.pipeline.contiguous import only_rearranges, store_contiguously
from fastfx.torch.pipeline.copies import as_parameter, exact_copies, storages_of, trimmed
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.steps import FoldResult, fold_graph

_PRESERVED = "torch.export.unflatten needs it: export without preserve_module_call_signature"


class _FreezingDialect(ProgramDialect):
    """Stores only what pays in a `state_dict`. `kept` is the memory of weights that stay."""

    def __init__(
        self, program: ExportedProgram, options: FoldOptions, kept: Collection[UntypedStorage]
    ) -> None:
        super().__init__(program, trainable=True)
        self._options, self._kept = options, kept

    def pinned_nodes(self) -> Iterable[fx.Node]:
        """Fold inside preserved modules too, which only merging and rewriting would upset."""
        return super().pinned_nodes() if self._options.rewrites else ()

    def refusal(self, value: Any) -> str | None:
        if reason := super().refusal(value):
            return reason
        if not storages_of([value]).isdisjoint(self._kept):
            return "it only views a weight that stays, which costs next to nothing"
        if only_rearranges(value, exact=self._options.keeps_bits):
            return "it only views a value with other strides, which costs next to nothing"
        return None


def freeze_program(
    program: ExportedProgram,
    options: FoldOptions,
    *,
    copy_weights: bool,
    progress: Callable[[int, int], object] | None = None,
) -> Any:
    """Return a program that has each constant as a weight, and a `report` attribute."""
    signature = program.graph_signature
    if signature.backward_signature is not None:
        raise FastfxError("a program that computes gradients cannot be frozen")
    kept: set[UntypedStorage] = set()
    while True:
        result = _fold(program, options, kept, progress)
        graph = to_fx(result.graph)
        specs = _used_inputs(graph, signature)
        weights = {**program.state_dict, **program.constants}
        weights = {s.target: weights[s.target] for s in specs.values() if s.target in weights}
        if storages_of(weights).isdisjoint(storages_of(result.constants)):
            break
        kept |= storages_of(weights)
    constants, report = trimmed(result, tensors_in(weights))
    if program.dialect != "EDGE":  # ExecuTorch has no views, and lays out its own weights.
        constants = store_contiguously(graph, constants, exact=options.keeps_bits)
    weights |= _add_constants(graph, specs, constants)
    if copy_weights:
        memo = exact_copies(tensors_in(weights))
        weights = {name: memo.get(id(value), value) for name, value in weights.items()}
    module = graph_module(result.root, graph)
    for node, body in result.bodies.items():
        module.set_submodule(node.target, body.snapshot(lambda value: value))
    module.meta.update(program.graph_module.meta)
    inputs = [specs[node] for node in graph.nodes if node.op == "placeholder"]
    frozen = program._update(
        module,
        ExportGraphSignature(inputs, _new_outputs(graph, signature.output_specs)),
        state_dict={name: x for name, x in weights.items() if name not in program.constants},
        constants={name: x for name, x in weights.items() if name in program.constants},
    )
    # A new program reads its guards off the graph's ShapeEnv, and a loaded one's has none.
    frozen._guards_code = list(program._guards_code)
    vars(frozen)["report"] = report
    return frozen


def _fold(
    program: ExportedProgram, options: FoldOptions, kept: Collection[UntypedStorage], progress: Any
) -> FoldResult:
    """Fold all but the inputs and outputs of preserved modules, which are found by their names."""
    dialect = _FreezingDialect(program, options, kept)
    named, skip = _preserved_names(program), options.skip
    if named:
        options = replace(options, skip=lambda n: n.name in named or bool(skip and skip(n)))
    result = fold_graph(program.graph, dialect, options, progress=progress)
    left = {name: _PRESERVED if name in named else why for name, why in result.report.left.items()}
    return replace(result, report=replace(result.report, left=left))


def lift_constants(graph: fx.Graph, names: list[str], after: fx.Node | None) -> list[fx.Node]:
    """Turn the reads of some attributes into placeholders, after a node or at the start."""
    reads = {node.target: node for node in graph.find_nodes(op="get_attr")}
    lifted = [reads[name] for name in names]
    for previous, node in zip([after or graph._root, *lifted], lifted, strict=False):
        node.op, node.target = "placeholder", node.name
        if previous.next is not node:
            previous.append(node)
    return lifted


def _used_inputs(graph: fx.Graph, signature: ExportGraphSignature) -> dict[fx.Node, InputSpec]:
    """Erase the placeholders of the weights that nothing uses, and return the others' specs."""
    updated = {spec.target for spec in signature.output_specs if spec.kind in STATE_UPDATES}
    specs: dict[fx.Node, InputSpec] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        # Export allows names, like `input`, that a copy changes.
        node.name = spec.arg.name or node.name
        if spec.kind in WEIGHTS and not node.users and spec.target not in updated:
            graph.erase_node(node)
        else:
            specs[node] = copy.copy(spec)
    return specs


def _add_constants(
    graph: fx.Graph, specs: dict[fx.Node, InputSpec], constants: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Make inputs of the constants, add these to `specs`, and return them as weights.

    A view of a trainable weight becomes a parameter, since `requires_grad` chooses kernels.
    """
    parameters = {name: as_parameter(x) for name, x in constants.items() if x.requires_grad}
    buffers = {name: x.detach() for name, x in constants.items() if not x.requires_grad}
    # Tokens come first, then parameters, then buffers.
    earlier = [InputKind.TOKEN]
    for kind, new in ((InputKind.PARAMETER, parameters), (InputKind.BUFFER, buffers)):
        earlier.append(kind)
        inputs = [node for node in graph.nodes if node in specs and specs[node].kind in earlier]
        lifted = lift_constants(graph, list(new), after=inputs[-1] if inputs else None)
        for node, name in zip(lifted, new, strict=True):
            is_persistent = True if kind is InputKind.BUFFER else None
            specs[node] = InputSpec(kind, TensorArgument(node.name), name, is_persistent)
            node.meta = {"val": node.meta["val"]}
    return parameters | buffers


def _new_outputs(graph: fx.Graph, old_specs: list[OutputSpec]) -> list[OutputSpec]:
    """Return the specs of the outputs, whose nodes a rewrite may have replaced."""
    specs = copy.deepcopy(old_specs)
    outputs: Any = graph.output_node().args[0]
    for spec, output in zip(specs, outputs, strict=True):
        if isinstance(output, fx.Node):
            spec.arg.name = output.name
    return specs


def _preserved_names(program: ExportedProgram) -> set[str]:
    signatures = [entry.signature for entry in program.module_call_graph if entry.signature]
    names = {spec.name for each in signatures for spec in (*each.inputs, *each.outputs)}
    if len(signatures) > 1:  # The first is the program's own. A region may hold the others' nodes.
        regions = program.graph.find_nodes(op="call_function", target=wrap_with_set_grad_enabled)
        names.update(node.name for node in regions)
    return names
