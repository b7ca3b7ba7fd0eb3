"""The entry points that take a model of any framework, and hand it to that one's dialect."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from fastfx.ir.module import GraphModule
from fastfx.numpy import folding as numpy_folding
from fastfx.passes.fold.plan import SIZE_LIMIT
from fastfx.passes.subject import uses_torch
from fastfx.rewrite import Rewriter, Rule


def fold_constants(
    model: Any,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
    trust_versions: bool = False,
) -> Any:
    """Return a module that computes the model's constant part once, and always agrees with it.

    The model is left unchanged, and shares its weights with the result. When they change, the
    constants follow. The result has the per-call `.graph`, and a `.report`.

    Args:
        model: An nn.Module, a torch.fx or fastfx GraphModule, or an ExportedProgram.
        skip: Nodes for which this returns true are not folded.
        pure: Functions of your own that have no side effects, and so may be folded.
        size_limit: The bytes that a constant may take beyond the weights it is computed from.
        trust_versions: Take a PyTorch weight to be unchanged while its version counter is, and
            never read it to check. Writes through `.data`, NumPy or an address then go unseen.
    """
    if not _is_torch(model, "fold_constants"):
        return numpy_folding.fold_constants(model, skip=skip, pure=pure, size_limit=size_limit)
    from fastfx.torch.folding import fold_constants as fold_torch

    return fold_torch(
        model, skip=skip, pure=pure, size_limit=size_limit, trust_versions=trust_versions
    )


def freeze(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> Any:
    """Return a plain module for deployment, with constants baked in and unused weights dropped.

    An ExportedProgram gives an ExportedProgram. The model is left unchanged. The last three
    arguments are those of `fold_constants`, but size is judged net of the weights that are dropped.

    Args:
        model: An nn.Module, a torch.fx or fastfx GraphModule, or an ExportedProgram.
        example_inputs: The positional arguments of a call. With them, a plain module is captured
            by `torch.export`, and the result checks that each call is like this one.
        example_kwargs: That call's keyword arguments.
        dynamic_shapes: The sizes that may vary, as `torch.export.export` takes them.
    """
    if not _is_torch(model, "freeze"):
        return numpy_folding.freeze(model, skip=skip, pure=pure, size_limit=size_limit)
    from fastfx.torch.freezing import freeze as freeze_torch

    return freeze_torch(
        model,
        example_inputs,
        example_kwargs,
        dynamic_shapes=dynamic_shapes,
        skip=skip,
        pure=pure,
        size_limit=size_limit,
    )


def simplify(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    exact: bool = False,
    rules: Iterable[Rule] = (),
    skip_rules: Collection[str] = (),
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> Any:
    """Return what `freeze` would, after merging weights and removing calls that change nothing.

    The results are equal up to rounding. The model and the other arguments are those of `freeze`.

    Args:
        exact: Use only the rules that keep every bit.
        rules: Rewrite rules of your own, which come before the built-in ones.
        skip_rules: The names of built-in rules not to use.
    """
    options: dict[str, Any] = {"skip": skip, "pure": pure, "size_limit": size_limit}
    if not _is_torch(model, "simplify"):
        return numpy_folding.simplify(model, Rewriter(rules, exact=exact), **options)
    from fastfx.torch.freezing import freeze as freeze_torch
    from fastfx.torch.simplifying import simplify_options

    options |= simplify_options(exact=exact, rules=rules, skip_rules=skip_rules)
    return freeze_torch(
        model, example_inputs, example_kwargs, dynamic_shapes=dynamic_shapes, **options
    )


def _is_torch(model: Any, caller: str) -> bool:
    if isinstance(model, numpy_folding.FoldedModule):
        return False
    if isinstance(model, GraphModule):
        return uses_torch(model.graph, model)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        return True
    kind = f"{type(model).__module__}.{type(model).__qualname__}"
    raise TypeError(
        f"{caller} takes an nn.Module, a GraphModule or an ExportedProgram, not a {kind}; "
        "wrap a graph in a GraphModule, and use fastfx.onnx for ONNX models"
    )
