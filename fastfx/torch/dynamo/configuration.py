"""Setting Dynamo up, for one compilation, to give what eager code would and to leave no trace."""

from __future__ import annotations

import logging
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config, pgo, trace_rules
from torch._dynamo.exc import unimplemented
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, ListVariable, ctx_manager
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.sets import FrozensetVariable, SetVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, tracing_state_functions
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

from fastfx.torch.dynamo.exceptions import ExceptionPolicy
from fastfx.torch.dynamo.rerun import rerun_instructions
from fastfx.torch.fx.modules import package_of

# CPython's flag for a class that cannot be changed, which none that is written in Python has.
_IMMUTABLE_TYPE = 1 << 8

# `closing_regions` ends the first three, and `ExceptionPolicy` covers those written in Python.
_REGIONS = (
    ctx_manager.GradModeVariable,
    ctx_manager.AutocastModeVariable,
    ctx_manager.SDPAKernelVariable,
    ctx_manager.GenericContextWrappingVariable,
    ctx_manager.NullContextVariable,
    ctx_manager.ProfilerRecordFunctionContextVariable,
)

_CONFIG = {
    # Each of these would swap an operation for one with other bits or another exception.
    "trace_numpy": False,
    "enable_dynamo_decompositions": False,
    "rewrite_assert_with_torch_assert": False,
    "capture_autograd_function": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "specialize_float": True,
    # Each of these would leave out a guard or a side effect.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_recursive_dict_tags_for_guards": False,
    "replay_side_effects": True,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
    # The route has its own limit, and the user's choices are meant for their own compilations.
    "recompile_limit": 1 << 20,
    "accumulated_recompile_limit": 1 << 20,
    "error_on_recompile": False,
    "assume_static_by_default": True,
    "nested_graph_breaks": False,
    "automatic_dynamic_local_pgo": False,
    "automatic_dynamic_remote_pgo": False,
}


@contextmanager
def like_eager(seen_sizes: Any, policy: ExceptionPolicy, *, dynamic: bool) -> Iterator[None]:
    """Configure a compilation. The caller holds Dynamo's lock, so no other one sees this.

    Args:
        seen_sizes: Takes the place of Dynamo's record of the sizes that each function has had,
            which would otherwise make the user's own compilations dynamic.
        policy: Says which operators must stay out of the graph, since they may raise.
        dynamic: Whether sizes that have varied become symbolic.
    """
    # Models and PyTorch's own layers pick other kernels when told that they are being compiled.
    questions = [question for question, answer in tracing_state_functions().items() if answer]
    questions += [torch.cuda.is_current_stream_capturing, torch.xpu.is_current_stream_capturing]
    as_eager = dict.fromkeys(questions, lambda *_: ConstantVariable.create(False))
    as_known = dict.fromkeys(questions, TorchInGraphFunctionVariable)
    with (
        config.patch({**_CONFIG, "automatic_dynamic_shapes": dynamic}),
        mock.patch.dict(TorchInGraphFunctionVariable._get_handlers(), as_eager),
        mock.patch.dict(trace_rules.get_torch_obj_rule_map(), as_known),
        mock.patch.object(pgo, "_CODE_STATE", seen_sizes),
        # It would draw Python's random numbers before the graph, whether or not that gets to them.
        mock.patch.object(UserDefinedObjectVariable, "is_supported_random", lambda _: False),
        _with_more_graph_breaks(policy),
        _with_rerun(policy),
        _with_listed_regions(),
        _without_extension_objects(),
        _without_set_order(),
        _without_advice(),
    ):
        yield


