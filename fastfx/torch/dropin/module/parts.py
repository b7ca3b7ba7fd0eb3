"""GraphModule: taking its attributes, and compiling its source when `forward` is first wanted."""

from fastfx.torch.fx import known
from fastfx.torch.upstream.part import Part, Patch


def _apply(patch: Patch) -> None:
    from torch.fx import GraphModule

    from fastfx.torch.fx import recompile

    patch.method(GraphModule, "recompile", recompile.recompile)


def _apply_attributes(patch: Patch) -> None:
    from torch.fx import graph_module

    from fastfx.torch.dropin.module import attributes

    patch.function(graph_module._copy_attr, attributes.copy_attribute)


def _apply_under_dynamo(patch: Patch) -> None:
    from torch._dynamo.variables.builder import VariableBuilder

    from fastfx.torch.fx import recompile

    patch.method(VariableBuilder, "wrap_module", recompile.wrap_module)


MODULE = Part("module", known.RECOMPILE, _apply, wrappable=known.WRAPPED_BY_DYNAMO)
UNDER_DYNAMO = Part("module under dynamo", known.DYNAMO, _apply_under_dynamo, needs=["module"])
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
