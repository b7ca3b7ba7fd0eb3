"""Setting Dynamo up, for one compilation, to give what eager code would and to leave no trace."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._dynamo import config, pgo, trace_rules
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import ConstantVariable, GetAttrVariable, SymNodeVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, tracing_state_functions
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

from fastfx.torch.dynamo import tracing
from fastfx.torch.dynamo.breaks import more_graph_breaks
from fastfx.torch.dynamo.draws import without_rewinding
from fastfx.torch.dynamo.exceptions import ExceptionPolicy
from fastfx.torch.dynamo.rerun import rerun_instructions

_CONFIG = {
    # Each of these would swap an operation for one with other bits or another exception.
    "trace_numpy": False,
    "enable_dynamo_decompositions": False,
    "rewrite_assert_with_torch_assert": False,
    "capture_autograd_function": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "specialize_float": True,
    "do_not_emit_runtime_asserts": True,  # That pass also simplifies arithmetic on sizes.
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
    # `swap_tensors` refuses a weight to which a weak reference is left.
    "invalidate_compile_context_weakrefs": True,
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
        # In torch 2.13 this tells the code in every other thread that it is being compiled.
        mock.patch.object(torch.compiler, "_compile_session_context", nullcontext),
        mock.patch.object(tracing, "is_route_compiling", True),
        more_graph_breaks(policy),
        _with_rerun(policy),
        _with_module_names(),
        _keeping_unused_calls(),
        _with_plain_bools(),
        _with_idle_dropout_returning_its_input(),
        _without_advice(),
        without_rewinding(torch.random),
        without_rewinding(torch.cuda),
    ):
        yield


def _with_rerun(policy: ExceptionPolicy) -> AbstractContextManager[Any]:
    """Make the compiled frame start again as it was written if its graph fails, where need be."""
    usual = OutputGraph.compile_and_call_fx_graph

    def compile_and_call_fx_graph(output: Any, *args: Any, **kwargs: Any) -> Any:
        instructions, source = usual(output, *args, **kwargs)
        if policy.needs_rerun and instructions:
            instructions += rerun_instructions(output.root_tx)
        return instructions, source

    return mock.patch.object(OutputGraph, "compile_and_call_fx_graph", compile_and_call_fx_graph)


def _with_module_names() -> AbstractContextManager[Any]:
    """Let Dynamo 2.13 read `type(weight).__module__`, as peft does amid its work on weights."""
    usual = GetAttrVariable.call_method

    def call_method(variable: Any, *args: Any, **kwargs: Any) -> Any:
        if variable.name == "__module__" and type(variable.obj) is TorchInGraphFunctionVariable:
            return ConstantVariable(variable.obj.value.__module__).call_method(*args, **kwargs)
        return usual(variable, *args, **kwargs)

    return mock.patch.object(GetAttrVariable, "call_method", call_method)


def _keeping_unused_calls() -> AbstractContextManager[Any]:
    """Keep Dynamo from dropping an unused index or size computation, which may raise."""
    usual = OutputGraph.remove_node

    def remove_node(output: Any, node: Any) -> None:
        if not node.op.startswith("call"):
            usual(output, node)

    return mock.patch.object(OutputGraph, "remove_node", remove_node)


def _with_plain_bools() -> AbstractContextManager[Any]:
    """Guard on each comparison of dynamic sizes, since a symbolic bool never `is True`."""
    usual = SymNodeVariable.create

    def create(*args: Any, **kwargs: Any) -> Any:
        variable = usual(*args, **kwargs)
        number = variable.sym_num if type(variable) is SymNodeVariable else None
        return ConstantVariable.create(bool(number)) if type(number) is torch.SymBool else variable

    return mock.patch.object(SymNodeVariable, "create", staticmethod(create))


@contextmanager
def _with_idle_dropout_returning_its_input() -> Iterator[None]:
    """Keep a fake dropout from copying, as in torch 2.13: attention asks whether `query is key`."""
    operator = torch.ops.aten.dropout.default
    usual = decomposition_table[operator]

    def dropout(input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        return usual(input, p, train) if train and p else input

    with (
        mock.patch.dict(operator.py_kernels, dict.fromkeys(operator.py_kernels, dropout)),
        mock.patch.dict(operator._dispatch_cache, clear=True),
    ):
        yield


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
