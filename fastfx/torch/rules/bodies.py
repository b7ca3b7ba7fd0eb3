"""Applying rules in the bodies of `cond`, `while_loop`, `map`, `scan` and `no_grad` regions.

A body is rewritten as a graph of its own, whose caller gets its results. It is copied first, since
other calls and other modules may share it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor, fx, nn

from fastfx.rewrite import Rewriter
from fastfx.rewrite.facts import survey
from fastfx.torch.dialect.dialect import COMPUTED, TorchDialect, runs_its_graph
from fastfx.torch.dialect.effects.modules import is_intercepted
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.convert import from_fx, to_fx
from fastfx.torch.fx.recompile import refresh
from fastfx.torch.rules import control_flow, layouts
from fastfx.torch.rules.language import TorchLanguage, sources_of
from fastfx.torch.rules.operators import name_of
from fastfx.torch.rules.rounding import reaches_step, rounds_operands
from fastfx.torch.rules.sizes import are_equal

#: Applies rules to a language's graph, and tells whether any was used.
Apply = Callable[[TorchLanguage], bool]


class _BodyDialect(TorchDialect):
    """The dialect of a body, some of whose placeholders are the weights of an outer graph."""

    def __init__(self, body: fx.GraphModule, outer: TorchDialect, weights: dict[Any, Any]) -> None:
        super().__init__(
            body, trainable=outer.trainable, lifted=None if outer.lifted is None else weights
        )
        self.pure, self._weights = outer.pure, weights

    def source(self, node: Any) -> Any:
        return self._weights[node] if node in self._weights else super().source(node)

    def constant_inputs(self) -> list[Any]:
        return [node for node in self._weights if not self.input_obstacle(node)]


class _BodyLanguage(TorchLanguage):
    """A body may not return its input, so dropout counts as the copy that PyTorch traces."""

    #: Whether the caller rounds or compares a result.
    rounds_results = False

    def returned_input(self, node: Any) -> Any:
        return None

    def is_copy(self, node: Any) -> bool:
        return "dropout" in name_of(node) or super().is_copy(node)


def replace_submodule(dialect: TorchDialect, target: str, module: nn.Module) -> None:
    """Set a submodule of a dialect's root, in place."""
    path, _, name = target.rpartition(".")
    setattr(dialect.attribute(path) if path else dialect.root, name, module)
    dialect.set_root(dialect.root)


