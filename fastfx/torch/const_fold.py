"""The API of `torch.fx.experimental.const_fold`, on fastfx's engine."""

from __future__ import annotations

import copy
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from fastfx.analysis.dialect import UNKNOWN, Effect
from fastfx.errors import FastfxError
from fastfx.formats import check_format
from fastfx.ir.code.executor import Executor
from fastfx.ir.module import attribute, attribute_targets
from fastfx.passes.report import FoldReport
from fastfx.torch.capture.interpreter import Untraceable
from fastfx.torch.dialect import settings
from fastfx.torch.dialect.dialect import CONSTANT_PREFIX, TorchDialect, runs_its_graph
from fastfx.torch.dialect.effects.specs import union
from fastfx.torch.folding import unfolded
from fastfx.torch.fx.building import graph_module, initialize
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.fx.modules import shallow_copy
from fastfx.torch.fx.pickling import copy_hooks, exact_reduction, graph_call
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.runner import FoldRunner
from fastfx.torch.pipeline.steps import fold_graph
from fastfx.torch.snapshot.traced import TracedModule, trace_module
from fastfx.torch.watching.assumptions import Assumptions

__all__ = ["FoldedGraphModule", "get_unique_attr_name_in_module", "split_const_subgraphs"]

_FORMAT = 1
_STATE = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_OWN = ("const_subgraph_module", "_runner", "_unsplit", "_owners")
_NO_SIZE_LIMIT = 1 << 40

_last_taken: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()


class _Constants(tuple[Any, ...]):
    """Several constants under one name. A graph can read each by a target such as `name.3`."""

    # A GraphModule that copies one of them asks its holder for this.
    _non_persistent_buffers_set: frozenset[str] = frozenset()

    def __getattr__(self, index: str) -> Any:
        if not index.isdecimal() or int(index) >= len(self):
            raise AttributeError(index)
        return self[int(index)]


class _Owners:
    """The modules that the constants come from, and the root, each as a path of names."""

    def __init__(self, paths: list[list[str]]) -> None:
        self._paths = {(), *map(tuple, paths)}
        self._steps = sorted({path[: n + 1] for path in self._paths for n in range(len(path))})
        self._latest: tuple[Any, Assumptions, bool] = (None, Assumptions(), False)

    def are_parametrized(self, root: nn.Module) -> bool:
        """Tell whether any has a parametrization. The answer is kept while the modules stay."""
        children, guard, answer = self._latest
        if children is root._modules and guard.holds():
            return answer
        guard = Assumptions()
        tables: dict[tuple[str, ...], Any] = {(): root._modules}
        for path in self._steps:
            guard.hold(tables[path[:-1]], path[-1])
            members = getattr(tables[path[:-1]].get(path[-1]), "__dict__", {})
            guard.hold(members, "_modules")
            tables[path] = members.get("_modules", {})
        for path in self._paths:
            guard.hold(tables[path], "parametrizations")
        answer = any("parametrizations" in tables[path] for path in self._paths)
        self._latest = (tables[()], guard, answer)
        return answer


