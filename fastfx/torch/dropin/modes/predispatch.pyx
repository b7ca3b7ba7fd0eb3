"""The way from the dispatcher to a mode that traces above autograd, as export's does."""

import torch
from torch import SymInt, _ops
from torch._subclasses.fake_tensor import FakeTensor

cimport cython

from fastfx.torch.dropin.fake.handlers cimport is_literal
from fastfx.torch.dropin.fake.keys cimport pre_dispatch_modes
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef Original GET_DISPATCH = original("torch._ops:OpOverload._get_dispatch")
cdef Guard PLAIN_HANDLER = Guard("torch._library.utils:handle_dispatch_mode")

cdef object C = torch._C, PRE_DISPATCH = C.DispatchKey.PreDispatch, PYTHON = C.DispatchKey.Python
cdef object PRE_DISPATCH_VALUE = PRE_DISPATCH.value


def get_dispatch(self, key):
    if key.value == PRE_DISPATCH_VALUE and proxy_mode_alone() is not None:
        if not C._dispatch_tls_is_dispatch_key_excluded(PYTHON):
            return PreDispatchCall(self)
    # This is the dispatcher's own cache being filled, once for each operator and key.
    return GET_DISPATCH.function(self, key)


cdef proxy_mode_alone():
    proxy_mode, functional_mode = pre_dispatch_modes()
    schema_mode = _ops._mode_stack_state_for_pre_dispatch._schema_check_mode
    return proxy_mode if functional_mode is None and schema_mode is None else None


@cython.final
cdef class PreDispatchCall:
    """Calls the proxy mode for one operator, with the mode taken off its stack meanwhile."""

    cdef object func

    def __cinit__(self, func):
        self.func = func

    def __call__(self, *args, **kwargs):
        cdef list types = []
        mode = proxy_mode_alone()
        if mode is None or not PLAIN_HANDLER.functions_hold():
            handler = GET_DISPATCH.because("the modes have changed")(self.func, PRE_DISPATCH)
            return handler(*args, **kwargs)
        pre_dispatch_modes()[0] = None
        C._dispatch_tls_set_dispatch_key_included(PRE_DISPATCH, False)
        try:
            if find_types(args, types):
                return mode.__torch_dispatch__(self.func, types, args, kwargs)
            return torch._library.utils.handle_dispatch_mode(mode, self.func, *args, **kwargs)
        finally:
            if any(pre_dispatch_modes()):
                _ops._set_mode_pre_dispatch(mode)
            else:
                pre_dispatch_modes()[0] = mode
                C._dispatch_tls_set_dispatch_key_included(PRE_DISPATCH, True)


cdef bint find_types(values, list types) except -1:
    """Collect the type of each fake tensor. False if something else may be a tensor subclass."""
    for value in values:
        for leaf in value if type(value) is list else (value,):
            if type(leaf) is FakeTensor:
                types.append(FakeTensor)
            elif not is_literal(type(leaf)) and type(leaf) is not SymInt:
                return False
    return True
