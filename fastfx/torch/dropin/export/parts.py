"""The verifier, and the copying of weights' metadata, which before 2.16 is quadratic."""

from types import SimpleNamespace
from typing import Any

from fastfx.torch.upstream.originals import original
from fastfx.torch.upstream.part import Part, Patch

_POPULATE = original("torch._export.utils:_populate_param_buffer_metadata_to_new_gm")


def _populate_metadata(metadata: Any, module: Any, signature: Any) -> None:
    """A signature builds these tables anew each time that they are read."""
    tables = SimpleNamespace(
        inputs_to_parameters=signature.inputs_to_parameters,
        inputs_to_buffers=signature.inputs_to_buffers,
    )
    _POPULATE.function(metadata, module, tables)


def _apply(patch: Patch) -> None:
    from torch._export import utils
    from torch._export.verifier import Verifier

    from fastfx.torch.dropin.export import verifier

    patch.method(Verifier, "_check_graph_module", verifier.check_graph_module)
    patch.function(utils._populate_param_buffer_metadata_to_new_gm, _populate_metadata)


PARTS = [
    Part(
        "verifier",
        {
            "torch._export.verifier": [
                *("Verifier._check_graph_module", "Verifier.check_valid_op", "_check_val")
            ],
            "torch._export.utils": ["_populate_param_buffer_metadata_to_new_gm"],
        },
        _apply,
    )
]
