"""The PyTorch code that fast code generation and recompilation stand in for.

Folding uses both with the switch off, and the drop-in declares them as parts.
"""

from fastfx.torch.upstream.recognition import KnownCode

CODEGEN = {
    "torch.fx.graph": [
        *("Graph.python_code", "Graph._python_code", "Graph.nodes", "PythonCode"),
        *("CodeGen._gen_python_code", "CodeGen._call_method_with_signature_check"),
        *("_Namespace.create_name", "_format_target", "_origin_type_map", "_identity"),
        *("magic_methods", "reflectable_magic_methods", "inplace_methods"),
    ],
    "torch.fx.node": ["Node.__repr__", "_type_repr"],
}
RECOMPILE = {
    "torch.fx.graph_module": [
        *("GraphModule.recompile", "GraphModule._recompile_submodules", "_EvalCacheLoader"),
        *("_exec_with_source", "_forward_from_src", "_method_from_src"),
    ]
}
WRAPPED_BY_DYNAMO = ["torch.fx.graph_module:_forward_from_src"]
DYNAMO = {
    "torch._dynamo.convert_frame": ["fx_forward_from_src_skip_result"],
    "torch._dynamo.variables.builder": ["VariableBuilder.wrap_module"],
}

codegen = KnownCode(CODEGEN)
recompile = KnownCode(RECOMPILE, WRAPPED_BY_DYNAMO)
dynamo = KnownCode(DYNAMO)
