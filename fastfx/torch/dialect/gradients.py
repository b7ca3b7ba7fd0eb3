"""Where gradients start and stop in a PyTorch graph."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload, OpOverloadPacket
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fastfx.analysis.dialect import Gradient, GradientRules
from fastfx.analysis.python_effects import python_effect, words
from fastfx.ir.module import GraphModule
from fastfx.ir.node import Node, map_aggregate
from fastfx.torch.dialect.effects.functions import METADATA
from fastfx.torch.dialect.effects.operators import dispatcher_operator
from fastfx.torch.dialect.tensors import reachable_tensors, tensors_in
from fastfx.torch.fx.modules import package_of

if TYPE_CHECKING:
    from fastfx.torch.dialect.dialect import TorchDialect

# Functions, methods and operators whose results never require gradients unless they are told to.
_STOPS = words("""
    detach size stride dim ndimension numel nelement element_size storage_offset len __len__
    sym_size sym_stride sym_numel sym_storage_offset is_contiguous is_floating_point is_complex
    is_tensor isinstance item tolist _local_scalar_dense is_nonzero not_ truth is_
    eq ne lt le gt ge greater greater_equal less less_equal not_equal equal allclose isclose
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ isnan isinf isfinite isposinf isneginf isreal isin
    signbit all any logical_and logical_or logical_not logical_xor bool byte char short int long
    argmax argmin argsort argwhere nonzero count_nonzero bucketize searchsorted
    zeros_like ones_like full_like empty_like rand_like randn_like randint_like
    new_zeros new_ones new_full new_empty
""")
# These take only a dtype, a device or a shape from their other arguments.
_CASTS = words("to type _to_copy view type_as view_as reshape_as expand_as")
_WITH_INDICES = words("sort topk kthvalue mode cummax cummin")
_WITH_INDICES_GIVEN_A_DIM = words("max min median nanmedian")
_ATTRIBUTES = METADATA | {"indices"}
_OPERATORS = (OpOverload, OpOverloadPacket)
_EXAMPLES = ("example_value", "val", "tensor_meta")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.dtype, torch.device)


class TorchGradients(GradientRules):
    """Follows gradients from the weights as they are now, and from the examples of inputs.

    An example never shows that a computed value needs no gradients: `meta["val"]` is detached,
    and the graph may have been captured under `no_grad`. Only its dtype is trusted for that.
    """

    def __init__(self, dialect: TorchDialect) -> None:
        self._dialect = dialect
        self._inputs = _inputs_requiring_gradients(dialect.program) if dialect.program else ()
        self._sources: dict[str, bool] = {}
        self._targets: dict[int, tuple[Any, str, bool]] = {}

    def may_start(self, target: Any) -> bool:
        return self._describe(target)[2]

    def gradient(self, node: Any) -> Gradient:
        op = node.op
        if op == "placeholder":
            return Gradient.OWN if self._is_trainable_input(node) else Gradient.NONE
        if op == "get_attr":
            return Gradient.OWN if self._is_trainable(node.target) else Gradient.NONE
        if op == "call_module":
            name, starts = "", self._is_trainable(node.target)
        else:
            _, name, starts = self._describe(node.target)
        if starts or node.kwargs.get("requires_grad"):
            return Gradient.OWN
        if name in _STOPS or self._picks_no_gradient(name, node) or _has_discrete_example(node):
            return Gradient.NONE
        if name in _CASTS and any(map(_is_discrete_dtype, (*node.args, *node.kwargs.values()))):
            return Gradient.NONE
        return Gradient.FROM_FIRST if name in _CASTS else Gradient.FROM_ANY

    def has_trainable_literal(self, node: Any) -> bool:
        leaves: list[Any] = []
        map_aggregate((node.args, node.kwargs), leaves.append)
        return reaches_trainable([leaf for leaf in leaves if not isinstance(leaf, fx.Node | Node)])

    def _describe(self, target: Any) -> tuple[Any, str, bool]:
        """Return a function or method, its name if it is PyTorch's, and if it starts gradients."""
        if (known := self._targets.get(id(target))) is None:
            name = _known_name(target)
            # A function that the user declares pure may close over a weight.
            is_foreign = not name and not isinstance(dispatcher_operator(target), _OPERATORS)
            starts = name == "requires_grad_" or (is_foreign and reaches_trainable(target))
            known = self._targets[id(target)] = target, name, starts
        return known

    def _is_trainable_input(self, node: Any) -> bool:
        if node in (self._dialect.lifted or ()):
            return reaches_trainable(self._dialect.source(node))
        examples = [node.args, *map(node.meta.get, _EXAMPLES)]
        return node.name in self._inputs or _requires_gradients(examples)

    def _is_trainable(self, target: str) -> bool:
        """Tell whether reading or calling an attribute may give a gradient of its own."""
        if target not in self._sources:
            dialect = self._dialect
            value = dialect.attribute(target)
            if dialect.is_computed(target):
                found = self._may_compute_a_gradient
            elif isinstance(value, fx.GraphModule | GraphModule):
                is_vouched_for = target in dialect.pure  # It may do more than its graph shows.
                found = self._starts_inside(value) or (is_vouched_for and reaches_trainable(value))
            else:
                found = reaches_trainable(value)
            self._sources[target] = found
        return self._sources[target]

    @cached_property
    def _may_compute_a_gradient(self) -> bool:
        """Whether an attribute that is computed, as by a parametrization, may have a gradient."""
        return self._dialect.root is None or reaches_trainable(self._dialect.root)

    def _starts_inside(self, module: Any) -> bool:
        dialect = copy.copy(self._dialect)
        dialect.set_root(module)
        inner = TorchGradients(dialect)
        nodes = (node for node in module.graph.nodes if node.op not in ("placeholder", "output"))
        return any(
            inner.gradient(node) is Gradient.OWN or inner.has_trainable_literal(node)
            for node in nodes
        )

    def _picks_no_gradient(self, name: str, node: Any) -> bool:
        """Tell an attribute such as `shape`, and the indices in a result such as that of `topk`."""
        if name not in ("getattr", "getitem") or len(node.args) != 2:
            return False
        owner, key = node.args
        if not hasattr(owner, "op") or not isinstance(key, str | int):
            return False
        if name == "getattr":
            # The `data` of a tensor is detached, and that of a packed sequence is not.
            return key in _ATTRIBUTES or (key == "data" and self._is_tensor(owner))
        if key != 1 or owner.op not in ("call_function", "call_method"):
            return False
        maker = self._describe(owner.target)[1]
        dim = owner.args[1] if len(owner.args) > 1 else owner.kwargs.get("dim")
        return maker in _WITH_INDICES or (maker in _WITH_INDICES_GIVEN_A_DIM and type(dim) is int)

    def _is_tensor(self, node: Any) -> bool:
        if node.op == "get_attr":
            return isinstance(self._dialect.source(node), Tensor)
        return self._dialect.is_array(node)


