"""What the compiled `__torch_dispatch__` of the fake, proxy and functional modes have in common."""

import torch
from torch._dynamo import eval_frame
from torch._library.simple_registry import singleton as registry
from torch._ops import OpOverload
from torch.utils._stats import simple_call_counter

from fastfx.torch.upstream.originals cimport Original

cdef object set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
cdef object is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
cdef dict DYNAMO = vars(eval_frame)
cdef frozenset LITERALS = frozenset(
    (int, float, bool, complex, str, type(None), torch.dtype, torch.layout, torch.memory_format)
)
cdef dict NO_KEYWORDS = {}
cdef bint verifying = False


def set_verifying(bint verify):
    """Choose whether the fast paths that build on fake tensors also run PyTorch's code."""
    global verifying
    verifying = verify


cdef bint is_verifying() noexcept:
    return verifying


cdef handle(Handler handler, Original stock, mode, func, types, args, kwargs):
    """Run a mode's handler with Dynamo off, as PyTorch's wrapper does, or hand the call over.

    `kwargs` reaches the handler as a dict that it must neither change nor keep.
    """
    if type(func) is not OpOverload or type(args) is not tuple:
        reason = "not an OpOverload"
    elif kwargs and type(kwargs) is not dict:
        reason = "keywords in no plain dict"
    elif in_function_mode():
        reason = "under a torch function mode"
    elif DYNAMO["_stance"].stance == "eager_on_recompile":
        reason = "a stance that keeps Dynamo on"
    else:
        callback = set_eval_frame(None)
        try:
            return handler(mode, func, types, <tuple>args, kwargs or NO_KEYWORDS)
        finally:
            if callback is not None:
                set_eval_frame(callback)
    return stock.because(reason)(mode, func, types, args, {} if kwargs is None else kwargs)


cdef count_call(str handler):
    """Count a handler's call where PyTorch's benchmarks look for it."""
    simple_call_counter[handler] = simple_call_counter.get(handler, 0) + 1


cdef bint is_literal(cls) except -1:
    """Whether arguments of a type are plain values, which no mode looks into or converts."""
    return cls in LITERALS


cdef bint in_function_mode() except -1:
    """Whether a torch function mode is active. It sees each read of a tensor's size or dtype."""
    return is_function_mode_enabled()


cdef bint has_dispatch_rule(func) except -1:
    """Whether an operator has its own handler for some mode, which C++ would call instead."""
    if func.python_key_table:
        return True
    entry = registry._data.get(func._name)
    return entry is not None and len(entry.torch_dispatch_rules._data) != 0
