"""Compiled code generation for torch.fx graphs, byte for byte PyTorch's."""

from fastfx.ir.code.codegen cimport generate
from fastfx.ir.layout cimport host_of_graph
from fastfx.torch.upstream.originals cimport Guard, Original, original

import os

from torch import fx

from fastfx.torch.fx import known
from fastfx.torch.fx.conventions import ExactConventions

cdef Original PYTHON_CODE = original("torch.fx.graph:Graph.python_code")
cdef Guard GRAPH = Guard("torch.fx.graph:Graph._python_code", "torch.fx.graph:Graph.nodes")
cdef Guard NODE = Guard("torch.fx.node:Node.__repr__")
cdef Guard PUBLIC = Guard("torch.fx.graph:Graph.python_code")
cdef Guard CODEGEN = Guard(
    "torch.fx.graph:CodeGen._gen_python_code",
    "torch.fx.graph:CodeGen._call_method_with_signature_check",
    "torch.fx.graph:_format_target",
)
cdef object CONVENTIONS = ExactConventions()


cdef object plain_code(graph, root_module, commentary):
    """Return None if PyTorch should generate this graph's code."""
    if not (
        type(root_module) is str
        and host_of_graph(graph) is not None
        and GRAPH.holds(graph)
        and NODE.holds_for_class_of(graph._root)
        and type(graph._codegen).__module__ == fx.graph.__name__
        and CODEGEN.holds(graph._codegen)
        and os.environ.get("FX_GRAPH_SHOW_META") != "1"
    ):
        return None
    try:
        fields = generate(graph, graph._codegen, root_module, CONVENTIONS, commentary)
        return fx.graph.PythonCode(*fields)
    except Exception:
        return None  # something rare, or an error that is PyTorch's to raise


def graph_python_code(
    self, root_module, *, verbose=False, include_stride=False, include_device=False, colored=False,
    expanded_def=False, record_func=False, additional_meta=None,
):
    reason = "a rare option"
    if not (colored or record_func or additional_meta or expanded_def and not verbose):
        reason = "a custom code generator, a rare constant or an error"
        commentary = None
        if verbose:
            from fastfx.torch.fx.commentary import Commentary  # it imports torch.fx.passes

            commentary = Commentary(include_stride, include_device, expanded_def)
        code = plain_code(self, root_module, commentary)
        if code is not None:
            return code
    return PYTHON_CODE.because(reason)(
        self, root_module, verbose=verbose, include_stride=include_stride,
        include_device=include_device, colored=colored, expanded_def=expanded_def,
        record_func=record_func, additional_meta=additional_meta,
    )


def python_code(graph, root_module):
    """Generate a graph's code at compiled speed, even while the switch is off."""
    is_known = known.codegen.holds() and PUBLIC.holds(graph)
    code = plain_code(graph, root_module, None) if is_known else None
    return graph.python_code(root_module) if code is None else code
