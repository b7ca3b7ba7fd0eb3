"""GraphModule.recompile, less the call to `compile()`, which is most of its cost."""

import sys
from types import CodeType, FunctionType

from torch.fx import graph_module as upstream
from torch.fx.experimental import _config as config
from torch.fx.graph import _PyTreeCodeGen

from fastfx.torch.fx import known
from fastfx.torch.fx.codegen import python_code
from fastfx.torch.fx.forward import PendingForward

from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef Original RECOMPILE = original("torch.fx.graph_module:GraphModule.recompile")
cdef Original FROM_SOURCE = original("torch.fx.graph_module:_forward_from_src")
cdef Original FROM_SOURCE_IN_DYNAMO = original(
    "torch._dynamo.convert_frame:fx_forward_from_src_skip_result"
)
cdef Original WRAP_MODULE = original("torch._dynamo.variables.builder:VariableBuilder.wrap_module")
cdef Guard PLAIN_COMPILER = Guard(
    "torch.fx.graph_module:_method_from_src", "torch.fx.graph_module:_exec_with_source"
)
cdef Guard PLAIN_MODULE = Guard(
    "torch.fx.graph_module:GraphModule.recompile",
    "torch.fx.graph_module:GraphModule._recompile_submodules",
)


def recompile(self):
    if config.enrich_profiler_metadata:
        return RECOMPILE.hand_over()(self)
    keep_specs(self)
    code = self._graph.python_code(root_module="self", record_func=False)
    adopt(self, code)
    self._recompile_submodules()
    type(self).__call__ = new_call()
    return code


def refresh(module):
    """Do what `module.recompile()` does, at fastfx's speed, whether or not it is installed."""
    is_plain = known.recompile.holds() and PLAIN_MODULE.holds(module)
    if config.enrich_profiler_metadata or not is_plain:
        module.recompile()
        return
    keep_specs(module)
    adopt(module, python_code(module._graph, "self"))
    for child in module.children():
        if isinstance(child, upstream.GraphModule):
            refresh(child)
    type(module).__call__ = new_call()


def wrap_module(self, value):
    """Compile a pending `forward` before Dynamo, which runs no descriptors, reads its class."""
    if isinstance(value, upstream.GraphModule):
        _ = type(value).forward
    return WRAP_MODULE.function(self, value)


cdef keep_specs(module):
    codegen = module._graph._codegen
    if isinstance(codegen, _PyTreeCodeGen):
        module._in_spec = codegen.pytree_info.in_spec
        module._out_spec = codegen.pytree_info.out_spec


cdef adopt(module, code):
    """Make generated code the module's own."""
    module._code = code.src
    module._lineno_map = code._lineno_map
    module._prologue_start = code._prologue_start
    cls = type(module)
    cls.forward = new_forward(module, code.globals, getattr(module._graph, "_co_fields", {}))
    own = vars(cls)
    if "_wrapped_call" not in own:
        cls._wrapped_call = upstream._WrappedCall(cls, cls.__call__ if "__call__" in own else None)


cdef new_forward(module, scope, place):
    source = module._code
    from_source = upstream._forward_from_src
    underlying, prepare = from_source, None
    if is_dynamos(from_source):
        dynamo = sys.modules[FROM_SOURCE_IN_DYNAMO.module]
        underlying, prepare = dynamo.original_forward_from_src, dynamo.skip_code
    if (
        underlying is FROM_SOURCE.function
        and PLAIN_COMPILER.functions_hold()
        and can_wait(source)
        and type(scope) is dict
    ):
        # The name is taken now, so that files are numbered as they would have been.
        filename = upstream._loader.cache(source, scope, place)
        return PendingForward(type(module), source, filename, scope.copy(), prepare)
    FROM_SOURCE.hand_over()
    return from_source(source, scope, place)


cdef bint is_dynamos(from_source) except -1:
    """Tell whether this is Dynamo's wrapper, which marks generated code as not for tracing."""
    return (
        from_source is not FROM_SOURCE.function
        and known.dynamo.holds()
        and from_source is FROM_SOURCE_IN_DYNAMO.function
    )


cdef bint can_wait(source) except -1:
    """Tell whether compiling some source can be put off.

    Statements above the function, such as calls to `fx.wrap`, have effects that are due now.
    """
    return type(source) is str and source[:256].lstrip().startswith("def forward(")


cdef new_call():
    """A new copy of the `__call__` that PyTorch's `recompile` defines."""
    for constant in RECOMPILE.function.__code__.co_consts:
        if isinstance(constant, CodeType) and constant.co_name == "call_wrapped":
            call = FunctionType(constant, vars(upstream))
            # Before Python 3.11 the code object does not know its qualified name.
            call.__qualname__ = f"{RECOMPILE.function.__qualname__}.<locals>.call_wrapped"
            call.__annotations__ = dict.fromkeys(("self", "args", "kwargs", "return"), "Any")
            return call
