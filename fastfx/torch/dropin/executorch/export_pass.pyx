"""What an `ExportPass` does for each node: describe it, run it, and add it to the new graph.

A lowering retraces the whole graph some thirty times in this way.
"""

from fastfx.torch.upstream.originals cimport Guard, Original, original

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_base import ProxyValue
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node, Proxy
from torch.fx.immutable_collections import immutable_dict, immutable_list

cdef str BASE = "executorch.exir.pass_base:_ExportPassBase"
cdef Original FX = original(f"{BASE}._fx")
cdef Original SET_METADATA = original(f"{BASE}.ExportTracer.set_metadata")
cdef Original CREATE_ARG = original("executorch.exir.pass_base:ExportPass.ExportTracer.create_arg")
cdef Original FORMAT_NODE = original("torch.fx.node:Node.format_node")
cdef Guard PLAIN_TRACER = Guard(CREATE_ARG.name)
cdef Guard PLAIN_NODE = Guard("torch.fx.node:Node._pretty_print_target")

cdef enum:
    MAX_DEPTH = 8

cdef frozenset SCALARS = frozenset([
    int, float, bool, str, type(None), torch.dtype, torch.layout, torch.memory_format,
])
cdef object UNUSUAL = object()
cdef dict target_names = {}  # by operator, which lives as long as the process anyway

# Returns what stands for a leaf that is no scalar, or UNUSUAL.
ctypedef object (*Conversion)(object leaf)


cdef object converted(value, Conversion convert, bint keeps_types, int depth):
    """Map the leaves of tuples, lists and dicts with string keys, or return UNUSUAL."""
    kind = type(value)
    if kind in SCALARS or kind is torch.device:
        return value
    cdef bint is_dict = kind is dict or kind is immutable_dict
    if not (is_dict or kind is tuple or kind is list or kind is immutable_list):
        return convert(value)
    if depth > MAX_DEPTH or is_dict and not all([type(key) is str for key in value]):
        return UNUSUAL
    cdef list items = []
    for item in value.values() if is_dict else value:
        item = converted(item, convert, keeps_types, depth + 1)
        if item is UNUSUAL:
            return UNUSUAL
        items.append(item)
    if is_dict:
        return (kind if keeps_types else dict)(zip(value, items))
    return kind(items) if kind is tuple or keeps_types and kind is not list else items


cdef object data_of(leaf):
    return leaf.data if type(leaf) is ProxyValue else UNUSUAL


cdef object proxy_of(leaf):
    is_traced = type(leaf) is ProxyValue and type(leaf.proxy_or_node) is Proxy
    return leaf.proxy_or_node if is_traced else UNUSUAL


cdef object node_of(leaf):
    return leaf.node if type(leaf) is Proxy else UNUSUAL


def add_call(self, kind, target, args, kwargs, meta):
    proxies = converted((args, kwargs), proxy_of, True, 0)
    if proxies is UNUSUAL:
        return FX.because("an unusual argument")(self, kind, target, args, kwargs, meta)
    values = converted((args, kwargs), data_of, True, 0)
    result = getattr(self.interpreter, kind)(target, *values)
    tracer, name = self.tracer, None
    if isinstance(target, OpOverload):
        name = tracer.graph._target_to_str(target.overloadpacket.__name__)
    proxy = tracer.create_proxy(kind, target, *proxies, name=name)
    proxy.node.meta.update(meta.data)
    tracer.set_metadata(proxy.node, result)
    return ProxyValue(result, proxy)


def create_arg(self, a):
    # A subclass that overrides this method is owed a call for each item.
    result = converted(a, node_of, False, 0) if PLAIN_TRACER.holds(self) else UNUSUAL
    return CREATE_ARG.because("an unusual argument")(self, a) if result is UNUSUAL else result


def set_metadata(self, node, value):
    if type(value) is not FakeTensor:
        return SET_METADATA.because("not one fake tensor")(self, node, value)
    node.meta["val"], node.meta["tensor_meta"] = value, None


cdef str spelled(value, int depth):
    """Return an argument as `format_node` shows it, or None if it is unusual."""
    kind = type(value)
    if kind in SCALARS:
        return str(value)
    if kind is Node:
        return None if hasattr(value, "_custom_fx_repr_fn") else f"%{value}"
    if depth > MAX_DEPTH or not (kind is tuple or kind is immutable_list or kind is immutable_dict):
        return None
    cdef list items = [
        spelled(item, depth + 1) for item in (value.values() if kind is immutable_dict else value)
    ]
    if None in items:
        return None
    if kind is immutable_dict:
        return "{" + ", ".join([f"{key}: {item}" for key, item in zip(value, items)]) + "}"
    text = ", ".join(items)
    return f"[{text}]" if kind is not tuple else f"({text},)" if len(items) == 1 else f"({text})"


def format_node(
    self, placeholder_names=None, maybe_return_typename=None, *, include_tensor_metadata=False
):
    target = self.target
    if (
        self.op == "call_function" and self.type is None and not include_tensor_metadata
        and (type(target) is EdgeOpOverload or type(target) is OpOverload)
        and PLAIN_NODE.holds(self)
    ):
        args, kwargs = spelled(self.args, 0), spelled(self.kwargs, 0)
        if args is not None and kwargs is not None:
            if target not in target_names:
                target_names[target] = self._pretty_print_target(target)
            return (
                f"%{self.name} : [num_users={len(self.users)}] = "
                f"call_function[target={target_names[target]}](args = {args}, kwargs = {kwargs})"
            )
    return FORMAT_NODE.because("not a plain call of an operator")(
        self, placeholder_names, maybe_return_typename,
        include_tensor_metadata=include_tensor_metadata,
    )
