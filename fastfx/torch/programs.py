"""Freezing an ExportedProgram, whose weights are placeholders, and the files that hold one."""

from __future__ import annotations

import copy
import os
import warnings
import zipfile
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.export.pt2_archive._package import load_pt2

from fastfx.errors import FastfxError
from fastfx.files import Outputs
from fastfx.passes.report import FoldReport
from fastfx.torch.building import graph_module
from fastfx.torch.convert import to_fx
from fastfx.torch.dialect import TorchDialect, unused_names
from fastfx.torch.options import Options
from fastfx.torch.scopes import Scopes
from fastfx.torch.tensors import exact_copies, tensors_in

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class _ProgramDialect(TorchDialect):
    """Stores only what `torch.export.save` writes faithfully."""

    def size(self, value: Any) -> int | None:
        return super().size(value) if _is_savable(value) else None

    def is_view(self, value: Any, base: Any) -> bool:
        return _is_savable(value) and super().is_view(value, base)


def _is_savable(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_conj() or value.is_neg():
        return False
    return value.numel() > 0 and (value._base is None or value._base.dtype is value.dtype)


def freeze_program(program: ExportedProgram, options: Options, *, copy_weights: bool) -> Any:
    """Return a program with a buffer for each constant, and a `report` attribute."""
    signature = program.graph_signature
    if signature.backward_signature is not None:
        raise FastfxError("a program that computes gradients cannot be frozen")
    weights = {**program.state_dict, **program.constants}
    dialect = _ProgramDialect(program.graph_module, trainable=True)
    updated = {spec.target for spec in signature.output_specs if spec.kind in _STATE_UPDATES}
    updated_memory = dialect.memory_of(weights[target] for target in updated)
    placeholders = program.graph.find_nodes(op="placeholder")
    lifted = {
        node: weights[spec.target]
        for node, spec in zip(placeholders, signature.input_specs, strict=True)
        if spec.kind in _WEIGHTS
        and updated_memory.isdisjoint(dialect.memory_of([weights[spec.target]]))
    }
    # `torch.export.unflatten` finds the inputs and outputs of preserved modules by their names.
    named = _preserved_names(program)
    skip = options.skip
    options = replace(options, skip=lambda node: node.name in named or bool(skip and skip(node)))
    scopes = Scopes(program.graph, dialect, options, weights=lifted)
    copies = zip(scopes.graph.find_nodes(op="placeholder"), placeholders, strict=True)
    dialect.lifted = {node: lifted[original] for node, original in copies if original in lifted}
    folding = scopes.fold()

    names = unused_names(weights, len(folding.values))
    remaining = folding.remaining_graph(names)
    bodies = scopes.close(remaining, folding.report.stored)
    graph = to_fx(remaining)
    specs = _new_inputs(graph, names, signature.input_specs, keep=updated)
    weights.update(zip(names, (value.detach() for value in folding.values), strict=True))
    weights = {spec.target: weights[spec.target] for spec in specs if spec.target in weights}
    if copy_weights:
        memo = exact_copies(tensors_in(weights))
        weights = {name: memo.get(id(value), value) for name, value in weights.items()}
    module = graph_module(program.graph_module, graph)
    for node, body in bodies.items():
        module.set_submodule(node.target, body.snapshot(lambda value: value))
    module.meta.update(program.graph_module.meta)
    frozen = program._update(
        module,
        ExportGraphSignature(specs, copy.deepcopy(signature.output_specs)),
        state_dict={
            name: value for name, value in weights.items() if name not in program.constants
        },
        constants={name: value for name, value in weights.items() if name in program.constants},
    )
    unsized = {node.name for node in scopes.graph.nodes if "unbacked_bindings" in node.meta}
    reasons = dict.fromkeys(named, "unflattening a preserved module needs it")
    reasons |= dict.fromkeys(unsized, "the program's symbolic sizes refer to its result")
    left = {name: reasons.get(name, reason) for name, reason in folding.report.left.items()}
    vars(frozen)["report"] = replace(folding.report, left=left)
    return frozen


def freeze_file(src: str | os.PathLike[str], dst: str | os.PathLike[str]) -> FoldReport:
    """Freeze a program that `torch.export.save` wrote. `dst` appears whole or not at all."""
    program, extra_files = _load(src)
    with warnings.catch_warnings(), Outputs() as outputs:
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals.
        warnings.filterwarnings("ignore", "No complete tensor")  # Of any transposed constant.
        frozen = freeze_program(program, Options(), copy_weights=False)
        torch.export.save(frozen, outputs.create(dst), extra_files=extra_files)
    return frozen.report


def lift_constants(graph: fx.Graph, names: list[str], after: fx.Node | None) -> list[fx.Node]:
    """Turn the reads of some attributes into placeholders, after a node or at the start."""
    reads = {node.target: node for node in graph.find_nodes(op="get_attr")}
    lifted = [reads[name] for name in names]
    for previous, node in zip([after or graph._root, *lifted], lifted, strict=False):
        node.op, node.target = "placeholder", node.name
        if previous.next is not node:
            previous.append(node)
    return lifted


def _new_inputs(
    graph: fx.Graph, names: list[str], old_specs: list[InputSpec], keep: set[Any]
) -> list[InputSpec]:
    """Turn the constants into placeholders, drop unused weights, and return the new signature."""
    specs: dict[fx.Node, InputSpec] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), old_specs, strict=True):
        node.name = (
            spec.arg.name or node.name
        )  # Export allows names, like `input`, that a copy changes.
        if spec.kind in _WEIGHTS and not node.users and spec.target not in keep:
            graph.erase_node(node)
        else:
            specs[node] = copy.copy(spec)
    # Buffers come after parameters, and before every other kind of input but tokens.
    early = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)
    last = next((node for node in reversed(specs) if specs[node].kind in early), None)
    for node, name in zip(lift_constants(graph, names, after=last), names, strict=True):
        specs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, True)
        node.meta = {"val": node.meta["val"]}
    return [specs[node] for node in graph.nodes if node.op == "placeholder"]


def _preserved_names(program: ExportedProgram) -> set[str]:
    signatures = [entry.signature for entry in program.module_call_graph if entry.signature]
    names = {spec.name for each in signatures for spec in (*each.inputs, *each.outputs)}
    if len(signatures) > 1:  # The first is the program's own. A region may hold the others' nodes.
        regions = program.graph.find_nodes(op="call_function", target=wrap_with_set_grad_enabled)
        names.update(node.name for node in regions)
    return names


def _load(path: str | os.PathLike[str]) -> tuple[ExportedProgram, dict[str, Any]]:
    name = os.fspath(path)
    with open(path, "rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise FastfxError(f"{name} is a Git LFS pointer: run git lfs pull to get the model")
        if not zipfile.is_zipfile(file):
            raise FastfxError(f"{name} is truncated, or was not written by torch.export.save")
        file.seek(0)
        try:
            contents = load_pt2(file)
        except OSError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise FastfxError(f"{name} cannot be read by torch.export.load: {cause}") from error
    if list(contents.exported_programs) != ["model"] or contents.aoti_runners:
        raise FastfxError(f"{name} must hold one exported program and no compiled code")
    return contents.exported_programs["model"], contents.extra_files
