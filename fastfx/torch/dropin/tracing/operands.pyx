"""The operands of a traced call: turning them into a node's arguments, and finding their tracer.

Proxies, scalars, built-in containers and weights are handled here. Other tensors, modules, named
tuples and the rest go to the tracer's own `create_arg`.
"""

import torch
from torch.fx import proxy as upstream
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree

from cpython.object cimport Py_TYPE

from fastfx.torch.dropin.tracing.members cimport buffer_name, parameter_name
from fastfx.torch.upstream.originals cimport (
    REMEMBERED_CLASSES,
    Original,
    original,
    overrides,
    version_tag,
)

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except -1
    void Py_LeaveRecursiveCall() noexcept

cdef enum Kind:
    OTHER, SCALAR, PROXY, TUPLE, LIST, DICT, SLICE

# Who converts the items of a container.
cdef enum Conversion:
    STOCK  # this module, since the tracer overrides nothing
    OVERRIDDEN  # the tracer's own `create_arg`, which calls torch's through `super()`
    UNKNOWN  # PyTorch's code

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
cdef unsigned int remembered_tags[REMEMBERED_CLASSES]
cdef Conversion remembered_conversions[REMEMBERED_CLASSES]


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
    """Whether a tracer records PyTorch's own frames too, which therefore have to be there."""
    return tracer.record_stack_traces and not tracer._record_forward_stack_traces_only


cdef Conversion conversion_of(tracer) except *:
    if records_whole_stack(tracer):
        return UNKNOWN
    cdef unsigned int tag = version_tag(Py_TYPE(tracer))
    cdef Conversion conversion
    if tag != 0 and remembered_tags[tag % REMEMBERED_CLASSES] == tag:
        conversion = remembered_conversions[tag % REMEMBERED_CLASSES]
    else:
        conversion = conversion_of_class(type(tracer))
        tag = version_tag(Py_TYPE(tracer))
        remembered_tags[tag % REMEMBERED_CLASSES] = tag
        remembered_conversions[tag % REMEMBERED_CLASSES] = conversion
    return OVERRIDDEN if conversion == STOCK and overrides(tracer, "create_arg") else conversion


cdef Conversion conversion_of_class(tracer_class) except *:
    cdef Conversion conversion = STOCK
    cdef bint reached_torch = False
    for cls in tracer_class.__mro__:
        method = cls.__dict__.get("create_arg")
        if method is None:
            continue
        if method in (BASE.replacement, TRACER.replacement, MAKE_FX.replacement):
            reached_torch = True
        elif reached_torch:
            return UNKNOWN
        else:
            conversion = OVERRIDDEN
    return conversion if reached_torch else UNKNOWN


cdef bint has_string_keys(mapping) except -1:
    for key in mapping:
        if type(key) is not str:
            return False
    return True


cdef Kind convertible_kind(value) except *:
    cdef Kind kind = kind_of(value)
    return OTHER if kind == DICT and not has_string_keys(value) else kind


cdef inline convert_item(tracer, value, Conversion conversion):
    cdef Kind kind = convertible_kind(value) if conversion == STOCK else OTHER
    return tracer.create_arg(value) if kind == OTHER else convert(tracer, value, kind, conversion)


cdef convert(tracer, value, Kind kind, Conversion conversion):
    if kind == SCALAR:
        return value
    if kind == PROXY:
        return value.node
    Py_EnterRecursiveCall(" while tracing an argument")
    try:
        if kind == DICT:
            return {key: convert_item(tracer, item, conversion) for key, item in value.items()}
        parts = (value.start, value.stop, value.step) if kind == SLICE else value
        items = [convert_item(tracer, item, conversion) for item in parts]
        return tuple(items) if kind == TUPLE else slice(*items) if kind == SLICE else items
    finally:
        Py_LeaveRecursiveCall()


cdef create_arg(Original stock, tracer, value):
    cdef Conversion conversion = (
        conversion_of(tracer) if isinstance(tracer, upstream.TracerBase) else UNKNOWN
    )
    if conversion == UNKNOWN:
        return stock.because("an unusual tracer")(tracer, value)
    cdef Kind kind = convertible_kind(value)
    if kind != OTHER:
        return convert(tracer, value, kind, conversion)
    if stock is not BASE and type(value) in WEIGHT_TYPES:
        if isinstance(value, torch.nn.Parameter):
            name = parameter_name(tracer.root, value)
        else:
            name = buffer_name(tracer.root, value)
        if name is not None:
            return tracer.create_node("get_attr", name, (), {})
    return stock.because(f"an argument of type {type(value).__name__}")(tracer, value)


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
