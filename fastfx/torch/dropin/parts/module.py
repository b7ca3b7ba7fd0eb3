"""GraphModule: taking its attributes, and compiling its source when `forward` is first wanted."""

from fastfx.torch.dropin.part import Part, Patch


def _apply(patch: Patch) -> None:
    from torch.fx import GraphModule

    from fastfx.torch.dropin import module

    patch.method(GraphModule, "recompile", module.recompile)


def _apply_attributes(patch: Patch) -> None:
    from torch.fx import graph_module

    from fastfx.torch.dropin import attributes

    patch.function(graph_module._copy_attr, attributes.copy_attribute)


def _apply_under_dynamo(patch: Patch) -> None:
    from torch._dynamo.variables.builder import VariableBuilder

    from fastfx.torch.dropin import module

    patch.method(VariableBuilder, "wrap_module", module.wrap_module)


MODULE = Part(
    "module",
    {
        "torch.fx.graph_module": [
            "GraphModule.recompile",
            "GraphModule._recompile_submodules",
            "_EvalCacheLoader",
            "_exec_with_source",
            "_forward_from_src",
            "_method_from_src",
        ]
    },
    _apply,
    wrappable=["torch.fx.graph_module:_forward_from_src"],
)
UNDER_DYNAMO = Part(
    "module under dynamo",
    {
        "torch._dynamo.convert_frame": ["fx_forward_from_src_skip_result"],
        "torch._dynamo.variables.builder": ["VariableBuilder.wrap_module"],
    },
    _apply_under_dynamo,
    needs=["module"],
)
ATTRIBUTES = Part(
    "attributes",
    {
        "torch.fx.graph_module": ["_copy_attr"],
        "torch.nn.modules.module": [
            *("Module.__getattr__", "Module.__setattr__"),
            *("Module.register_parameter", "Module.register_buffer"),
        ],
    },
    _apply_attributes,
)
PARTS = [MODULE, UNDER_DYNAMO, ATTRIBUTES]
