"""The way from a call on a proxy to a new node, and the metadata that the node is given."""

import copy
import logging
from collections import OrderedDict
from types import SimpleNamespace

import torch
from torch.fx import proxy as upstream
from torch.fx import traceback as context

from fastfx.torch.dropin.tracing.members cimport buffer_name, parameter_name
from fastfx.torch.dropin.tracing.operands cimport records_whole_stack, sole_tracer
from fastfx.torch.dropin.tracing.stacks cimport forward_stack_trace
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef Original CREATE_NODE = original("torch.fx.proxy:TracerBase.create_node")
cdef Original CREATE_PROXY = original("torch.fx.proxy:TracerBase.create_proxy")
cdef Original TORCH_FUNCTION = original("torch.fx.proxy:Proxy.__torch_function__")
cdef Original GETATTR = original("torch.fx._symbolic_trace:Tracer.getattr")
cdef Original IS_METHOD = original("torch.overrides:is_tensor_method_or_property")
cdef Guard PLAIN_PROXIES = Guard("torch.fx.proxy:TracerBase.create_proxy")
cdef Guard PLAIN_FILTER = Guard("torch.fx.proxy:TracerBase._filter_traceback_frames")

cdef tuple RARE_CALLEES = (torch._C.ScriptMethod, torch._ops.HigherOrderOperator)
# Lets PyTorch's `create_proxy` reject arguments that have been converted already.
cdef object NO_CONVERSION = SimpleNamespace(create_arg=lambda value: value)


def torch_function(cls, orig_method, types, args=None, kwargs=None):
    args, kwargs = args or (), kwargs or {}
    tracer = None if isinstance(orig_method, RARE_CALLEES) else sole_tracer(cls, args, kwargs)
    if not isinstance(tracer, upstream.TracerBase) or needs_frames(tracer):
        return TORCH_FUNCTION.hand_over().__func__(cls, orig_method, types, args, kwargs)
    if is_tensor_method(orig_method):
        return tracer.create_proxy("call_method", orig_method.__name__, args, kwargs)
    name = tracer.graph._target_to_str(orig_method.__name__)
    return tracer.create_proxy("call_function", orig_method, args, kwargs, name=name)


cdef bint is_tensor_method(callee) except -1:
    ask = torch.overrides.is_tensor_method_or_property
    # The wrapper saves and restores the warning filters, which costs more than making a node.
    return (ask.__wrapped__ if ask is IS_METHOD.function else ask)(callee)


def module_attribute(self, attr, attr_val, parameter_proxy_cache):
    if isinstance(attr_val, torch.nn.Parameter):
        name = parameter_name(self.root, attr_val)
    elif self.proxy_buffer_attributes and isinstance(attr_val, torch.Tensor):
        name = buffer_name(self.root, attr_val)
    else:
        return attr_val
    if name is None or self.param_shapes_constant or not PLAIN_PROXIES.holds(self):
        return GETATTR.hand_over()(self, attr, attr_val, parameter_proxy_cache)
    if name not in parameter_proxy_cache:
        parameter_proxy_cache[name] = self.create_proxy("get_attr", name, (), {})
    return parameter_proxy_cache[name]


def create_proxy(
    self, kind, target, args, kwargs, name=None, type_expr=None, proxy_factory_fn=None
):
    if needs_frames(self):
        return CREATE_PROXY.hand_over()(
            self, kind, target, args, kwargs, name, type_expr, proxy_factory_fn
        )
    args = self.create_arg(args)
    kwargs = self.create_arg(kwargs)
    if not isinstance(args, tuple) or not isinstance(kwargs, dict):
        return CREATE_PROXY.hand_over()(NO_CONVERSION, kind, target, args, kwargs)
    node = self.create_node(kind, target, args, kwargs, name, type_expr)
    return proxy_factory_fn(node) if proxy_factory_fn else self.proxy(node)


def create_node(self, kind, target, args, kwargs, name=None, type_expr=None):
    cdef bint preserving = context.should_preserve_node_meta
    if (
        needs_frames(self)
        or upstream.log.isEnabledFor(logging.DEBUG)
        or (preserving and upstream.annotation_log.isEnabledFor(logging.DEBUG))
    ):
        return CREATE_NODE.hand_over()(self, kind, target, args, kwargs, name, type_expr)
    if self.check_mutable_operations and kind == "call_function":
        upstream.check_for_mutable_operation(target, args, kwargs)
    node = self.graph.create_node(kind, target, args, kwargs, name, type_expr)
    scope = self.scope
    self.node_name_to_scope[node.name] = (scope.module_path, scope.module_type)
    if preserving:
        inherit_meta(node, context.get_current_meta())
    elif self.module_stack:
        node.meta["nn_module_stack"] = shallow_copy(self.module_stack)
    if self.record_stack_traces and not node.stack_trace:
        trace = forward_stack_trace()
        if trace is not None:
            node.stack_trace = trace
    return node


cdef bint needs_frames(tracer) except -1:
    """Whether the stack that the tracer records could show PyTorch's own frames."""
    return tracer.record_stack_traces and (
        records_whole_stack(tracer) or not PLAIN_FILTER.holds(tracer)
    )


cdef shallow_copy(value):
    """`copy.copy`, with short cuts for what metadata mostly is."""
    cls = type(value)
    if cls is tuple or cls is str or cls is int:
        return value
    if cls is dict or cls is list or (cls is OrderedDict and not value.__dict__):
        return value.copy()
    return copy.copy(value)


cdef inherit_meta(node, current):
    """Give a node the metadata of the node that is being retraced."""
    meta = node.meta
    stack = current.get("stack_trace")
    if stack:
        node.stack_trace = stack
        if context.GRADIENT_ACC_SPECIAL_STACK in stack:
            meta["is_gradient_acc"] = meta["autograd_backward"] = True
    for key in upstream._COPY_META_FIELDS:
        if key in current:
            meta[key] = shallow_copy(current[key])
    number = upstream._get_seq_nr(node.name)
    if number is not None:
        meta["seq_nr"] = number
    replayed = context.get_current_replay_node()
    if replayed is not None:
        meta["is_functional_regenerated"] = True
        for key in ("custom", "stack_trace"):
            if key in replayed.meta:
                meta[key] = replayed.meta[key]
    if current.get("autograd_backward"):
        meta["autograd_backward"] = True
