"""Freezing an ExportedProgram, whose weights are placeholders."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputSpec,
    TensorArgument,
)

from fastfx.errors import FastfxError
from fastfx.torch.dialect.copies import as_parameter, exact_copies
from fastfx.torch.dialect.program import (
    STATE_UPDATES,
    WEIGHTS,
    ProgramDialect,
    retyped_example,
    with_guards,
)
from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.pipeline.baking import FreezingDialect, fold_for_freezing, trimmed
from fastfx.torch.pipeline.contiguous import only_rearranges, store_contiguously
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.steps import FoldResult

_PRESERVED = "torch.export.unflatten needs it: export without preserve_module_call_signature"


class _ProgramDialect(FreezingDialect, ProgramDialect):
    def __init__(self, program: ExportedProgram, options: FoldOptions) -> None:
        super().__init__(program, trainable=True)
        self._options, self.has_autograd = options, not self.is_edge

    def pinned_nodes(self) -> Iterable[fx.Node]:
        """Fold inside preserved modules too, which only merging and rewriting would upset."""
        return super().pinned_nodes() if self._options.rewrites else ()

    def refusal(self, value: Any) -> str | None:
        if reason := super().refusal(value):
            return reason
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
    dialect = _ProgramDialect(program, options)
    result = _fold(dialect, options, progress)
    graph = to_fx(result.graph)
    weights = _staying_weights(program, result)
    specs = _used_inputs(graph, signature, weights)
    constants, report = trimmed(result, tensors_in(weights))
    for read in graph.find_nodes(op="get_attr"):
        if read.target in constants:
            read.meta["val"] = retyped_example(constants[read.target], read)
    if not dialect.is_edge:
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
    frozen._guards_code = with_guards(program, dialect.assumed_settings(result.plan))
    vars(frozen)["report"] = report
    return frozen


def _fold(dialect: _ProgramDialect, options: FoldOptions, progress: Any) -> FoldResult:
    """Fold all but the inputs and outputs of preserved modules, which are found by their names."""
    program = dialect.program
    named, skip = _preserved_names(program), options.skip
    if named:
        options = replace(options, skip=lambda n: n.name in named or bool(skip and skip(n)))
    staying = partial(_staying_weights, program)
    result = fold_for_freezing(program.graph, dialect, options, staying, progress=progress)
    left = {name: _PRESERVED if name in named else why for name, why in result.report.left.items()}
    return replace(result, report=replace(result.report, left=left))


def _staying_weights(program: ExportedProgram, result: FoldResult) -> dict[str, Any]:
    """Return the weights that a folded graph still reads or updates, by target."""
    signature, weights = program.graph_signature, {**program.state_dict, **program.constants}
    updated = {spec.target for spec in signature.output_specs if spec.kind in STATE_UPDATES}
    inputs = zip(result.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    return {
        spec.target: weights[spec.target]
        for node, spec in inputs
        if spec.target in weights
        and (node.users or spec.kind not in WEIGHTS or spec.target in updated)
    }


def lift_constants(graph: fx.Graph, names: list[str], after: fx.Node | None) -> list[fx.Node]:
    """Turn the reads of some attributes into placeholders, after a node or at the start."""
    reads = {node.target: node for node in graph.find_nodes(op="get_attr")}
    lifted = [reads[name] for name in names]
    for previous, node in zip([after or graph._root, *lifted], lifted, strict=False):
        node.op, node.target = "placeholder", node.name
        if previous.next is not node:
            previous.append(node)
    return lifted


def _used_inputs(
    graph: fx.Graph, signature: ExportGraphSignature, staying: Collection[str]
) -> dict[fx.Node, InputSpec]:
    """Erase the placeholders of the weights that do not stay, and return the others' specs."""
    specs: dict[fx.Node, InputSpec] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        # Export allows names, like `input`, that a copy changes.
        node.name = spec.arg.name or node.name
        if spec.kind in WEIGHTS and spec.target not in staying:
            graph.erase_node(node)
        else:
            specs[node] = copy.copy(spec)
    return specs


def _add_constants(
    graph: fx.Graph, specs: dict[fx.Node, InputSpec], constants: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Make inputs of the constants, add these to `specs`, and return them as weights.

    One that requires gradients becomes a parameter, since `requires_grad` chooses kernels.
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
