"""The answers that fastfx's passes need about the nodes of a PyTorch graph."""

from __future__ import annotations

import copy
import enum
import gc
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce
from types import FunctionType
from typing import Any, Final

from torch import Tensor, fx, nn
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.export import ExportedProgram
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.graph_module import _loader

from fastfx.analysis.dialect import ALL, PURE, UNKNOWN, Dialect, Effect, GradientRules, Mode
from fastfx.analysis.python_effects import words
from fastfx.analysis.summary import summarize
from fastfx.errors import FastfxError
from fastfx.ir.module import GraphModule
from fastfx.passes.fold.costs import Costs
from fastfx.passes.fold.names import unused_names
from fastfx.passes.fold.quantization import DEQUANTIZES, is_dequantized, may_be_quantized
from fastfx.torch.dialect import tensors
from fastfx.torch.dialect.effects.functions import function_rule, method_rule
from fastfx.torch.dialect.effects.modules import is_impure_in_training, is_intercepted, stock_effect
from fastfx.torch.dialect.effects.receivers import Receivers
from fastfx.torch.dialect.effects.specs import EffectSpec, effect_of, union
from fastfx.torch.dialect.estimates import estimate
from fastfx.torch.dialect.gradients import (
    DynamoGradients,
    TorchGradients,
    first_meta,
    is_being_compiled,
    reaches_trainable,
)
from fastfx.torch.dialect.memory import MemoryMap
from fastfx.torch.dialect.settings import computing_constants, region_effect
from fastfx.torch.fx.forward import PendingForward
from fastfx.torch.fx.frozen import CONSTANT_PREFIX
from fastfx.torch.fx.recompile import refresh

COMPUTED: Final[Any] = object()

_IS_TRAINABLE = "it reads a weight that requires gradients"
_HAS_NO_ROOT = Effect(unfoldable="the graph has no module to read it from")
# A parametrized weight, for one, may be the result of dropout.
_IS_COMPUTED = Effect(random=True, unfoldable="it is missing, or computed each time it is read")
_IS_MUTABLE = Effect(unfoldable="it reads an object that can change unnoticed")
_ENABLES_GRAD = Effect(unfoldable="it turns gradients on")
_IN_CHOSEN_KERNEL = Effect(unfoldable="the graph chooses its kernel with sdpa_kernel")
GRAPH_MODULES = (fx.GraphModule, GraphModule)

# Higher-order operators that do no more than call their graphs on their other arguments.
_HIGHER_ORDER = words("""cond while_loop map_impl scan associative_scan wrap wrap_with_autocast
    hints_wrapper wrap_with_set_grad_enabled invoke_subgraph tag_activation_checkpoint""")


