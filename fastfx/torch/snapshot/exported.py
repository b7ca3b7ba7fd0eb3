"""A GraphModule for any module that `torch.export` takes, given example inputs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from fastfx.errors import FastfxError
from fastfx.torch.dialect import settings
from fastfx.torch.dialect.comparing import have_same_bits
from fastfx.torch.dialect.copies import exact_copies, is_plain
from fastfx.torch.dialect.tensors import reachable_tensors, tensors_in
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.checks import require_settings
from fastfx.torch.fx.modules import is_valid_target
from fastfx.torch.snapshot.fused import FusedCalls
from fastfx.torch.snapshot.generators import keeping_generators, keeping_python_generators
from fastfx.torch.snapshot.inputs import check_inputs
from fastfx.torch.snapshot.questions import Questions, calling_package, noting_questions
from fastfx.torch.snapshot.rehearsal import rehearse, warm_up
from fastfx.torch.snapshot.stand_in import leaving_no_fake_tensors, stand_in
from fastfx.torch.snapshot.traced import caller_of

_Exported = tuple[ExportedProgram, Questions]


@keeping_python_generators()
def export_module(
    model: nn.Module, examples: Any, dynamic_shapes: Any, *, exact: bool
) -> fx.GraphModule:
    """Export a module, and return a GraphModule whose first nodes check what export assumed."""
    if isinstance(model, fx.GraphModule):  # Export would run its graph, and not its hooks.
        model = caller_of(model)
    examples, calls = _without_repeats(examples), FusedCalls()
    warm_up(model, examples)
    # With gradients off, export would not see where the model turns them off.
    with keeping_generators((model, examples)):
        with torch.inference_mode(False), torch.enable_grad():
            program, questions = _export(model, calls, examples, dynamic_shapes)
        if any(each.getter(*each.args) != each.value for each in questions.settings):
            program, questions = _export(model, calls, examples, dynamic_shapes)

    _rename_weights(program)
    unlifted = program.module(check_guards=False)
    if any(isinstance(tensor, FakeTensor) for tensor in tensors_in(unlifted)):
        raise FastfxError(
            f"this {type(model).__name__} cannot be frozen, because torch.export kept no values "
            "for one of its tensors: use fastfx.fold_constants"
        )
    calls.restore(unlifted)
    graph = unlifted.graph
    for node in reversed(graph.find_nodes(op="placeholder")):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        check_inputs(graph, program, strides=questions.strides)
    require_settings(graph, questions.assumed())
    module = graph_module(unlifted, graph, type(model).__name__)
    module.training = model.training
    rehearse(model, module, examples, exact=exact)
    return module


def _export(model: nn.Module, calls: FusedCalls, examples: Any, shapes: Any) -> _Exported:
    try:
        with settings.unobserved():
            return _export_for_all_sizes(model, calls, examples, shapes)
    except FastfxError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise FastfxError(
            f"this {type(model).__name__} cannot be frozen, because torch.export raised "
            f"{type(error).__name__}: {cause}"
        ) from error


def _export_for_all_sizes(
    model: nn.Module, calls: FusedCalls, examples: Any, shapes: Any
) -> _Exported:
    """Export, if possible without taking each dynamic size to be at least 2.

    Under that assumption a branch on `size == 1` leaves no guard, so all ones must be refused.
    """
    export = functools.partial(_export_stand_in, model, calls, examples, shapes)
    if shapes is not None:
        with suppress(Exception), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            return export()
    return export()


def _export_stand_in(model: nn.Module, calls: FusedCalls, examples: Any, shapes: Any) -> _Exported:
    """Export a copy. A write to a tensor that export has not found is made, and also recorded."""
    with stand_in(model) as copy, leaving_no_fake_tensors(copy):
        own = set(map(id, tensors_in(copy)))
        others = [x for x in reachable_tensors(copy) if id(x) not in own and is_plain(x)]
        before = exact_copies(others)
        try:
            with (
                calls.recording(copy),
                _recording_contiguous(),
                _recording_inference_mode(),
                noting_questions() as questions,
            ):
                program = torch.export.export(copy, *examples, dynamic_shapes=shapes, strict=False)
        finally:
            written = [x for x in others if not have_same_bits(x, before[id(x)])]
            for tensor in written:
                tensor.data.copy_(before[id(tensor)])
    if not set(map(id, written)).isdisjoint(map(id, tensors_in(program.constants))):
        raise FastfxError(
            f"this {type(model).__name__} cannot be frozen, because torch.export would repeat its "
            "write to a tensor that is not a buffer: make it one, or use fastfx.fold_constants"
        )
    return program, questions


def _rename_weights(program: ExportedProgram) -> None:
    """Give another name to each weight that a GraphModule cannot hold under its own."""
    for index, spec in enumerate(program.graph_signature.input_specs):
        if spec.target is not None and not is_valid_target(spec.target):
            holder = program.state_dict if spec.target in program.state_dict else program.constants
            holder[name := f"_traced_{index}"] = holder.pop(spec.target)
            spec.target = name


def _without_repeats(examples: Any) -> Any:
    """Copy a tensor that is given twice, which export would take for one input."""
    seen: set[int] = set()

    def distinct(tensor: Tensor) -> Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if is_repeat else tensor

    return pytree.tree_map_only(Tensor, distinct, examples)


def _recording_contiguous() -> AbstractContextManager[Any]:
    """Keep each `x.contiguous()`, which export drops if the example happens to be contiguous."""
    usual, thread = Tensor.contiguous, threading.get_ident()

    def contiguous(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_models = calling_package() != "torch" and threading.get_ident() == thread
        function = torch.ops.aten.contiguous.default if is_models else usual
        return function(tensor, *args, **kwargs)

    return mock.patch.object(Tensor, "contiguous", contiguous)


def _recording_inference_mode() -> AbstractContextManager[Any]:
    """Have each `inference_mode` region, which export drops, recorded as a `no_grad` one."""
    usual = torch._C._InferenceMode

    @contextmanager
    def region(enabled: bool) -> Iterator[None]:
        with torch.no_grad() if enabled else nullcontext(), usual(enabled):
            yield

    return mock.patch.object(torch._C, "_InferenceMode", region)
