"""The torch function modes that make_fx and export put around every call on a tensor.

They nest in this order: the first notes the function for `meta["torch_fn"]`, the second records
changes of autograd's state, and the third rewrites a few calls for non-strict export.
"""

import sys
import types as python

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor as upstream

from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str MODULE = "torch.fx.experimental.proxy_tensor:"
cdef Original NOTE_CALL = original(MODULE + "TorchFunctionMetadataMode.__torch_function__")
cdef Original OVERRIDE = original(
    "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler._override"
)
cdef Guard PLAIN_NOTING = Guard(MODULE + "TorchFunctionMetadataMode.__torch_function__")
cdef Guard PLAIN_PRE_DISPATCH = Guard(MODULE + "PreDispatchTorchFunctionMode.__torch_function__")

cdef object C = torch._C, SIZE = torch.ops.aten.size.default, Parameter = torch.nn.Parameter
cdef object mode_count = C._len_torch_function_stack, mode_at = C._get_function_stack_at
cdef object pop_mode = C._pop_torch_function_stack, push_mode = C._push_on_torch_function_stack
cdef object MetadataMode = upstream.TorchFunctionMetadataMode
cdef object PreDispatchMode = upstream.PreDispatchTorchFunctionMode
cdef object ExportMode = None  # until export is imported
cdef object Function = python.FunctionType, Builtin = python.BuiltinFunctionType
cdef frozenset METHOD_TYPES = frozenset(
    (python.MethodDescriptorType, python.MethodWrapperType, python.WrapperDescriptorType)
)
cdef tuple MODULES_OF_OPERATORS = ("torch._tensor", "torch.functional", "torch.nn.functional")
cdef bint HAS_COLLECTIVES = torch.distributed.is_available()
cdef frozenset INDEX_PARTS = frozenset((int, type(None), type(...)))


def configure(export_mode):
    """Name the class of export's mode, or None to treat it as any other."""
    global ExportMode
    ExportMode = export_mode


def note_call(self, func, types, args, kwargs):
    """Note a call, and pass it straight to export's mode if the one in between would."""
    if not (mode_count() == 2 and is_operator(func) and func is not SIZE and are_plain(types)):
        return NOTE_CALL.function(self, func, types, args, kwargs)
    export_mode, between = mode_at(0), mode_at(1)
    if not (
        type(export_mode) is ExportMode
        and type(between) is PreDispatchMode
        and PLAIN_PRE_DISPATCH.holds(between)
    ):
        return NOTE_CALL.function(self, func, types, args, kwargs)
    tracer = self.tracer
    tracer.torch_fn_metadata = func
    counts = tracer.torch_fn_counts
    counts[func] = counts.get(func, 0) + 1
    pop_mode()
    pop_mode()
    try:
        return export_mode.__torch_function__(func, types, args, kwargs)
    finally:
        push_mode(export_mode)
        push_mode(between)


cdef bint is_operator(func) except -1:
    """Whether a function is one of torch's own on tensors, and none that a mode singles out."""
    cls = type(func)
    if cls in METHOD_TYPES or cls is OpOverload:
        return True
    if cls is Function:
        return func.__module__ in MODULES_OF_OPERATORS
    if cls is Builtin:
        return func not in upstream._side_effectful_need_to_be_preserved_pre_dispatch
    return False


cdef bint are_plain(types) except -1:
    for cls in types:
        if cls is not FakeTensor and cls is not Tensor and cls is not Parameter:
            return False
    return True


def override(self, func, args, kwargs):
    # PyTorch imports the collectives at the first call, which registers their operators.
    if "torch.distributed._functional_collectives" in sys.modules or not HAS_COLLECTIVES:
        if func is not torch.tensor and is_operator(func) and func.__name__ != "__getitem__":
            return func, args, kwargs
        if func is Tensor.__getitem__ and len(args) == 2 and is_static_index(args[1]):
            return func, args, kwargs
    return OVERRIDE.because("a call that may be rewritten")(self, func, args, kwargs)


cdef bint is_static_index(index) except -1:
    for item in index if type(index) is tuple else (index,):
        for part in (item.start, item.stop, item.step) if type(item) is slice else (item,):
            if type(part) not in INDEX_PARTS:
                return False
    return True


cdef bint has_only_tracing_modes(tracer) except -1:
    """Whether the active modes do nothing about a read of metadata but count it for this tracer."""
    cdef Py_ssize_t count = mode_count()
    for index in range(count):
        mode = mode_at(index)
        if index == count - 1:
            if not (type(mode) is MetadataMode and mode.tracer is tracer):
                return False
            return PLAIN_NOTING.holds(mode)
        if type(mode) is not ExportMode and type(mode) is not PreDispatchMode:
            return False
    return False


cdef bint counts_calls() except -1:
    """Whether an active mode may take note of a read of metadata. Export's own mode does not."""
    for index in range(mode_count()):
        if type(mode_at(index)) is not ExportMode:
            return True
    return False