class TorchDialect(Dialect):
    """The dialect of a graph whose attributes and modules are found on `root`.

    Unless `trainable` is set, work on a weight that requires gradients is not folded or merged.
    `lifted` gives the weights of a graph that takes them as placeholders.
    """

    tracks_gradients = True
    #: The `ExportedProgram` that the graph belongs to, if any.
    program: Any = None

    def __init__(
        self, root: Any = None, *, trainable: bool = False, lifted: Mapping[Any, Any] | None = None
    ) -> None:
        self.root = root
        self.trainable = trainable
        self.lifted = lifted
        self._unknown_code: list[tuple[Any, Any]] = []
        self._hidden_writes: set[Hashable] = set()
        self._attributes: dict[str, Any] = {}
        self._rules: dict[tuple[str, Hashable], EffectSpec] = {}
        self._receivers = Receivers()
        self._memory = MemoryMap()
        self._chooses_attention = False  # Whether an earlier node has called `sdpa_kernel`.

    # What nodes do

    def target_effect(self, op: str, target: Any) -> Effect | None:
        if op == "get_attr":
            return self._attribute_effect(self.attribute(target))
        if op == "call_module":
            module = self.attribute(target)
            return self._noting_unknown(self._module_effect(module), target, module)
        if isinstance(target, HigherOrderOperator):
            return None if target.name() in _HIGHER_ORDER else UNKNOWN
        if op == "call_function" and (effect := region_effect(target)):
            self._chooses_attention |= effect.mode is Mode.SWITCH
            return effect
        rule = method_rule(target) if op == "call_method" else function_rule(target)
        depends_on_node = op == "call_method" or _is_attention(target)
        if isinstance(rule, Effect) and (rule.unknown or not depends_on_node):
            return self._noting_unknown(rule, target, target)
        self._rules[op, target] = rule
        return None

    def node_effect(self, node: Any) -> Effect:
        if node.op == "get_attr":
            return DEQUANTIZES if is_dequantized(node, self.source(node)) else PURE
        if isinstance(node.target, HigherOrderOperator):
            return self._higher_order_effect(node)
        if node.op == "call_method" and not self._receivers.is_tensor_method(node, self.attribute):
            return UNKNOWN
        effect = effect_of(self._rules[node.op, node.target], node)
        if self._chooses_attention and _is_attention(node.target):
            return union(effect, _IN_CHOSEN_KERNEL)
        return effect

    def pure_targets(self, pure: Collection[Any]) -> list[Any]:
        """Return `pure`, with each form in which a graph may name a custom operator."""
        targets = super().pure_targets(pure)
        for target in targets[:]:
            target = getattr(target, "_opoverload", target)
            if isinstance(target, OpOverload):
                targets += [target, target.overloadpacket]
            elif isinstance(target, OpOverloadPacket):
                targets += [getattr(target, name) for name in target.overloads()]
        return list({id(target): target for target in targets}.values())

    def gradient_rules(self, graph: Any) -> GradientRules | None:
        if self.trainable:
            return None
        return DynamoGradients(self) if is_being_compiled(graph) else TorchGradients(self)

    def is_array(self, node: Any) -> bool:
        example = node.meta.get("example_value", node.meta.get("val"))
        return node.type is Tensor or isinstance(example, Tensor)

    def storages(self, node: Any) -> Iterable[Hashable]:
        value = self.source(node)
        if value is COMPUTED:
            return [id(COMPUTED), *self.memory_of(tensors.tensors_in(self.root))]
        if isinstance(value, Tensor):
            return self.memory_keys(value)
        if type(value) in tensors.SCALARS:
            return ()
        return [id(value), *self.memory_of(tensors.tensors_in(value))]

    def is_immutable(self, kind: type) -> bool:
        return issubclass(kind, (*tensors.IMMUTABLE, enum.Enum))

    def obstacle(self, tensor: Tensor) -> str | None:
        """Say why a tensor cannot be the source of a fold, or return None if it can."""
        if tensor.requires_grad and not self.trainable:
            return _IS_TRAINABLE
        if self._hidden_writes and not self._hidden_writes.isdisjoint(self._memory.keys(tensor)):
            return "a hook or function that is not known to be pure can reach it"
        return tensors.obstacle(tensor)

    def exclude_hidden_writes(self, sources: Iterable[Any]) -> bool:
        code = [code for target, code in self._unknown_code if target not in self.pure]
        self._hidden_writes = self.memory_of(tensors.reachable_tensors(code))
        if not self._hidden_writes:
            return False
        read = tensors.tensors_in([self.source(node) for node in sources])
        return not self._hidden_writes.isdisjoint(self.memory_of(read))

    def memory_of(self, held: Iterable[Tensor]) -> set[Hashable]:
        return {key for tensor in held for key in self.memory_keys(tensor)}

    def needs_distinct_inputs(self, target: Any) -> bool:
        """Tell control flow, which PyTorch cannot trace if its operands share memory, or attention.

        That projects otherwise if its query, key and value are one tensor, at any depth.
        """
        if isinstance(target, HigherOrderOperator):
            return not target.name().startswith("wrap")
        if not isinstance(target, str):
            return "multi_head_attention" in name_of(target)
        module = self.attribute(target)
        parts = module.modules() if isinstance(module, nn.Module) else [module]
        return any(isinstance(part, (nn.MultiheadAttention, *GRAPH_MODULES)) for part in parts)

    def distinct_nodes(self, graph: Any) -> Iterable[Any]:
        return [*self._defining_sizes(graph), *self._impure_once_trained(graph)]

    def _impure_once_trained(self, graph: Any) -> list[Any]:
        """Return the calls of modules, such as dropout, that a later `train()` makes impure."""
        calls = () if self.trainable else graph.find_nodes(op="call_module", sort=False)
        return [node for node in calls if is_impure_in_training(self.attribute(node.target))]

    def _defining_sizes(self, graph: Any) -> Iterable[Any]:
        """Return the `defining_sizes` of a graph, if it will be retraced."""
        has_examples = not {"val", "example_value"}.isdisjoint(first_meta(graph))
        if not is_being_compiled(graph) and (self.trainable or not has_examples):
            return ()
        return defining_sizes(graph)

    def _noting_unknown(self, effect: Effect, target: Any, code: Any) -> Effect:
        if not effect.unknown:
            return effect
        self._unknown_code.append((target, code))
        if not self.trainable and target in self.pure and reaches_trainable(code):
            return Effect(aliases=ALL, writes=("out",), unfoldable=_IS_TRAINABLE)
        return effect

    def _attribute_effect(self, value: Any) -> Effect | None:
        if isinstance(value, Tensor):
            if reason := self.obstacle(value):
                return Effect(unfoldable=reason)
            return None if may_be_quantized(value) else PURE
        if value is COMPUTED:
            return _HAS_NO_ROOT if self.root is None else _IS_COMPUTED
        if type(value) in tensors.SCALARS or isinstance(value, GRAPH_MODULES):
            return PURE
        return replace(_IS_MUTABLE, container=True)

    def _module_effect(self, module: Any) -> Effect:
        if isinstance(module, GRAPH_MODULES):
            return self._graph_effect(module)
        effect = stock_effect(module) if isinstance(module, nn.Module) else UNKNOWN
        if effect.unknown:
            return effect
        self.rely_on_module(module)
        reason = next(filter(None, map(self.obstacle, tensors.tensors_in(module))), None)
        return replace(effect, unfoldable=reason) if reason else effect

    def _graph_effect(self, module: Any) -> Effect:
        if not runs_its_graph(module) or (isinstance(module, nn.Module) and is_intercepted(module)):
            return UNKNOWN
        self.rely_on_module(module)
        inner = copy.copy(self)
        inner.set_root(module)
        effect = summarize(module.graph, inner, self.pure)
        if type(module.graph._codegen).__name__ == "CodeGen":
            return effect
        # Its arguments are flattened, so they do not line up with its placeholders.
        return replace(effect, aliases=effect.aliases and ALL, writes=effect.writes and ALL)

    def _higher_order_effect(self, node: Any) -> Effect:
        bodies = [
            self.attribute(argument.target)
            for argument in node.all_input_nodes
            if argument.op == "get_attr"
        ]
        bodies = [body for body in bodies if isinstance(body, GRAPH_MODULES)]
        if not bodies or any(map(callable, node.args)):
            return UNKNOWN
        effect = reduce(union, map(self._graph_effect, bodies))
        name = node.target.name()
        if name == "wrap_with_set_grad_enabled" and node.args[0] is not False:
            effect = union(effect, _ENABLES_GRAD)
        return replace(
            effect,
            # A loop that never runs returns what it was given.
            aliases=ALL if effect.aliases else {"while_loop": (2,), "scan": (1,)}.get(name, ()),
            writes=ALL if effect.writes or effect.writes_state else (),
            writes_state=False,
            container=True,
            mode=Mode.ENTER if effect.mode is Mode.ENTER else Mode.NONE,
        )

    # Reading the root. A subclass overrides the last three to learn what an answer rests on.

    def source(self, node: Any) -> Any:
        """Return what a source node reads, or COMPUTED."""
        if self.lifted and node in self.lifted:
            return self.lifted[node]
        return self.attribute(node.target)

    def set_root(self, root: Any) -> None:
        """Read from another root from now on, or afresh from one that has changed."""
        self.root, self._attributes = root, {}

    def follow(self, copies: Mapping[Any, Any]) -> None:
        """Answer from now on for a copy of the graph, given the copy of each node."""
        if self.lifted is not None:
            self.lifted = {copies[node]: value for node, value in self.lifted.items()}

    def attribute(self, target: str) -> Any:
        """Return what a dotted target names, or COMPUTED if reading it would run code."""
        if target not in self._attributes:
            path, _, name = target.rpartition(".")
            owner = self.attribute(path) if path else self.root
            holder = _holder(owner, name)
            self._attributes[target] = COMPUTED if holder is None else self.read(holder, name)
        return self._attributes[target]

    def is_computed(self, target: str) -> bool:
        return self.attribute(target) is COMPUTED

    def read(self, holder: dict[str, Any], name: str) -> Any:
        return holder[name]

    def memory_keys(self, tensor: Tensor) -> tuple[Hashable, ...]:
        return self._memory.keys(tensor)

    def rely_on_module(self, module: Any) -> None:
        """Note that the way a module is set up now decided its effect."""

    # Evaluation

    def evaluating(self) -> AbstractContextManager[Any]:
        return computing_constants(keep_autocast=False)

    def load(self, node: Any) -> Any:
        return self.source(node)

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        if op == "call_module":
            return self.attribute(target).forward
        # An overload's own `__call__` only passes its arguments on.
        return target._op if type(target) is OpOverload else super().function(op, target)

    def estimate(self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        return estimate(name_of(node.target), self.function(node.op, node.target), args, kwargs)

    def costs(self) -> Costs | None:
        """Return how to weigh a fold against checking its weights, if calls will check them."""
        return None

    # Size

    def size(self, value: Any) -> int | None:
        return tensors.stored_bytes(value)

    def source_size(self, node: Any) -> int:
        return sum(map(tensors.own_bytes, tensors.tensors_in(self.source(node))))

    def is_view(self, value: Any, base: Any) -> bool:
        return tensors.is_view(value, base)

    # Storing

    def attach(self, values: Sequence[Any]) -> list[str]:
        if values and _belongs_to_program(self.root):
            raise FastfxError(
                "the graph of an ExportedProgram cannot hold constants, which the program must "
                "list as inputs: give the pass the program itself"
            )
        names = self.unused_names(len(values))
        for name, value in zip(names, values, strict=True):
            if isinstance(self.root, nn.Module) and isinstance(value, Tensor):
                self.root.register_buffer(name, value.detach(), persistent=False)
            else:
                setattr(self.root, name, value)
        return names

    def unused_names(self, count: int) -> list[str]:
        """Return names for `count` constants that the root does not use."""
        taken = set().union(vars(self.root), *_registries(self.root)) if count else set()
        return unused_names(f"{CONSTANT_PREFIX}_", count, taken.__contains__)

    def refresh(self, module: Any) -> None:
        if isinstance(module, fx.GraphModule):
            refresh(module)
        else:
            module.recompile()

    def constant_inputs(self) -> list[Any]:
        """Return those of the lifted placeholders that may be folded."""
        return [node for node in self.lifted or () if not self.input_obstacle(node)]

    def input_obstacle(self, node: Any) -> str | None:
        """Say why a lifted placeholder cannot be folded, or return None if it can."""
        if not isinstance(value := self.source(node), Tensor):
            return _IS_MUTABLE.unfoldable
        return (
            self.obstacle(value) or (is_dequantized(node, value) and DEQUANTIZES.unfoldable) or None
        )


def defining_sizes(graph: Any) -> set[Any]:
    """Return the nodes that define a symbolic size, and their inputs.

    When it retraces, PyTorch finds one size in one tensor, and fails where the metadata has two.
    """
    defining = [node for node in graph.nodes if "unbacked_bindings" in node.meta]
    return {each for node in defining for each in (node, *node.all_input_nodes)}


def runs_its_graph(module: Any) -> bool:
    """Tell whether the `forward` of a GraphModule, of either kind, is its graph and no more."""
    if isinstance(module, GraphModule):
        return type(module).forward is GraphModule.forward
    is_edited = "forward" in vars(module) or module.graph._codegen._body_transformer is not None
    is_pending = isinstance(module, _LazyGraphModule) and module._needs_recompile()
    is_generated = is_pending or has_generated_forward(module)
    return is_generated and not is_edited and not has_own_call(type(module))


def has_generated_forward(module: fx.GraphModule) -> bool:
    """Tell whether the `forward` of a module's class was made from its code, and not patched."""
    for kind in type(module).__mro__:
        if (forward := vars(kind).get("forward")) is not None:
            break
    if type(forward) is not FunctionType:
        return type(forward) is PendingForward
    return bool(_loader.eval_cache.get(forward.__code__.co_filename) == module._code)


def has_own_call(kind: type[fx.GraphModule]) -> bool:
    """Tell whether a GraphModule's class defines `__call__`, other than the generated one."""
    return any("__call__" in vars(base) for base in kind.__mro__[1:] if base is not nn.Module)


def _belongs_to_program(root: Any) -> bool:
    """Tell whether a module is the `graph_module` of an ExportedProgram.

    Only the collector knows, and asking it is slow, so one without example values is ruled out.
    """
    if not isinstance(root, fx.GraphModule) or not any("val" in n.meta for n in root.graph.nodes):
        return False
    return any(
        issubclass(type(holder), ExportedProgram)
        or (type(holder) is dict and "_graph_module" in holder and "_graph_signature" in holder)
        for holder in gc.get_referrers(root)
    )


def _registries(owner: Any) -> tuple[dict[str, Any], ...]:
    if isinstance(owner, nn.Module):
        return owner._parameters, owner._buffers, owner._modules
    return ()


def _holder(owner: Any, name: str) -> dict[str, Any] | None:
    """Return the dict in which `owner` stores an attribute."""
    members = getattr(owner, "__dict__", {})
    if name in members:
        return members
    for registry in _registries(owner):
        if name in registry:
            return registry
    return None


def _is_attention(target: Any) -> bool:
    return "attention" in (name := name_of(target)) or "transformer" in name


def name_of(target: Any) -> str:
    return str(getattr(target, "__name__", target)).partition(".")[0]
