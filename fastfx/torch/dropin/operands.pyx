"""The operands of a traced call: turning them into a node's arguments, and finding their tracer.

Proxies, scalars, built-in containers and weights are handled here. Other tensors, modules, named
tuples and the rest go to the tracer's own `create_arg`.
"""

import torch
from torch.fx import proxy as upstream
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree

from cpython.object cimport Py_TYPE

from fastfx.torch.dropin.members cimport buffer_name, parameter_name
from fastfx.torch.dropin.originals cimport Original, original, overrides, version_tag

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except -1
    void Py_LeaveRecursiveCall() noexcept

cdef enum Kind:
    OTHER, SCALAR, PROXY, TUPLE, LIST, DICT, SLICE

cdef Original BASE = original("torch.fx.proxy:TracerBase.create_arg")
cdef Original TRACER = original("torch.fx._symbolic_trace:Tracer.create_arg")
cdef Original MAKE_FX = original("torch.fx.experimental.proxy_tensor:PythonKeyTracer.create_arg")

cdef dict KINDS = {
    **dict.fromkeys((int, float, bool, complex, str, type(None), type(...)), SCALAR),
    **dict.fromkeys((torch.dtype, torch.device, torch.memory_format, torch.layout), SCALAR),
    torch._ops.OpOverload: SCALAR,
    upstream.Proxy: PROXY,
    upstream.Attribute: PROXY,
    tuple: TUPLE,
    list: LIST,
    immutable_list: LIST,
    dict: DICT,
    immutable_dict: DICT,
    slice: SLICE,
}
cdef tuple WEIGHT_TYPES = (torch.nn.Parameter, torch.Tensor)
cdef dict HANDLERS = upstream._create_arg_bypass
cdef dict stock_handlers = {}
cdef unsigned int plain_class_tag = 0


def learn_handlers():
    """Note which entries of torch's table of converters by type are still torch's own."""
    stock_handlers.update(
        (cls, handler)
        for cls, handler in HANDLERS.items()
        if getattr(handler, "__globals__", None) is vars(upstream)
    )


cdef inline Kind kind_of(value) except *:
    cls = type(value)
    kind = KINDS.get(cls)
    if kind is None or HANDLERS.get(cls) is not stock_handlers.get(cls):
        return OTHER
    return <Kind><int>kind


cdef bint records_whole_stack(tracer) except -1:
    """Such a stack names PyTorch's own frames, which therefore have to be there."""
    return tracer.record_stack_traces and not tracer._record_forward_stack_traces_only


cdef bint is_plain(tracer) except -1:
    """Whether every `create_arg` that a call would pass through is one of those below."""
    global plain_class_tag
    if plain_class_tag == 0 or plain_class_tag != version_tag(Py_TYPE(tracer)):
        if not isinstance(tracer, upstream.TracerBase):
            return False
        for cls in type(tracer).__mro__:
            method = cls.__dict__.get("create_arg")
            if not (
                method is None
                or method is BASE.replacement
                or method is TRACER.replacement
                or method is MAKE_FX.replacement
            ):
                return False
        plain_class_tag = version_tag(Py_TYPE(tracer))
    return not overrides(tracer, "create_arg") and not records_whole_stack(tracer)


cdef bint has_string_keys(mapping) except -1:
    for key in mapping:
        if type(key) is not str:
            return False
    return True


cdef Kind convertible_kind(value) except *:
    cdef Kind kind = kind_of(value)
    return OTHER if kind == DICT and not has_string_keys(value) else kind


cdef convert(tracer, value):
    cdef Kind kind = convertible_kind(value)
    if kind == SCALAR:
        return value
    if kind == PROXY:
        return value.node
    if kind == OTHER:
        return tracer.create_arg(value)
    Py_EnterRecursiveCall(" while tracing an argument")
    try:
        if kind == DICT:
            return {key: convert(tracer, item) for key, item in value.items()}
        if kind == SLICE:
            start, stop = convert(tracer, value.start), convert(tracer, value.stop)
            return slice(start, stop, convert(tracer, value.step))
        items = [convert(tracer, item) for item in value]
        return tuple(items) if kind == TUPLE else items
    finally:
        Py_LeaveRecursiveCall()


cdef create_arg(Original stock, tracer, value):
    if convertible_kind(value) != OTHER and is_plain(tracer):
        return convert(tracer, value)
    if stock is not BASE and type(value) in WEIGHT_TYPES and is_plain(tracer):
        if isinstance(value, torch.nn.Parameter):
            name = parameter_name(tracer.root, value)
        else:
            name = buffer_name(tracer.root, value)
        if name is not None:
            return tracer.create_node("get_attr", name, (), {})
    return stock.hand_over()(tracer, value)


def base_create_arg(self, a):
    return create_arg(BASE, self, a)


def tracer_create_arg(self, a):
    return create_arg(TRACER, self, a)


def make_fx_create_arg(self, a):
    return create_arg(MAKE_FX, self, a)


cdef enum:
    DEEPEST_SEARCH = 16


cdef bint collect_tracers(proxy_class, value, list tracers, int depth) except -1:
    """Add the tracers of the proxies in `value`. False if it takes pytree to look inside it."""
    cdef Kind kind = kind_of(value)
    if kind == TUPLE or kind == LIST or kind == DICT:
        if depth > DEEPEST_SEARCH:
            return False
        for item in value.values() if kind == DICT else value:
            if not collect_tracers(proxy_class, item, tracers, depth + 1):
                return False
        return True
    if isinstance(value, tuple) or type(value) in _pytree.SUPPORTED_NODES:
        return False
    if kind != SCALAR and isinstance(value, proxy_class):
        tracers.append(value.tracer)
    return True


cdef sole_tracer(proxy_class, args, kwargs):
    """The tracer of the proxies among a call's operands; None unless there plainly is just one."""
    cdef list tracers = []
    if not (
        collect_tracers(proxy_class, args, tracers, 0)
        and collect_tracers(proxy_class, kwargs, tracers, 0)
        and tracers
    ):
        return None
    for tracer in tracers:
        if tracer is not tracers[0]:
            return None
    return tracers[0]
