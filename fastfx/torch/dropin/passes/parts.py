"""The passes that torch.fx ships: partitioning, fusing, splitting, sorting and matching."""

import sys

from fastfx.torch.upstream.part import Part, Patch
from fastfx.torch.upstream.recognition import recognise


def _apply_partitioner(patch: Patch) -> None:
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner, _DependencyViewer

    from fastfx.torch.dropin.passes import partitioner

    patch.method(_DependencyViewer, "__init__", partitioner.view_dependencies)
    patch.method(CapabilityBasedPartitioner, "propose_partitions", partitioner.propose_partitions)


def _apply_fuser(patch: Patch) -> None:
    from torch.fx.passes.utils.fuser_utils import fuse_by_partitions

    from fastfx.torch.dropin.passes import fuser_utils

    patch.function(fuse_by_partitions, fuser_utils.fuse_by_partitions)


def _apply_splitter(patch: Patch) -> None:
    from fastfx.torch.dropin.passes import split_module

    # From 2.16 the public function is a shell around a private one, which export calls too.
    name = "_split_module" if patch.release >= (2, 16) else "split_module"
    upstream = sys.modules["torch.fx.passes.split_module"]
    patch.function(getattr(upstream, name), split_module.stand_in_for(name))


def _apply_sorting(patch: Patch) -> None:
    from torch.fx.passes.tools_common import legalize_graph, stable_topological_sort

    from fastfx.torch.dropin.passes import tools_common

    patch.function(legalize_graph, tools_common.legalize_graph)
    patch.function(stable_topological_sort, tools_common.stable_topological_sort)


def _apply_matcher(patch: Patch) -> None:
    from torch.fx.passes.utils.fuser_utils import validate_partition
    from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

    from fastfx.torch.dropin.passes import matcher_utils

    # PyTorch imports this one in the middle of the first match, which is too late to wait for.
    recognise([f"{validate_partition.__module__}:validate_partition"])
    patch.method(SubgraphMatcher, "match", matcher_utils.match)


PARTS = [
    Part(
        "partitioner",
        {
            "torch.fx.passes.infra.partitioner": [
                "Partition",
                "_DependencyViewer",
                "CapabilityBasedPartitioner._is_node_supported",
                "CapabilityBasedPartitioner.propose_partitions",
            ]
        },
        _apply_partitioner,
    ),
    Part(
        "fuser",
        {
            "torch.fx.passes.utils.fuser_utils": [
                "erase_nodes",
                "fuse_as_graphmodule",
                "fuse_by_partitions",
                "topo_sort",
                "validate_partition",
            ]
        },
        _apply_fuser,
    ),
    Part(
        "splitter",
        {
            "torch.fx.passes.split_module": [
                "Partition",
                "_get_attr_from_qualname",
                "_is_read_in_partition",
                "_split_module",
                "split_module",
            ]
        },
        _apply_splitter,
    ),
    Part(
        "sorting",
        {"torch.fx.passes.tools_common": ["legalize_graph", "stable_topological_sort"]},
        _apply_sorting,
    ),
    Part(
        "matcher",
        {
            "torch.fx.passes.utils.matcher_utils": [
                "InternalMatch",
                "SubgraphMatcher._is_contained",
                "SubgraphMatcher._match_literals",
                "SubgraphMatcher._match_nodes",
                "SubgraphMatcher._nodes_are_equal",
                "SubgraphMatcher._remove_overlapping_matches",
                "SubgraphMatcher.match",
            ],
        },
        _apply_matcher,
    ),
]
