"""The functions that each run one whole job, and during which full collections are put off."""

import sys
from functools import partial
from operator import attrgetter
from typing import Any

from fastfx.torch.upstream.originals import Original, original
from fastfx.torch.upstream.part import Part, Patch

_JOBS = {
    "export": {
        "torch.export._trace": ["_export"],
        "torch.export.exported_program": [
            "ExportedProgram.run_decompositions",
            "ExportedProgram.module",
        ],
    },
    "onnx export": {"torch.onnx._internal.exporter._core": ["export"]},
    "compile": {"torch._dynamo.convert_frame": ["_compile"]},
    "executorch": {
        "executorch.exir.program._program": ["_gen_edge_manager_for_partitioners"],
        "executorch.exir.backend.backend_api": ["to_backend"],
    },
}


def _apply(functions: dict[str, list[str]], patch: Patch) -> None:
    from fastfx.torch.dropin.collector.deferral import job

    def run(record: Original, /, *args: Any, **kwargs: Any) -> Any:
        with job:
            return record.function(*args, **kwargs)

    for module, names in functions.items():
        for name in names:
            function = attrgetter(name)(sys.modules[module])
            patch.function(function, partial(run, original(f"{module}:{name}")))


PARTS = [
    Part(f"collector in {name}", functions, partial(_apply, functions))
    for name, functions in _JOBS.items()
]
