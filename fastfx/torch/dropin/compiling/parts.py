"""The hot spots of `torch.compile` that lie outside tracing."""

from typing import Any

from fastfx.torch.upstream.part import Part, Patch


def _apply_to_dynamo(patch: Patch) -> None:
    from torch._dynamo.output_graph import SubgraphTracer

    from fastfx.torch.dropin.compiling import proxies

    patch.method(SubgraphTracer, "_create_proxy", proxies.create_proxy)


def _apply_to_partitioner(patch: Patch) -> None:
    from fastfx.torch.dropin.compiling import partitioner

    partitioner.intercept(patch)


def _apply_to_patterns(patch: Patch) -> None:
    from torch._inductor.pattern_matcher import MultiOutputPattern, PatternExpr

    from fastfx.torch.dropin.compiling import patterns

    patterns.configure(patch.verify)
    patch.method(PatternExpr, "match", patterns.match)
    patch.method(MultiOutputPattern, "match", patterns.match_outputs)


def _apply_to_lowering(patch: Patch) -> None:
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
    from torch._inductor.lowering import get_promoted_dtype
    from torch._inductor.virtualized import Virtualized

    from fastfx.torch.dropin.compiling import lowering

    patch.method(DtypePropagationOpsHandler, "__init__", lowering.set_up_dtype_rules)
    patch.method(Virtualized, "_set_handler", lowering.set_handler)
    patch.function(get_promoted_dtype, lowering.promoted_dtype, compare_by=str)


def _apply_to_sets(patch: Patch) -> None:
    from torch.utils._ordered_set import OrderedSet

    from fastfx.torch.dropin.compiling import sets

    patch.function(OrderedSet.__or__, sets.union, compare_by=_elements, traced=True)
    patch.function(OrderedSet.__and__, sets.intersection, compare_by=_elements, traced=True)
    patch.function(OrderedSet.__sub__, sets.difference, compare_by=_elements, traced=True)


def _elements(result: Any) -> Any:
    return result if result is NotImplemented else list(result)


PARTS = [
    Part(
        "dynamo nodes",
        {
            "torch._dynamo.output_graph": [
                "SubgraphTracer._create_proxy",
                "SubgraphTracer._maybe_preserve_original_meta",
            ],
            "torch._dynamo.symbolic_convert": [
                "InstructionTranslatorBase.frame_summary",
                "InstructionTranslatorBase.is_co_filename_from_nn_modules",
            ],
        },
        _apply_to_dynamo,
    ),
    Part("min cut", {"torch._functorch.partitioners": [], "networkx": []}, _apply_to_partitioner),
    Part(
        "inductor patterns",
        {
            "torch._inductor.pattern_matcher": [
                "PatternExpr.match",
                "MultiOutputPattern.match",
                "MultiOutputPattern._match",
                "MatchContext.match",
                "_TargetArgsExpr._match",
                "_TargetExpr._match_fns",
            ]
        },
        _apply_to_patterns,
    ),
    Part(
        "inductor lowering",
        {
            "torch._inductor.dtype_propagation": ["DtypePropagationOpsHandler.__init__"],
            "torch._inductor.lowering": ["get_promoted_dtype"],
            "torch._inductor.virtualized": ["Virtualized._set_handler"],
        },
        _apply_to_lowering,
    ),
    Part(
        "ordered sets",
        {"torch.utils._ordered_set": [f"OrderedSet.__{name}__" for name in ("or", "and", "sub")]},
        _apply_to_sets,
        needs=["dynamo inlining"],
    ),
]
