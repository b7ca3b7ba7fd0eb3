"""The functions of `torch.utils._pytree` that tracing calls for every operator."""

from typing import Any

from fastfx.torch.upstream.part import Part, Patch

_READS = ["tree_flatten", "tree_leaves", "arg_tree_leaves", "tree_is_leaf"]
# These call the user's functions, or build the user's objects, so they are not run twice.
_CALLS = [
    *("tree_unflatten", "tree_map", "tree_map_", "tree_map_only", "tree_map_only_"),
    *("tree_any", "tree_all", "tree_any_only", "tree_all_only"),
]


def _structure(result: Any) -> Any:
    """Leaves are left out, since a registered type may make new ones each time."""
    if isinstance(result, tuple):
        leaves, spec = result
        return _structure(leaves), spec.num_nodes, spec.num_leaves, spec.type
    return list(map(type, result)) if isinstance(result, list) else result


def _apply(patch: Patch) -> None:
    from torch.utils import _pytree

    from fastfx.torch.dropin.pytree import walks

    for name in _READS + _CALLS:
        view = _structure if name in _READS else None
        patch.function(getattr(_pytree, name), getattr(walks, name), compare_by=view, traced=True)
    patch.function(_pytree.TreeSpec.unflatten, walks.unflatten, traced=True)


PARTS = [
    Part(
        "pytree",
        {
            "torch.utils._pytree": [
                *_READS,
                *_CALLS,
                *("tree_iter", "map_only", "_get_node_type", "is_namedtuple_class", "NodeDef"),
                *("TreeSpec.__init__", "TreeSpec.__post_init__", "TreeSpec.is_leaf"),
                *("TreeSpec.unflatten", "_tuple_flatten", "_tuple_unflatten"),
                *("_list_flatten", "_list_unflatten", "_dict_flatten", "_dict_unflatten"),
            ]
        },
        _apply,
        needs=["dynamo inlining"],
    )
]