def _with_more_graph_breaks(policy: ExceptionPolicy) -> AbstractContextManager[Any]:
    """Make a graph break of each call that would behave otherwise in a graph."""
    usual = SubgraphTracer.create_proxy

    def create_proxy(tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        reason = None
        if isinstance(target, torch._ops.HigherOrderOperator):  # A checkpoint would draw anew.
            reason = f"{target.name()} takes a function, and runs as it is"
        elif target is torch.Tensor.set_:  # Dynamo's inexact stand-in for `w.data = value`.
            reason = "it replaces the data of a tensor"
        elif kind.startswith("call"):
            reason = policy.refusal(tracer.output_graph.current_tx)
        if reason:
            unimplemented(gb_type="fastfx", context="", explanation=reason, hints=[])
        return usual(tracer, kind, target, *args, **kwargs)

    return mock.patch.object(SubgraphTracer, "create_proxy", create_proxy)


def _with_rerun(policy: ExceptionPolicy) -> AbstractContextManager[Any]:
    """Make the compiled frame start again as it was written if its graph fails, where need be."""
    usual = OutputGraph.compile_and_call_fx_graph

    def compile_and_call_fx_graph(output: Any, *args: Any, **kwargs: Any) -> Any:
        instructions, source = usual(output, *args, **kwargs)
        if policy.needs_repeat and instructions:
            instructions += rerun_instructions(output.root_tx)
        return instructions, source

    return mock.patch.object(OutputGraph, "compile_and_call_fx_graph", compile_and_call_fx_graph)


def _with_listed_regions() -> AbstractContextManager[Any]:
    """Make a graph break of any other `with`, which an exception in a graph would leave open."""
    usual = InstructionTranslatorBase.enter_ctx

    def enter_ctx(frame: Any, context: Any, instruction: Any) -> Any:
        if not isinstance(context, _REGIONS):
            reason = "an operator that raised in a graph would leave this with block open"
            unimplemented(gb_type="fastfx", context="", explanation=reason, hints=[])
        return usual(frame, context, instruction)

    return mock.patch.object(InstructionTranslatorBase, "enter_ctx", enter_ctx)


def _without_extension_objects() -> AbstractContextManager[Any]:
    """Make a graph break of any use of an object such as a NumPy array, whose state is in C.

    Dynamo would run its operators and read its attributes while tracing, and guard only its class.
    """
    usual = VariableBuilder._wrap

    def wrap(builder: Any, value: Any) -> Any:
        if any(map(_is_extension_type, type(value).__mro__)):
            reason = f"it uses a {type(value).__name__}, whose state Dynamo cannot follow"
            unimplemented(gb_type="fastfx", context="", explanation=reason, hints=[])
        return usual(builder, value)

    return mock.patch.object(VariableBuilder, "_wrap", wrap)


@contextmanager
def _without_set_order() -> Iterator[None]:
    """Make a graph break of taking items from a set, which Dynamo keeps in another order."""

    def refuse_unordered(variables: Iterable[Any]) -> None:
        for each in variables:
            if type(each.realize()) in (SetVariable, FrozensetVariable) and len(each.items) > 1:
                reason = "it depends on the order of a set"
                unimplemented(gb_type="fastfx", context="", explanation=reason, hints=[])

    def guarded(usual: Any) -> Any:
        def method(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            if usual.__name__ != "call_method" or args[:1] == ("pop",):
                refuse_unordered([variable])
            elif args[:1] in (("extend",), ("__init__",), ("__iadd__",)):
                refuse_unordered(args[1])
            return usual(variable, tx, *args, **kwargs)

        return method

    with ExitStack() as stack:
        for kind in (ListVariable, FrozensetVariable, SetVariable):
            for name in ("unpack_var_sequence", "tp_iter_impl", "call_method"):
                stack.enter_context(mock.patch.object(kind, name, guarded(getattr(kind, name))))
        yield


def _is_extension_type(kind: type) -> bool:
    package = package_of(kind.__module__)
    is_foreign = package != "torch" and package not in sys.stdlib_module_names
    return is_foreign and bool(kind.__flags__ & _IMMUTABLE_TYPE)


@contextmanager
def _without_advice() -> Iterator[None]:
    """Drop Dynamo's warnings about `torch.compile`, which the user has not called."""
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or record.thread != thread

    with ExitStack() as stack:
        for handler in list(torch._logging._internal.handlers):
            handler.addFilter(is_wanted)
            stack.callback(handler.removeFilter, is_wanted)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"torch\.")
        yield
