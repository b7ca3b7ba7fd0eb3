"""What make_fx's tracers add to each new node."""

from types import BuiltinFunctionType

from torch._ops import OpOverload
from torch.fx.experimental import proxy_tensor as upstream

from fastfx.torch.dropin.modes.operators cimport OperatorTraits, traits_of
from fastfx.torch.dropin.tracing.operands cimport records_whole_stack
from fastfx.torch.upstream.originals cimport Original, original

cdef str MODULE = "torch.fx.experimental.proxy_tensor:"
cdef Original CREATE_NODE = original(MODULE + "PythonKeyTracer.create_node")
cdef Original CREATE_IN_MODULE = original(MODULE + "_ModuleStackTracer.create_node")
cdef object PythonKeyTracer = upstream.PythonKeyTracer
cdef object ModuleStackTracer = upstream._ModuleStackTracer


def create_node(self, kind, target, args, kwargs, name=None, type_expr=None):
    if kind != "placeholder" and not (kind == "call_function" and has_free_layout(target)):
        reason = "not an ATen operator"
    elif records_whole_stack(self):
        reason = "whole stacks are recorded"
    else:
        node = super(PythonKeyTracer, self).create_node(kind, target, args, kwargs, name, type_expr)
        if node.op == "placeholder":
            node.meta.pop("stack_trace", None)
        return node
    return CREATE_NODE.because(reason)(self, kind, target, args, kwargs, name, type_expr)


cdef bint has_free_layout(target) except -1:
    """Whether Inductor may choose the strides of a target's inputs, so that none are saved."""
    if type(target) is not OpOverload:
        return type(target) is BuiltinFunctionType
    cdef OperatorTraits traits = traits_of(target)
    return traits.is_builtin and not traits.has_layout_tag


def create_node_in_module(self, *args, **kwargs):
    if records_whole_stack(self):
        return CREATE_IN_MODULE.because("whole stacks are recorded")(self, *args, **kwargs)
    node = super(ModuleStackTracer, self).create_node(*args, **kwargs)
    op, meta = node.op, node.meta
    if op == "placeholder" or op == "output":
        return node
    stack = meta.get("nn_module_stack")
    if stack is None:
        stack = meta["nn_module_stack"] = self.module_stack.copy()
    for key, (path, cls) in stack.items():
        if isinstance(cls, type):
            stack[key] = (path, f"{cls.__module__}.{cls.__qualname__}")
    function = self.torch_fn_metadata
    if op == "call_function" and function is not None and "torch_fn" not in meta:
        name, count = function.__name__, self.torch_fn_counts[function]
        meta["torch_fn"] = (f"{name}_{count}", f"{function.__class__.__name__}.{name}")
    return node