class FoldedGraphModule(fx.GraphModule):
    """A GraphModule whose graph reads the results of a second graph that takes no inputs.

    Those results are computed again when the weights change, and on each call that wants their
    gradients. They stay on the device where they were computed, and numbers stay numbers, so
    `device_for_folded_attrs` has no effect.
    """

    const_subgraph_module: Any
    fx_const_folded_attrs_name: Any
    report = FoldReport()
    _runner: Any
    _owners: Any
    _unsplit: Any  # The graph that was split, and the code that came of it.
    _only_training: bool | None = None  # The mode that is baked into the graph, if any.

    def __init__(
        self,
        root: nn.Module,
        graph: fx.Graph,
        const_subgraph: fx.Graph | None = None,
        fx_const_folded_attrs_name: str | None = None,
        device_for_folded_attrs: str = "cuda",
    ) -> None:
        initialize(self, root, graph, type(self).__mro__[1].__name__)
        self.has_folding_been_run = False
        self.fx_const_folded_attrs_name = name = fx_const_folded_attrs_name
        self.device_for_folded_attrs = device_for_folded_attrs
        vars(self).update(dict.fromkeys(_OWN))
        if const_subgraph is None:
            return
        # The two graphs read one set of weights, under the original's names.
        for node in const_subgraph.nodes:
            if node.op in ("get_attr", "call_module"):
                fx.graph_module._copy_attr(root, self, node.target)
        constants = graph_module(self, const_subgraph)
        vars(constants).update({member: vars(self)[member] for member in _STATE})
        vars(self)["const_subgraph_module"] = constants
        reads = [n.target.split(".")[:-1] for n in const_subgraph.find_nodes(op="get_attr")]
        calls = [n.target.split(".") for n in const_subgraph.find_nodes(op="call_module")]
        vars(self)["_owners"] = _Owners(reads + calls)
        if name is not None:
            if hasattr(self, name):
                delattr(self, name)
            vars(self)[name] = getattr(root, name, None)
            options = FoldOptions(size_limit=_NO_SIZE_LIMIT)
            vars(self)["_runner"] = FoldRunner(constants, options, escapes=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._runner is None:
            return super().__call__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return self._call_symbolically(args, kwargs)
        if self._forward_pre_hooks or self._owners.are_parametrized(self):
            return self._call_after_hooks(args, kwargs)
        if not self.has_folding_been_run and not settings.is_transformed():
            self.run_folding()
        # On a copy, threads with different grad modes or autocast do not see each other's values.
        holder = shallow_copy(self, **{self.fx_const_folded_attrs_name: self._compute()})
        return nn.Module.__call__(holder, *args, **kwargs)

    def train(self, mode: bool = True) -> FoldedGraphModule:
        """Set the training mode, unless the other one is baked into the graph."""
        if self._only_training not in (None, mode):
            raise FastfxError(
                f"this module was split with training={self._only_training}, which its code reads: "
                "set the mode first, and split it again"
            )
        return super().train(mode)

    def run_folding(self) -> None:
        """Set the attribute that holds the constants, from the weights as they are now."""
        if self._runner is None:
            return
        with torch.inference_mode(False), torch.enable_grad():
            value = self._compute()
        detached = _Constants(map(_leaf, value)) if type(value) is _Constants else _leaf(value)
        vars(self)[self.fx_const_folded_attrs_name] = detached
        self.has_folding_been_run = True

    def _compute(self) -> Any:
        if self._computes_weights():
            return _indexable(type(self.const_subgraph_module).forward(self))
        return _indexable(self._runner.run((), {}))

    def _computes_weights(self) -> bool:
        """Tell whether a parametrization or a pruning hook now computes one of the weights."""
        if not self._forward_pre_hooks and "parametrizations" not in self._modules:
            return False
        constants = self.const_subgraph_module
        return not all(hasattr(constants, name) for name in attribute_targets(constants.graph))

    def _call_after_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module, and compute the constants only once its hooks have set the weights."""
        hooked = shallow_copy(self)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # Reading a computed weight may draw random numbers, so the original's order counts.
            computes = hooked._owners.are_parametrized(hooked) or hooked._computes_weights()
            if computes and (unsplit := self._unsplit_graph()) is not None:
                return Executor(unsplit).run(hooked, args, kwargs)
            # Both graphs may read a weight, and reading may change it, as a spectral norm's does.
            names = hooked._modules.get("parametrizations", ())
            holder = shallow_copy(hooked, **{name: getattr(hooked, name) for name in names})
            holder.__class__ = type_before_parametrizations(hooked)
            vars(holder)[self.fx_const_folded_attrs_name] = holder._compute()
            return type(holder).forward(holder, *args, **kwargs)

        vars(hooked)["forward"] = forward
        try:
            return nn.Module.__call__(hooked, *args, **kwargs)
        finally:
            del vars(hooked)["forward"]  # The cycle would keep the constants alive.

    def _keep_unsplit(self, root: nn.Module, graph: Any) -> None:
        """Remember the graph that this module was split from, and take what it reads."""
        if graph is not None:
            graph.owning_module = None
            for target in attribute_targets(graph):
                if attribute(self, target, None) is None:
                    fx.graph_module._copy_attr(root, self, target)
            vars(self)["_unsplit"] = (graph, self.code)

    def _unsplit_graph(self) -> fx.Graph | None:
        """Return the graph that this module was split from, unless it has been edited since."""
        return self._unsplit[0] if self._unsplit and self._unsplit[1] == self.code else None

    def _call_symbolically(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module under Dynamo, which cannot follow a copy. The two writes cancel out."""
        name = self.fx_const_folded_attrs_name
        stored = getattr(self, name)
        setattr(self, name, _indexable(self.const_subgraph_module.forward()))
        result = super().__call__(*args, **kwargs)
        setattr(self, name, stored)
        return result

    def _graphs(self) -> tuple[fx.Graph | None, ...]:
        constants = self.const_subgraph_module
        return self.graph, constants and constants.graph, self._unsplit_graph()

    def __copy__(self) -> FoldedGraphModule:
        return _rebuild(self, *copy.deepcopy(self._graphs()))

    def __deepcopy__(self, memo: dict[int, Any]) -> FoldedGraphModule:
        state = {name: value for name, value in vars(self).items() if name not in (*_OWN, "_graph")}
        root = nn.Module()
        vars(root).update(copy.deepcopy(state, memo))
        return _rebuild(root, *copy.deepcopy(self._graphs(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        _, (root, graph), state = exact_reduction(self)
        for name in _OWN:
            del state[name]
        others = (other and graph_call(other) for other in self._graphs()[1:])
        return _restore, (_FORMAT, root, graph, *others)


def split_const_subgraphs(
    module: nn.Module,
    skip_folding_node_fn: Callable[[fx.Node], bool] | None = None,
    device_for_folded_attrs: str = "cpu",
    is_impure_node: Callable[[fx.Node], bool] | None = None,
) -> FoldedGraphModule:
    """Split off the nodes of a module that depend on its attributes alone.

    Args:
        module: A GraphModule, or a module that the direct route takes. It is left unchanged.
        skip_folding_node_fn: Nodes for which it is true stay, as do nested graphs that hold one.
        device_for_folded_attrs: Accepted for compatibility. See `FoldedGraphModule`.
        is_impure_node: Nodes for which it is true may do anything to what they receive.
    """
    module = unfolded(module)
    captured = None if isinstance(module, fx.GraphModule) else _trace(module)
    traced: Any = captured.module if captured else module
    if not runs_its_graph(traced):
        raise FastfxError("this GraphModule cannot be split: its forward is not just its graph")
    dialect = _Dialect(traced, is_impure_node)
    options = FoldOptions(skip_folding_node_fn)
    name = get_unique_attr_name_in_module(traced, CONSTANT_PREFIX)

    def targets(values: Sequence[Any]) -> list[str]:
        is_single = len(values) == 1 and type(values[0]) is not tuple
        return [name] if is_single else [f"{name}.{index}" for index in range(len(values))]

    result = fold_graph(
        traced.graph, dialect, options, inline=False, names=targets, keep_sources=True
    )
    root = nn.Module()
    vars(root).update(vars(traced))
    const_graph = to_fx(result.plan.constant_graph()) if result.constants else None
    if const_graph is not None and name in result.constants:
        vars(root)[name] = result.constants[name]
        output = const_graph.output_node()
        output.args = (*output.all_input_nodes,)
    elif const_graph is not None:
        vars(root)[name] = _Constants(result.constants.values())
    folded = FoldedGraphModule(
        root,
        to_fx(result.graph),
        const_graph,
        name if const_graph else None,
        device_for_folded_attrs,
    )
    folded.report = result.report
    folded._only_training = module.training if captured and captured.reads_training else None
    folded._keep_unsplit(traced, const_graph and copy.deepcopy(traced.graph))
    copy_hooks(root, folded)
    return folded


def get_unique_attr_name_in_module(mod_traced: nn.Module, name: str) -> str:
    """Return an identifier like `name` that the module does not use as an attribute."""
    name = re.sub(r"\W+", "_", name, flags=re.ASCII)
    if not name.isidentifier() or keyword.iskeyword(name):
        name = f"_{name}"
    if name.startswith("__"):  # Python mangles or reserves these.
        name = "_" + name.lstrip("_")
    if not hasattr(mod_traced, name):
        return name
    match = re.fullmatch(r"(.*)_(\d{1,18})", name)
    base, number = (match[1], int(match[2])) if match else (name, 0)
    # Resume after the last collision, so that asking for one name many times stays linear.
    resumes = _last_taken.setdefault(mod_traced, {})
    if name in resumes and hasattr(mod_traced, f"{base}_{resumes[name]}"):
        number = resumes[name]
    while hasattr(mod_traced, f"{base}_{number + 1}"):
        number += 1
    resumes[name] = number
    return f"{base}_{number + 1}"


class _Dialect(TorchDialect):
    def __init__(self, root: nn.Module, is_impure: Callable[[fx.Node], bool] | None) -> None:
        super().__init__(root, trainable=True)
        self._is_impure = is_impure

    def target_effect(self, op: str, target: Any) -> Effect | None:
        return None if self._is_impure else super().target_effect(op, target)

    def node_effect(self, node: Any) -> Effect:
        if self._is_impure is None:
            return super().node_effect(node)
        effect = super().target_effect(node.op, node.target) or super().node_effect(node)
        return union(effect, UNKNOWN) if self._is_impure(node) else effect


def _trace(module: nn.Module) -> TracedModule:
    try:
        return trace_module(module)
    except Untraceable as error:
        raise FastfxError(
            f"this {type(module).__name__} cannot be split, because {error}; use "
            "fastfx.fold_constants, or pass a GraphModule that you have traced or exported"
        ) from None


def _indexable(value: Any) -> Any:
    return _Constants(value) if type(value) is tuple else value


def _leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    return value


def _rebuild(root: Any, graph: Any, const_graph: Any, unsplit: Any = None) -> FoldedGraphModule:
    name, device = root.fx_const_folded_attrs_name, root.device_for_folded_attrs
    folded = FoldedGraphModule(root, graph, const_graph, name, device)
    folded.report = getattr(root, "report", folded.report)
    folded._only_training = getattr(root, "_only_training", None)
    folded._keep_unsplit(root, unsplit)
    copy_hooks(root, folded)
    return folded


def _restore(version: int, *parts: Any) -> FoldedGraphModule:
    check_format("FoldedGraphModule", version, _FORMAT)
    return _rebuild(*parts)
