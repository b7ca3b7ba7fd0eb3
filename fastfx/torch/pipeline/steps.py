"""The one order of steps in which every entry point folds a PyTorch graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fastfx.ir.graph import Graph
from fastfx.ir.node import Node
from fastfx.passes import eliminate_common_subexpressions, eliminate_dead_code
from fastfx.passes.constant_folding import find_constants
from fastfx.passes.fold.plan import FoldPlan
from fastfx.passes.report import FoldReport
from fastfx.torch.dialect.dialect import TorchDialect, name_of
from fastfx.torch.pipeline.advice import advised
from fastfx.torch.pipeline.bodies import FoldedBody
from fastfx.torch.pipeline.nested import InlinedCalls
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.rewriting import RuleStep
from fastfx.torch.pipeline.working import WorkingGraph
from fastfx.torch.rules.control_flow import control_flow_in, separate_operands
from fastfx.torch.rules.language import TorchLanguage

_MAX_ROUNDS = 16


@dataclass(frozen=True)
class FoldResult:
    """A folded graph, before an entry point gives it a module or a program.

    Attributes:
        graph: What still runs on each call. It reads each constant with a `get_attr`.
        constants: The values, by those targets.
        bodies: The nested graphs that were folded inside, by the node that must lead to each.
        plan: The engine's account. Its nodes are those of `work.graph`, in `work.dialect`.
    """

    graph: Graph
    constants: dict[str, Any]
    bodies: dict[Node, FoldedBody]
    report: FoldReport
    plan: FoldPlan
    work: WorkingGraph
    calls: InlinedCalls

    @property
    def root(self) -> Any:
        """What holds the graph's other attributes: a copy, if rules have replaced any."""
        return self.work.dialect.root


def fold_graph(
    graph: Any,
    dialect: TorchDialect,
    options: FoldOptions,
    *,
    inline: bool = True,
    names: Callable[[Sequence[Any]], list[str]] | None = None,
    declined: Mapping[str, str] = MappingProxyType({}),
    **settings: Any,
) -> FoldResult:
    """Rewrite and fold a torch.fx or fastfx graph, which is left unchanged.

    Args:
        inline: Whether to fold inside nested graphs too.
        names: Gives a target for each constant, in place of the dialect's choice.
        declined: Why some nodes must stay, by the names that an earlier fold's report gave them.
        settings: Further arguments of `FoldPlan`, such as `keep_sources` and `progress`.
    """
    unfoldable: dict[str, str] = {}
    while True:
        work = WorkingGraph(graph, copy.copy(dialect), options)
        rules = _rewrite(work, unfoldable, weights_change=settings.get("keep_sources", False))
        calls = InlinedCalls(work, enabled=inline)
        if rules:
            calls.rewrite_inside(rules, _separate_operands)
        plan = _evaluate(work, declined, settings)
        report = _report(work, plan, declined)
        # A merge of weights that did not fold only adds work, so start again without it.
        failed = rules.unfolded_merges(report) if rules else {}
        if failed.keys() <= unfoldable.keys():
            break
        unfoldable = failed | unfoldable
    targets = names(plan.values) if names else work.dialect.unused_names(len(plan.values))
    remaining = plan.remaining_graph(targets)
    bodies = calls.restore(remaining, plan.report.stored)
    constants = dict(zip(targets, plan.values, strict=True))
    report = rules.report(report) if rules else report
    return FoldResult(remaining, constants, bodies, report, plan, work, calls)


def merge_subexpressions(work: WorkingGraph) -> bool:
    """Eliminate common subexpressions. This is a step for `FoldOptions.rewrites`."""
    dialect = work.dialect
    return bool(eliminate_common_subexpressions(work.graph, pure=dialect.pure, dialect=dialect))


def remove_dead_code(work: WorkingGraph) -> bool:
    """Eliminate dead code. This is a step for `FoldOptions.rewrites`."""
    return bool(eliminate_dead_code(work.graph, pure=work.dialect.pure, dialect=work.dialect))


def _rewrite(
    work: WorkingGraph, unfoldable: Mapping[str, str], *, weights_change: bool
) -> RuleStep | None:
    """Run the rules and rewrites to a fixed point or a bound. Return the rules' step, if any."""
    rules, steps = None, work.options.rewrites
    if work.options.rules:
        rules = RuleStep(work, weights_change=weights_change, unfoldable=unfoldable)
        steps = (rules, *steps)
    if steps:
        work.make_editable()
        for _ in range(_MAX_ROUNDS):
            changes = [step(work) for step in steps]
            if not any(changes):
                break
        _separate_operands(work)
    return rules


def _separate_operands(work: WorkingGraph) -> None:
    if control_flow_in(work.graph):
        separate_operands(TorchLanguage(work.dialect, work.graph))


def _evaluate(
    work: WorkingGraph, declined: Mapping[str, str], settings: dict[str, Any]
) -> FoldPlan:
    """Find and compute the constants."""
    graph, dialect = work.graph, work.dialect
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if any(node.args != (False,) for node in switches):
        dialect.trainable = False

    def skip(node: Any) -> bool:
        # Later nodes' metadata refers to the size that such a node finds in its data.
        defines_size = dialect.lifted is not None and "unbacked_bindings" in node.meta
        return defines_size or node.name in declined or work.keeps(node)

    return find_constants(
        graph,
        dialect,
        skip=skip if dialect.lifted is not None or declined or work.options.skip else None,
        pure=dialect.pure,
        size_limit=work.options.size_limit,
        constant_inputs=dialect.constant_inputs(),
        costs=dialect.costs(),
        **settings,
    )


def _report(work: WorkingGraph, plan: FoldPlan, declined: Mapping[str, str]) -> FoldReport:
    """Return the plan's report, with advice, and with the reasons that concern lifted weights."""
    left = {name: declined.get(name, why) for name, why in plan.report.left.items()}
    lifted = work.dialect.lifted
    for node in work.graph.nodes if lifted is not None else ():
        if node in (lifted or ()) and node.users:
            if reason := work.dialect.input_obstacle(node):
                left[node.name] = reason
        elif node.name in left and "unbacked_bindings" in node.meta:
            left[node.name] = "the graph's symbolic sizes refer to its result"
    blames_a_write = any("changed in place" in why for why in left.values())
    norms = {n.name for n in work.graph.nodes if _is_batch_norm(n, work)} if blames_a_write else ()
    return replace(plan.report, left={name: advised(why, norms) for name, why in left.items()})


def _is_batch_norm(node: Any, work: WorkingGraph) -> bool:
    if node.op == "call_module":
        return isinstance(work.dialect.attribute(node.target), _BatchNorm)
    return node.op == "call_function" and "batch_norm" in name_of(node.target)
