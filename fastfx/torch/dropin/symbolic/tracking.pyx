"""Tell make_fx's tracer how each symbolic size was computed.

Inside an operator it gets a thunk, which is seldom forced. Elsewhere it gets a graph node at once.
Nine in ten of those are dead, but each uses up a name, so none can be left out.
"""

from functools import partial
from types import BuiltinFunctionType

import torch
from torch._library import utils as library
from torch.fx import Proxy
from torch.fx import node as fx_node
from torch.fx.experimental import proxy_tensor as upstream
from torch.utils._thunk import Thunk

from fastfx.torch.dropin.symbolic.nodes cimport current_term, wrap
from fastfx.torch.upstream.logs cimport is_debugging
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef Original IS_ACCESSOR = original("torch.fx.experimental.symbolic_shapes:is_accessor_node")
cdef Original IS_IMPURE = original("torch.fx.node:Node.is_impure")
cdef Guard PURITY = Guard("torch._library.utils:is_impure")
cdef Guard MODE = Guard(
    "torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode.__sym_dispatch__"
)
cdef object LOG = upstream.log
cdef object PROXY = torch._C._TorchDispatchModeKey.PROXY
cdef object count_modes = torch._C._len_torch_dispatch_stack
cdef object find_mode = torch._C._get_dispatch_mode
cdef list PRE_DISPATCH_MODES = (
    torch._ops.mode_stack_state_for_pre_dispatch()._ModeStackStateForPreDispatch__infra_modes
)
cdef tuple STOCK_TRACERS = (upstream.PythonKeyTracer, upstream._ModuleStackTracer)
cdef object allocate = object.__new__


cdef object tracing_mode():
    """The proxy mode that is tracing, before or after autograd, or None."""
    mode = PRE_DISPATCH_MODES[0]
    return find_mode(PROXY) if mode is None and count_modes() else mode


cdef bint can_track(mode) except -1:
    return MODE.holds(mode) and not is_debugging(LOG)


cdef track(tracer, function, left, right, node):
    result = wrap(node)
    cdef dict thunks = tracer.symnode_tracker.sym_node_dict
    thunk = allocate(Thunk)
    thunk.f = thunk.r = None
    if tracer.enable_thunkify:
        thunk.f = partial(upstream._compute_proxy, tracer, function, (left, right), result)
    else:
        a, b = argument_for(left, thunks), argument_for(right, thunks)
        if a is None or b is None or type(tracer) not in STOCK_TRACERS:
            with upstream.disable_proxy_modes_tracing():
                upstream._sym_register(tracer, function, (left, right), result)
            return
        call = tracer.create_node("call_function", function, (a, b), {})
        thunk.r = Proxy(call, tracer)
        call.meta["val"] = result
    if current_term(node, node.shape_env).is_symbol:
        upstream.set_proxy_slot(result, tracer, thunk)  # which also notes where the symbol is
    else:
        thunks[node] = thunk


cdef object argument_for(value, dict thunks):
    """A constant, or the graph node of a symbolic value, or None if it has none so far."""
    if isinstance(value, int):
        return value
    thunk = thunks.get(value.node)
    return thunk.r.node if type(thunk) is Thunk and thunk.f is None else None


# make_fx asks two questions about each node before it removes the dead ones.


def is_impure(self, impure_random=True):
    target = self.target
    if type(target) is BuiltinFunctionType and self.op == "call_function" and PURITY.holds(self):
        return target in library._RANDOM_FUNCTIONS or target in fx_node._side_effectful_functions
    return IS_IMPURE.function(self, impure_random)


def is_accessor_node(node):
    if type(node.target) is BuiltinFunctionType:
        return False
    return IS_ACCESSOR.function(node)
