"""The parts for ExecuTorch's own code."""

import sys

from fastfx.torch.upstream.part import Part, Patch

_PARTITIONER = "executorch.exir.backend.canonical_partitioners.group_partitioner"


def _apply_partitioner(patch: Patch) -> None:
    from fastfx.torch.dropin.executorch import partitioner

    upstream = sys.modules[_PARTITIONER]
    patch.method(upstream._DependencyViewer, "__init__", partitioner.view_dependencies)
    patch.method(
        upstream.GroupBasedPartitioner, "propose_partitions", partitioner.propose_partitions
    )


def _apply_export_pass(patch: Patch) -> None:
    from executorch.exir.pass_base import ExportPass, _ExportPassBase
    from torch.fx import Node

    from fastfx.torch.dropin.executorch import export_pass

    patch.method(_ExportPassBase, "_fx", export_pass.add_call)
    patch.method(_ExportPassBase.ExportTracer, "set_metadata", export_pass.set_metadata)
    patch.method(ExportPass.ExportTracer, "create_arg", export_pass.create_arg)
    patch.method(Node, "format_node", export_pass.format_node)


def _apply_validator(patch: Patch) -> None:
    from executorch.exir.verification.arg_validator import EdgeOpArgValidator

    from fastfx.torch.dropin.executorch import validator

    patch.method(EdgeOpArgValidator, "call_function", validator.call_function)


PARTS = [
    Part(
        "executorch passes",
        {
            "executorch.exir.pass_base": [
                *("ProxyValue", "_ExportPassBase._fx", "_ExportPassBase.ExportTracer.create_arg"),
                *(
                    "_ExportPassBase.ExportTracer.set_metadata",
                    "ExportPass.ExportTracer.create_arg",
                ),
            ],
            "torch.fx.node": ["Node.format_node", "Node._pretty_print_target", "_format_arg"],
        },
        _apply_export_pass,
        needs=["make_fx"],
    ),
    Part(
        "executorch verifier",
        {
            "executorch.exir.verification.arg_validator": ["EdgeOpArgValidator"],
            "executorch.exir.dialects.edge._ops": ["FunctionDtypeConstraint.validate"],
        },
        _apply_validator,
    ),
    Part(
        "executorch partitioner",
        {_PARTITIONER: ["_DependencyViewer", "GroupBasedPartitioner"]},
        _apply_partitioner,
    ),
]
