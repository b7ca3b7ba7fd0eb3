"""ProxyTorchDispatchMode's handler: record an operator as a node, run it, and track its results.

Operators on constants, and those whose result is data, go to PyTorch's `proxy_call`.
"""

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import traceback as context
from torch.fx.experimental import proxy_tensor as upstream
from torch.utils._python_dispatch import autograd_would_have_decomposed

cimport cython

from fastfx.torch.dropin.fake.cache cimport answer_directly
from fastfx.torch.dropin.fake.handlers cimport DEEPEST_ARGUMENT, count_call, handle, is_literal
from fastfx.torch.dropin.modes.operators cimport OperatorTraits, traits_of
from fastfx.torch.dropin.modes.results cimport track_result, tracked
from fastfx.torch.dropin.tracing.operands cimport records_whole_stack
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str MODULE = "torch.fx.experimental.proxy_tensor:"
cdef Original DISPATCH = original(MODULE + "ProxyTorchDispatchMode.__torch_dispatch__")
cdef Guard PLAIN_CALL = Guard(
    MODULE + "proxy_call",
    MODULE + "set_original_aten_op",
    MODULE + "maybe_handle_decomp",
    MODULE + "get_proxy_slot",
)

cdef object aten = torch.ops.aten, DEVICE = torch.ops.prim.device.default
cdef object Parameter = torch.nn.Parameter, Device = torch.device
cdef object ORIGINAL_ATEN = upstream.ORIGINAL_ATEN
cdef object compiles_on_one_rank = getattr(upstream, "_coor_enabled", bool)
cdef frozenset SPECIAL_OPERATORS = frozenset([
    id(func)
    for func in (
        aten.size.default,
        aten.stride.default,
        aten.storage_offset.default,
        aten.is_nonzero.default,
        aten.lift_fresh.default,
        aten.lift_fresh_copy.default,
    )
])


@cython.final
cdef class Operands:
    """The leaves of a call's arguments. `find` changes nothing, and `to_proxies` may add nodes."""

    cdef object tracer
    cdef list tensors
    cdef list entries  # of the tracker, one for each tensor; None where it is not tracked
    cdef Py_ssize_t converted
    cdef bint has_constant, has_variable
    cdef str obstacle

    cdef bint find(self, values, int depth) except -1:
        for value in values:
            cls = type(value)
            if cls is FakeTensor or cls is Tensor or cls is Parameter:
                entry = tracked(self.tracer, value)
                self.tensors.append(value)
                self.entries.append(entry)
                if entry is not None and entry.constant is None:
                    self.has_variable = True
                elif entry is not None:
                    self.has_constant = True
            elif is_literal(cls) or (cls is Device and not compiles_on_one_rank()):
                pass
            elif (cls is list or cls is tuple) and depth < DEEPEST_ARGUMENT:
                if not self.find(value, depth + 1):
                    return False
            elif cls is SymInt or cls is SymFloat or cls is SymBool:
                self.has_variable = True
            else:
                self.obstacle = f"an argument of type {cls.__name__}"
                return False
        return True

    cdef to_proxies(self, value):
        cls = type(value)
        if cls is FakeTensor or cls is Tensor or cls is Parameter:
            entry = self.entries[self.converted]
            self.converted += 1
            return value if entry is None else entry.proxy
        if cls is list or cls is tuple:
            items = [self.to_proxies(item) for item in value]
            return items if cls is list else tuple(items)
        if cls is SymInt or cls is SymFloat or cls is SymBool:
            return upstream.fetch_sym_proxy(self.tracer)(value)
        return value


def torch_dispatch(self, func, types, args=(), kwargs=None):
    return handle(dispatch, DISPATCH, self, func, types, args, kwargs)


cdef dispatch(mode, func, types, tuple args, object kwargs):
    cdef Operands operands = Operands.__new__(Operands)
    cdef OperatorTraits traits = traits_of(func)
    operands.tracer, operands.tensors, operands.entries = mode.tracer, [], []
    reason = None if func is DEVICE else obstacle(traits, operands, args, kwargs)
    if reason is not None:
        return DISPATCH.because(reason)(mode, func, types, args, dict(kwargs))
    count_call("ProxyTorchDispatchMode.__torch_dispatch__")
    token = None
    if context.should_preserve_node_meta and ORIGINAL_ATEN.get() is None:
        token = ORIGINAL_ATEN.set(func)
        context.current_meta["original_aten"] = func
    try:
        if func is DEVICE:
            return call(func, args, kwargs)
        result = decompose(mode, traits, operands, args, kwargs)
        return trace(mode, traits, operands, args, kwargs) if result is NotImplemented else result
    finally:
        if token is not None:
            ORIGINAL_ATEN.reset(token)
            context.current_meta["original_aten"] = None


cdef str obstacle(OperatorTraits traits, Operands operands, tuple args, dict kwargs):
    if not PLAIN_CALL.functions_hold() or records_whole_stack(operands.tracer):
        return "tracing is patched, or records whole stacks"
    if traits.is_data_dependent or id(traits.func) in SPECIAL_OPERATORS:
        return traits.name
    if not (operands.find(args, 0) and operands.find(kwargs.values(), 0)):
        return operands.obstacle
    return "constant arguments" if operands.has_constant and not operands.has_variable else None


cdef decompose(mode, OperatorTraits traits, Operands operands, tuple args, dict kwargs):
    """Trace an operator's decomposition in its place, or return NotImplemented."""
    func, table = traits.func, mode.decomposition_table
    if table and func in table:
        result = upstream.maybe_handle_decomp(mode, func, args, dict(kwargs))
        if result is not NotImplemented:
            mark_barrier(mode, func)
            return result
    if (
        not mode.pre_dispatch
        and traits.is_composite()
        and autograd_would_have_decomposed(func, operands.tensors)
    ):
        with mode:
            return func.decompose(*args, **kwargs)
    return NotImplemented


cdef trace(mode, OperatorTraits traits, Operands operands, tuple args, dict kwargs):
    func, tracer = traits.func, operands.tracer
    proxy_args = operands.to_proxies(args)
    proxy_kwargs = {name: operands.to_proxies(value) for name, value in kwargs.items()}
    name = tracer.graph._target_to_str(traits.packet_name)
    proxy = tracer.create_proxy("call_function", func, proxy_args, proxy_kwargs, name=name)
    was_lazy, tracer.enable_thunkify = tracer.enable_thunkify, True
    try:
        result = call(func, args, kwargs)
    finally:
        tracer.enable_thunkify = was_lazy
    track_result(tracer, result, proxy)
    mark_barrier(mode, func)
    return result


cdef inline call(func, tuple args, dict kwargs):
    result = answer_directly(func, args, kwargs)
    return func(*args, **kwargs) if result is NotImplemented else result


cdef inline mark_barrier(mode, func):
    if mode.emulate_precision_casts:
        upstream._maybe_record_pointwise_barrier(func, mode)