@dataclass
class Bodies:
    """Rewrites the bodies that a graph calls, at any depth.

    Attributes:
        install: Puts a new body under a target of the outermost graph.
        hoists: Move the work on weights that rules add to the outermost graph, to be folded there.
        originals: Gets the user's own node for each node that is copied.
        skip, weights_change, unfoldable: As for `TorchLanguage`. A name starts with its body's.
    """

    install: Callable[[TorchDialect, str, nn.Module], None] = replace_submodule
    hoists: bool = False
    originals: dict[Any, Any] = field(default_factory=dict)
    skip: Callable[[Any], bool] | None = None
    weights_change: bool = False
    unfoldable: Mapping[str, str] = field(default_factory=dict)
    _prefixes: dict[Any, str] = field(default_factory=dict)

    def describe(self, node: Any) -> str:
        """Name a node for a report, as in `true_graph_0.add`."""
        return self._prefixes.get(node.graph, "") + str(node.name)

    def rewrite(self, language: TorchLanguage, apply: Apply, *, regions: bool = True) -> bool:
        """Apply rules in the bodies that a graph calls, and tell whether any was used."""
        graph = language.graph
        known: dict[Any, bool] = {}
        calls = control_flow.control_flow_in(graph) + regions * control_flow.regions_in(graph)
        calls = [call for call in calls if not (self.skip and self.skip(call))]
        if not calls:
            return False
        constant, under_mode = survey(graph, language)
        changed = False
        for call in (call for call in calls if call not in under_mode):
            weights = constant.intersection(call.all_input_nodes)
            bodies = control_flow.bodies_of(call, language)
            if bodies and all(_was_traced_for(call, body, language) for body in bodies.values()):
                is_rounded = reaches_step(call, language, known) or (
                    call.target in control_flow.LOOPS and rounds_operands(call, language)
                )
                changed |= self._rewrite_call(call, weights, is_rounded, language, apply)
        return changed

    def rewrite_all(self, language: TorchLanguage, rewriter: Rewriter) -> bool:
        """Apply a rewriter to a graph and its bodies, and tell whether it changed any."""
        return self._rewrite_graph(language, lambda each: rewriter.run(each.graph, each))

    def _rewrite_graph(self, language: TorchLanguage, apply: Apply) -> bool:
        if changed := apply(language) | self.rewrite(language, apply):
            control_flow.separate_operands(language)
        return changed

    def _rewrite_call(
        self, call: Any, weights: set[Any], is_rounded: bool, outer: TorchLanguage, apply: Apply
    ) -> bool:
        inner, added, changed = {}, {}, False
        for holder, body in control_flow.bodies_of(call, outer).items():
            language = inner[holder] = self._open(call, holder, body, weights, outer)
            language.rounds_results = is_rounded
            before = set(language.graph.nodes)
            with layouts.results_keep_strides(language.graph):
                changed |= self._rewrite_graph(language, apply)
            added[language] = [node for node in language.graph.nodes if node not in before]
        if not changed:
            return False
        if self.hoists and not call.kwargs:
            graphs = [language.graph for language in added]
            for language, nodes in added.items():
                _hoist(call, nodes, language, outer, graphs)
            _drop_unused_weights(call, weights, graphs)
        install = replace_submodule if outer.graph in self._prefixes else self.install
        for holder, language in inner.items():
            outer.merged |= {x: f"{holder.target}.{root}" for x, root in language.merged.items()}
            refresh(language.dialect.root)
            install(outer.dialect, _own_target(call, holder, outer.dialect), language.dialect.root)
        return True

    def _open(
        self, call: Any, holder: Any, body: fx.GraphModule, weights: set[Any], outer: TorchLanguage
    ) -> _BodyLanguage:
        """Return the language of a copy of one of a call's bodies."""
        graph = to_fx(from_fx(body.graph))
        copy = graph_module(body, graph, type(body).__name__)
        copy.training = body.training
        copy.meta.update(body.meta)
        for node, original in zip(graph.nodes, body.graph.nodes, strict=True):
            self.originals[node] = self.originals.get(original, original)
        lifted = {
            inside: outer.dialect.source(operand)
            for inside, operand in _invariants(call, graph).items()
            if operand in weights and outer.is_constant(operand)
        }
        prefix = self._prefixes[graph] = f"{self._prefixes.get(outer.graph, '')}{holder.target}."
        return _BodyLanguage(
            _BodyDialect(copy, outer.dialect, lifted),
            graph,
            skip=self.skip,
            weights_change=self.weights_change,
            unfoldable={
                name.removeprefix(prefix): why
                for name, why in self.unfoldable.items()
                if name.startswith(prefix)
            },
        )


def _was_traced_for(call: Any, body: fx.GraphModule, outer: TorchLanguage) -> bool:
    """Tell whether a body is only its graph, and has the types of this call's operands."""
    inputs, operands = body.graph.find_nodes(op="placeholder"), control_flow.operands_of(call)
    is_plain = type(body.graph._codegen) is fx.graph.CodeGen and runs_its_graph(body)
    if not is_plain or is_intercepted(body) or len(inputs) != len(operands):
        return False
    rows = call.args[-2] if call.target in control_flow.BY_ROWS else ()
    first_invariant = len(operands) - len(control_flow.invariants_of(call))
    for index, (node, operand) in enumerate(zip(inputs, operands, strict=True)):
        inside = node.meta.get("example_value", node.meta.get("val"))
        if isinstance(inside, Tensor):
            given = outer.type_of(operand) if type(operand) is type(call) else None
            is_row = first_invariant - len(rows) <= index < first_invariant
            if given is None or (given.dtype, given.device) != (inside.dtype, inside.device):
                return False
            if not are_equal(given.shape[is_row:], inside.shape):
                return False
    return True


