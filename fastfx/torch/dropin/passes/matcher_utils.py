"""`SubgraphMatcher.match`, which `replace_pattern` and the quantizers search with."""

import logging
from typing import Any

from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.passes.utils import matcher_utils as upstream

from fastfx.analysis.users import Users
from fastfx.errors import GraphError
from fastfx.torch.dropin.passes.matching import Matcher, body_of, is_contained, is_convex
from fastfx.torch.upstream.originals import Guard, original

_CLASS = "torch.fx.passes.utils.matcher_utils:SubgraphMatcher"
_MATCH = original(f"{_CLASS}.match")
_PLAIN = Guard(
    f"{_CLASS}._is_contained",
    f"{_CLASS}._match_literals",
    f"{_CLASS}._match_nodes",
    f"{_CLASS}._nodes_are_equal",
    f"{_CLASS}._remove_overlapping_matches",
    "torch.fx.passes.utils.fuser_utils:validate_partition",
)


class _TorchMatcher(Matcher):
    def __init__(self, owner: upstream.SubgraphMatcher, name_part: str) -> None:
        super().__init__(Node, not owner.match_placeholder, owner.ignore_literals, name_part)
        self.owner = owner

    def attributes_match(self, wanted: Node, node: Node) -> bool:
        return self.owner._match_attributes(wanted, node)

    def align(self, wanted: Node, node: Node) -> tuple[list[Any], list[Any]] | None:
        if wanted.op != "call_function" or not isinstance(wanted.target, OpOverload):
            return None
        parameters = wanted.target._schema.arguments
        return _spelled_out(wanted, parameters), _spelled_out(node, parameters)


def _spelled_out(node: Node, parameters: list[Any]) -> list[Any]:
    """Return what a call gives each parameter: by keyword, by position or by default."""
    given = {
        parameter.name: value
        for parameter, value in zip(parameters, node.args, strict=False)
        if not parameter.kwarg_only
    }
    given.update(node.kwargs)
    return [given.get(parameter.name, parameter.default_value) for parameter in parameters]


def match(self: Any, graph: Graph, node_name_match: str = "") -> list[upstream.InternalMatch]:
    name_part = node_name_match or ""
    if (
        not isinstance(graph, Graph)
        or type(name_part) is not str
        or not _PLAIN.holds(self)
        or upstream.logger.isEnabledFor(logging.INFO)
    ):
        return _MATCH(self, graph, node_name_match)

    results = set(self.pattern_returning_nodes)
    matches = []
    for bound in _TorchMatcher(self, name_part).matches([*self.pattern_anchors], [*graph.nodes]):
        inputs = [bound[node] for node in self.pattern_placeholder_nodes]
        outputs = [bound[node] for node in self.pattern_returning_nodes]
        if is_contained(bound, results):
            matches.append(upstream.InternalMatch(self.pattern_anchors, bound, inputs, outputs))
    # PyTorch drops the matches that would make a cycle only along with those that overlap.
    if not (matches and self.remove_overlapping_matches):
        return matches
    separate = _separable(graph, matches)
    return _MATCH(self, graph, node_name_match) if separate is None else separate


def _separable(
    graph: Graph, matches: list[upstream.InternalMatch]
) -> list[upstream.InternalMatch] | None:
    """The matches that could each become one node, first come first served.

    None if an edge leads out of the graph.
    """
    try:
        users = Users(graph)
    except GraphError:
        return None
    if not users.closed:
        return None
    claimed: set[Node] = set()
    kept = []
    for each in matches:
        body = body_of(each.nodes_map)
        if claimed.isdisjoint(body) and is_convex(users, body):
            claimed.update(body)
            kept.append(each)
    return kept
