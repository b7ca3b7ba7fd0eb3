"""The API of `torch.fx.experimental.const_fold`, on fastfx's engine."""

from __future__ import annotations

import copy
import keyword
import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from fastfx.formats import check_format
from fastfx.ir.module import attribute, attribute_targets
from fastfx.passes.dialect import UNKNOWN, Effect
from fastfx.passes.report import FoldReport
from fastfx.torch.building import graph_module, initialize
from fastfx.torch.convert import to_fx
from fastfx.torch.dialect import CONSTANT_PREFIX, TorchDialect
from fastfx.torch.effects.modules import shallow_twin
from fastfx.torch.effects.rules import union
from fastfx.torch.folder import Folder
from fastfx.torch.folding import unfolded
from fastfx.torch.options import Options
from fastfx.torch.pickling import copy_hooks, exact_reduction, graph_call
from fastfx.torch.watching import ambient

__all__ = ["FoldedGraphModule", "get_unique_attr_name_in_module", "split_const_subgraphs"]

_FORMAT = 1
_STATE = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_OWN = ("const_subgraph_module", "_folder")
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


class FoldedGraphModule(fx.GraphModule):
    """A GraphModule whose graph reads the results of a second graph that takes no inputs.

    Those results are computed again when the weights change, and on each call that wants their
    gradients. They stay on the device where they were computed, and numbers stay numbers, so
    `device_for_folded_attrs` has no effect.
    """

    const_subgraph_module: Any
    fx_const_folded_attrs_name: Any
    report = FoldReport()
    _folder: Any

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
        if name is not None:
            if hasattr(self, name):
                delattr(self, name)
            vars(self)[name] = getattr(root, name, None)
            options = Options(size_limit=_NO_SIZE_LIMIT)
            vars(self)["_folder"] = Folder(constants, options, escapes=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._folder is None:
            return super().__call__(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return self._call_symbolically(args, kwargs)
        if self._computes_weights():
            return self._call_unfolded(args, kwargs)
        if not self.has_folding_been_run and not ambient.is_transformed():
            self.run_folding()
        # On a twin, threads with different grad modes or autocast do not see each other's values.
        twin = shallow_twin(self, **{self.fx_const_folded_attrs_name: self._compute()})
        return nn.Module.__call__(twin, *args, **kwargs)

    def run_folding(self) -> None:
        """Set the attribute that holds the constants, from the weights as they are now."""
        if self._folder is None:
            return
        with torch.inference_mode(False), torch.enable_grad():
            value = self._compute()
        detached = _Constants(map(_leaf, value)) if type(value) is _Constants else _leaf(value)
        vars(self)[self.fx_const_folded_attrs_name] = detached
        self.has_folding_been_run = True

    def _compute(self) -> Any:
        if self._computes_weights():
            return _indexable(type(self.const_subgraph_module).forward(self))
        return _indexable(self._folder.run((), {}))

    def _computes_weights(self) -> bool:
        """A parametrization, or the hook of a pruning, gives a weight to this module alone."""
        if not self._forward_pre_hooks and "parametrizations" not in self._modules:
            return False
        constants = self.const_subgraph_module
        return not all(hasattr(constants, name) for name in attribute_targets(constants.graph))

    def _call_unfolded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compute the constants after the hooks have set the weights."""
        twin = shallow_twin(self)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # Both graphs may read a weight, and reading may change it, as a spectral norm's does.
            names = twin._modules.get("parametrizations", ())
            holder = shallow_twin(twin, **{name: getattr(twin, name) for name in names})
            holder.__class__ = type_before_parametrizations(twin)
            vars(holder)[self.fx_const_folded_attrs_name] = holder._compute()
            return type(holder).forward(holder, *args, **kwargs)

        vars(twin)["forward"] = forward
        try:
            return nn.Module.__call__(twin, *args, **kwargs)
        finally:
            del vars(twin)["forward"]  # The cycle would keep the constants alive.

    def _call_symbolically(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dynamo cannot follow a twin, but its writes to this module cancel out."""
        name = self.fx_const_folded_attrs_name
        stored = getattr(self, name)
        setattr(self, name, _indexable(self.const_subgraph_module.forward()))
        result = super().__call__(*args, **kwargs)
        setattr(self, name, stored)
        return result

    def __copy__(self) -> FoldedGraphModule:
        constants = self.const_subgraph_module
        return _rebuild(self, *copy.deepcopy((self.graph, constants and constants.graph)))

    def __deepcopy__(self, memo: dict[int, Any]) -> FoldedGraphModule:
        constants = self.const_subgraph_module
        graphs = (self.graph, constants and constants.graph)
        state = {name: value for name, value in vars(self).items() if name not in (*_OWN, "_graph")}
        root = nn.Module()
        vars(root).update(copy.deepcopy(state, memo))
        return _rebuild(root, *copy.deepcopy(graphs, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        _, (root, graph), state = exact_reduction(self)
        for name in _OWN:
            del state[name]
        constants = self.const_subgraph_module
        return _restore, (_FORMAT, root, graph, constants and graph_call(constants.graph))


def split_const_subgraphs(
    module: nn.Module,
    skip_folding_node_fn: Callable[[fx.Node], bool] | None = None,
    device_for_folded_attrs: str = "cpu",
    is_impure_node: Callable[[fx.Node], bool] | None = None,
) -> FoldedGraphModule:
    """Split off the nodes of a module that depend on its attributes alone.

    Args:
        module: A GraphModule, or a module for torch.fx to trace. It is left unchanged.
        skip_folding_node_fn: Nodes for which it is true stay, as do nested graphs that hold one.
        device_for_folded_attrs: Accepted for compatibility. See `FoldedGraphModule`.
        is_impure_node: Nodes for which it is true may do anything to what they receive.
    """
    module = unfolded(module)
    traced = module if isinstance(module, fx.GraphModule) else _trace(module)
    dialect = _Dialect(traced, is_impure_node)
    skip = skip_folding_node_fn and _with_nested(skip_folding_node_fn)
    folding = Options(skip).fold(traced.graph, dialect, keep_sources=True)
    root = nn.Module()
    vars(root).update(vars(traced))
    name, targets, const_graph = None, [], None
    if folding.values:
        name = get_unique_attr_name_in_module(traced, CONSTANT_PREFIX)
        const_graph = to_fx(folding.constant_graph())
        if len(folding.values) == 1 and type(folding.values[0]) is not tuple:
            targets, vars(root)[name] = [name], folding.values[0]
            output = const_graph.output_node()
            output.args = (*output.all_input_nodes,)
        else:
            targets = [f"{name}.{index}" for index in range(len(folding.values))]
            vars(root)[name] = _Constants(folding.values)
    graph = to_fx(folding.remaining_graph(targets))
    folded = FoldedGraphModule(root, graph, const_graph, name, device_for_folded_attrs)
    folded.report = folding.report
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


class _Tracer(fx.Tracer):
    """By default torch.fx runs a buffer's update once while tracing, and leaves it out."""

    proxy_buffer_attributes = True


def _trace(module: nn.Module) -> fx.GraphModule:
    root = shallow_twin(module)  # Tracing stores the tensors that it makes on the root.
    try:
        graph = _Tracer().trace(root)
    except (fx.proxy.TraceError, TypeError, RuntimeError):
        return fx.symbolic_trace(root)  # Its Python code needs the value of a buffer.
    return fx.GraphModule(root, graph)


def _with_nested(skip: Callable[[fx.Node], bool]) -> Callable[[fx.Node], bool]:
    def skips(node: fx.Node) -> bool:
        if node.op in ("placeholder", "output"):
            return False
        if skip(node):
            return True
        is_named = node.op in ("call_module", "get_attr")
        nested = is_named and attribute(node.graph.owning_module, str(node.target), None)
        return isinstance(nested, fx.GraphModule) and any(map(skips, nested.graph.nodes))

    return skips


def _indexable(value: Any) -> Any:
    return _Constants(value) if type(value) is tuple else value


def _leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    return value


def _rebuild(root: Any, graph: fx.Graph, const_graph: fx.Graph | None) -> FoldedGraphModule:
    name, device = root.fx_const_folded_attrs_name, root.device_for_folded_attrs
    folded = FoldedGraphModule(root, graph, const_graph, name, device)
    folded.report = getattr(root, "report", folded.report)
    copy_hooks(root, folded)
    return folded


def _restore(version: int, *parts: Any) -> FoldedGraphModule:
    check_format("FoldedGraphModule", version, _FORMAT)
    return _rebuild(*parts)