class DynamoGradients(TorchGradients):
    """Reads each node's example, which Dynamo's guards make exact for a graph being compiled."""

    def may_start(self, target: Any) -> bool:
        return True

    def gradient(self, node: Any) -> Gradient:
        if "example_value" not in node.meta:
            return super().gradient(node)
        examples = tensors_in(node.meta["example_value"])
        return Gradient.OWN if any(each.requires_grad for each in examples) else Gradient.NONE


def is_being_compiled(graph: Any) -> bool:
    """Tell whether Dynamo is handing a graph to a backend. Afterwards it deletes this key."""
    return "grapharg" in first_meta(graph)


def first_meta(graph: Any) -> dict[str, Any]:
    """Return the metadata of a graph's first node, which shows how the graph was captured."""
    return next((node.meta for node in graph.nodes), {})


def _known_name(target: Any) -> str:
    """Return the name of a method, or of a function of PyTorch's or Python's, and else ""."""
    if isinstance(target, str):
        return target
    target = dispatcher_operator(target)
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        namespace, _, name = target._qualified_op_name.partition("::")
        return name if namespace == "aten" else ""
    home = getattr(target, "__objclass__", target)
    is_torchs = package_of(getattr(home, "__module__", None)) == "torch"
    is_known = is_torchs or target is getattr or python_effect(target)
    return getattr(target, "__name__", "") if is_known else ""


def _inputs_requiring_gradients(program: ExportedProgram) -> set[str]:
    """Return the names of the inputs that require gradients in a program's `example_inputs`."""
    examples = program.example_inputs
    if not reaches_trainable(examples):
        return set()
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]
    try:
        pairs = zip(names, program.call_spec.in_spec.flatten_up_to(examples), strict=True)
        return {name for name, example in pairs if _requires_gradients(example)}
    except ValueError:  # They are not laid out as the inputs are.
        return set(names)


def reaches_trainable(value: Any) -> bool:
    """Tell whether a tensor, or any that an object or a function can get at, requires gradients."""
    if isinstance(value, Tensor):
        return value.requires_grad
    return any(tensor.requires_grad for tensor in reachable_tensors(value))


def _describes_tensor(example: Any) -> bool:
    """Tell a tensor or a `TensorMetadata`, whose module would load sympy."""
    return isinstance(example, Tensor) or type(example).__name__ == "TensorMetadata"


def _requires_gradients(example: Any) -> bool:
    if _describes_tensor(example):
        return bool(example.requires_grad)
    if isinstance(example, dict):
        example = list(example.values())
    return isinstance(example, tuple | list) and any(map(_requires_gradients, example))


def _has_discrete_example(node: Any) -> bool:
    meta = node.meta
    for key in _EXAMPLES:
        if key in meta:
            return _is_discrete(meta[key])
    return False


def _is_discrete(example: Any) -> bool:
    """Tell whether an example is of a type that cannot require gradients."""
    if _describes_tensor(example):
        return _is_discrete_dtype(example.dtype)
    if isinstance(example, tuple | list):
        return all(map(_is_discrete, example))
    return isinstance(example, _NUMBERS)


def _is_discrete_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and not (value.is_floating_point or value.is_complex)
