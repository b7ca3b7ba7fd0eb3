"""The dialect in which passes edit an ExportedProgram in place, and keep its signature valid."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    InputKind,
    InputSpec,
    OutputKind,
    TensorArgument,
)

from fastfx.errors import FastfxError
from fastfx.passes.fold.names import unused_names
from fastfx.torch.dialect.baked import BakedDialect
from fastfx.torch.dialect.dialect import defining_sizes
from fastfx.torch.fx.checks import Setting
from fastfx.torch.fx.frozen import CONSTANT_PREFIX

WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class _Unguarded(Exception):
    """A constant depends on a setting that calls of the program would not check."""


class ProgramDialect(BakedDialect):
    """The dialect of a program's graph, whose weights are placeholders."""

    def __init__(self, program: ExportedProgram, *, trainable: bool = False) -> None:
        super().__init__(program.graph_module, trainable=trainable)
        self.program = program
        #: Whether ExecuTorch will run it, which has no autocast, autograd, views or guards.
        self.is_edge = program.dialect == "EDGE"
        self.follows_autocast = not self.is_edge
        self._new_constants: dict[str, Tensor] = {}
        self._copies: Mapping[Any, Any] = {}
        signature = program.graph_signature
        weights = {**program.state_dict, **program.constants}
        updated = self.memory_of(
            weights[spec.target] for spec in signature.output_specs if spec.kind in STATE_UPDATES
        )
        self.lifted = {
            node: weights[spec.target]
            for node, spec in self._inputs().items()
            if spec.kind in WEIGHTS and updated.isdisjoint(self.memory_of([weights[spec.target]]))
        }

    def _inputs(self) -> dict[fx.Node, InputSpec]:
        placeholders = self.program.graph.find_nodes(op="placeholder")
        specs = self.program.graph_signature.input_specs
        if len(placeholders) != len(specs):
            raise FastfxError("the program's placeholders are not those that its signature lists")
        return dict(zip(placeholders, specs, strict=True))

    def pinned_nodes(self) -> Iterable[fx.Node]:
        """Return the `defining_sizes`, and the nodes that a preserved module needs."""
        sizes = defining_sizes(self.program.graph)
        # The first entry is the program itself.
        preserved = [entry for entry in self.program.module_call_graph[1:] if entry.signature]
        paths = {entry.fqn.partition("@")[0] for entry in preserved}
        signatures = [entry.signature for entry in preserved if entry.signature]
        names = {spec.name for each in signatures for spec in (*each.inputs, *each.outputs)}
        return [
            self._copies.get(node, node)
            for node in self.program.graph.nodes
            if node in sizes
            or node.name in names
            or (paths and any(p in paths for p, _ in node.meta.get("nn_module_stack", {}).values()))
        ]

    def follow(self, copies: Mapping[Any, Any]) -> None:
        super().follow(copies)
        self._copies = copies

    def refusal(self, value: Any) -> str | None:
        if not isinstance(value, Tensor):
            return "a program can store only tensors"
        return None if _is_savable(value) else "torch.export.save would not write it faithfully"

    def accept(self, settings: list[Setting]) -> list[Setting]:
        program = self.program
        if self.is_edge or not settings:
            return []
        if not (program.example_inputs and program.graph_signature.user_inputs):
            raise _Unguarded(
                f"it depends on {settings[0].source}, and PyTorch checks no guard of a program "
                "that has no example_inputs: keep them"
            )
        return settings

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, _Unguarded) else super().explain(error)

    def add_checks(self, graph: Any, assumed: Sequence[Setting]) -> None:
        self.program._guards_code = with_guards(self.program, assumed)

    def unused_names(self, count: int) -> list[str]:
        taken = {*self.program.state_dict, *self.program.constants}
        return unused_names(f"{CONSTANT_PREFIX}_", count, taken.__contains__)

    def attach(self, values: Sequence[Any]) -> list[str]:
        """Name the values. `refresh` makes them inputs, once the graph reads them."""
        names = self.unused_names(len(values))
        self._new_constants.update(zip(names, (value.detach() for value in values), strict=True))
        return names

    def refresh(self, module: Any) -> None:
        """Bring the signature in line with the graph, and recompile."""
        self._lift_new_constants()
        graph, signature = self.program.graph, self.program.graph_signature
        results = graph.output_node().args[0]
        if len(results) != len(signature.output_specs):
            raise FastfxError("the program's outputs are not those that its signature lists")
        for spec, result in zip(signature.output_specs, results, strict=True):
            if isinstance(result, fx.Node) and not isinstance(spec.arg, ConstantArgument):
                spec.arg = replace(spec.arg, name=result.name)
        super().refresh(module)

    def _lift_new_constants(self) -> None:
        specs = self._inputs()
        graph = self.program.graph
        reads = [n for n in graph.find_nodes(op="get_attr") if n.target in self._new_constants]
        # Constants come after parameters and buffers, and before the user's inputs.
        first_later = next(
            node
            for node in graph.nodes
            if node not in specs or specs[node].kind is InputKind.USER_INPUT
        )
        for read in reads:
            with graph.inserting_before(first_later):
                node = graph.placeholder(f"c_{read.name}")
            self.program.constants[read.target] = value = self._new_constants.pop(read.target)
            node.target, node.meta["val"] = node.name, retyped_example(value, read)
            specs[node] = InputSpec(
                InputKind.CONSTANT_TENSOR, TensorArgument(node.name), read.target
            )
            read.replace_all_uses_with(node)
        for read in reads:
            graph.erase_node(read)
        inputs = graph.find_nodes(op="placeholder")
        self.program.graph_signature.input_specs = [specs[node] for node in inputs]


def with_guards(program: ExportedProgram, settings: Iterable[Setting]) -> list[str]:
    """Return a program's guards, which `module()` checks, with one more for each setting."""
    added = [f"{each.source} == {each.value!r}" for each in settings]
    return list(dict.fromkeys([*program._guards_code, *added]))


def example_of(value: Tensor, node: fx.Node) -> Tensor:
    """Return a fake tensor like a constant, in the fake mode of the node that it replaces."""
    return node.meta["val"].fake_mode.from_tensor(value, static_shapes=True)


def retyped_example(value: Tensor, node: fx.Node) -> Tensor:
    """Return the example of a node that a constant replaces, unless autocast has cast that."""
    example = node.meta["val"]
    return example if example.dtype is value.dtype else example_of(value, node)


def _is_savable(value: Tensor) -> bool:
    """Tell whether `torch.export.save` writes a value faithfully."""
    if value.is_conj() or value.is_neg():
        return False
    return value.numel() > 0 and (value._base is None or value._base.dtype is value.dtype)