def _invariants(call: Any, graph: fx.Graph) -> dict[Any, Any]:
    """Return the last placeholders of a body, each with the operand that it always gets."""
    inputs, operands = graph.find_nodes(op="placeholder"), control_flow.invariants_of(call)
    return dict(zip(inputs[len(inputs) - len(operands) :], operands, strict=True))


def _hoist(
    call: Any, added: list[Any], inner: TorchLanguage, outer: TorchLanguage, graphs: list[fx.Graph]
) -> None:
    """Compute the constants among some nodes of a body before its call, and pass them in.

    Each of the call's `graphs` gets the new placeholders.
    """
    graph = inner.graph
    constant = survey(graph, inner)[0].intersection(added)
    used = [node for node in added if node in constant and not constant.issuperset(node.users)]
    moving = [node for node in used if _can_move(node, inner)]
    sources = {source for node in moving for source in sources_of(node)}
    copies = _invariants(call, graph)
    copied = [node for node in graph.nodes if node in sources and node not in copies]
    with call.graph.inserting_before(call):
        for node in copied:
            if node.op == "get_attr":  # ExecuTorch keeps a body's scalars as its attributes.
                scalar = inner.constant(node)
                options = {"dtype": scalar.dtype, "device": scalar.device}
                copies[node] = outer.emit("full", ([], scalar.item()), options, call)
            else:
                copies[node] = _copy_out(node, copies, call)
    for node in moving:
        inputs = {each: _add_placeholder(each, node) for each in graphs}
        node.replace_all_uses_with(inputs[graph])
        control_flow.set_invariants(call, [*control_flow.invariants_of(call), copies[node]])
    inner.merged = {copies.get(weight, weight): root for weight, root in inner.merged.items()}
    for node in reversed(copied):
        if not node.users:
            graph.erase_node(node)


def _copy_out(node: fx.Node, copies: dict[Any, Any], call: Any) -> Any:
    """Copy a node of a body to the graph of its call, of either kind, and to that call's module."""
    args: Any = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
    copy = call.graph.create_node(node.op, node.target, tuple(args[0]), dict(args[1]), node.name)
    copy.meta = dict(node.meta)
    if "nn_module_stack" in call.meta:
        copy.meta["nn_module_stack"] = call.meta["nn_module_stack"]
    return copy


def _can_move(node: Any, language: TorchLanguage) -> bool:
    """A body may not return an input, and only a branch that is taken may fail."""
    sources = sources_of(node)
    return (
        language.type_of(node) is not None
        and not layouts.is_returned(node, language.dialect)
        and not any(map(language.is_pinned, sources))
        and all(each.op != "get_attr" or language.shape_of(each) == () for each in sources)
        and language.constant(node) is not None
    )


def _add_placeholder(graph: fx.Graph, value: Any) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.placeholder(f"folded_{value.name}")
    node.target = node.name
    node.meta = {key: value.meta[key] for key in ("val", "example_value") if key in value.meta}
    return node


def _drop_unused_weights(call: Any, weights: set[Any], graphs: list[fx.Graph]) -> None:
    """Stop passing the weights that no body reads any more, so that the fold can free them."""
    kept = []
    inputs = [list(_invariants(call, graph)) for graph in graphs]
    for operand, *nodes in zip(control_flow.invariants_of(call), *inputs, strict=True):
        if operand in weights and not any(node.users for node in nodes):
            for node in nodes:
                node.graph.erase_node(node)
        else:
            kept.append(operand)
    control_flow.set_invariants(call, kept)


def _own_target(call: Any, holder: Any, dialect: TorchDialect) -> str:
    """Return a target that leads to a body for this call alone, giving it a new one if need be."""
    reads = (call.graph.find_nodes(op=op, sort=False) for op in ("get_attr", "call_module"))
    others = [node.target for each in reads for node in each if node is not holder]
    if len(holder.users) == 1 and holder.target not in others:
        return str(holder.target)
    names = (f"{holder.target}_{number}" for number in count(1))
    target = next(name for name in names if dialect.attribute(name) is COMPUTED)
    with call.graph.inserting_before(call):
        call.replace_input_with(holder, call.graph.create_node("get_attr", target))
    if not holder.users:
        call.graph.erase_node(holder)
    return target
