"""`freeze`: a model for deployment, with its constants baked in and unused weights dropped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.export import ExportedProgram

from fastfx.passes.fold.plan import SIZE_LIMIT
from fastfx.torch.folding import unfolded
from fastfx.torch.pipeline.frozen import freeze_graph
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.programs import freeze_program
from fastfx.torch.snapshot import capture_for_freezing


def freeze(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
    **rewriting: Any,
) -> Any:
    """Return a plain GraphModule, or an ExportedProgram for one, that has its own weights."""
    options = FoldOptions(skip, pure, size_limit, **rewriting)
    if isinstance(model, ExportedProgram):
        return freeze_program(model, options, copy_weights=True)
    module = capture_for_freezing(
        unfolded(model), example_inputs, example_kwargs, dynamic_shapes, exact=options.keeps_bits
    )
    return freeze_graph(module.graph, module, options, model=module)
