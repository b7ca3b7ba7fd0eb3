"""Estimating whether checking a weight on each call costs less than the work that a fold saves.

Costs are in bytes read from memory, and come from sizes alone, so a model always folds alike.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastfx.analysis.python_effects import words
from fastfx.torch.dialect import tensors
from fastfx.torch.dialect.dialect import TorchDialect, name_of
from fastfx.torch.dialect.effects.functions import METADATA

# Calling any operator takes about as long as reading this much.
_CALL = 128 << 10
# A weight of up to this size is checked in less time than any operator on it takes.
_SMALL = 64 << 10
# A checksum reads main memory, while most of the work that it stands for is done in the cache.
_CHECKSUM_PASSES = 4
# New memory has to be mapped before it is written.
_ALLOCATION_PASSES = 2
_MULTIPLICATIONS_PER_BYTE = 3
_SLOW_PASSES = 4

_READ_METADATA = words("""size sym_size stride sym_stride dim ndimension numel nelement sym_numel
    element_size len assert_tensor_metadata is_floating_point zeros_like ones_like""")
_LOOKUPS = words("embedding index index_select getitem gather take slice_copy select_copy")
_PRODUCTS = words("""matmul mm bmm addmm baddbmm linear einsum tensordot conv1d conv2d conv3d
    convolution scaled_dot_product_attention inverse linalg_inv linalg_solve linalg_svd linalg_qr
    linalg_cholesky linalg_householder_product matrix_exp linalg_matrix_exp""")
_SLOW = words("""exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sigmoid erf gelu silu softplus
    softmax log_softmax pow sort topk median cumsum var std fft_fft fft_rfft""")
_COPIES = words("contiguous clone reshape flatten t_copy permute_copy transpose_copy")


class WeightCosts:
    """The `Costs` of a graph whose weights are checked by content, or by their version counters.

    `copied` are the nodes whose values each call must copy if they are stored.
    """

    reason = (
        "checking its weights for changes would cost more than it saves: "
        "pass trust_versions=True, or freeze the model"
    )

    def __init__(
        self, dialect: TorchDialect, *, trust_versions: bool, copied: Collection[Any] = ()
    ) -> None:
        self._dialect, self._trust_versions, self._copied = dialect, trust_versions, copied
        # Kernels gain more from threads than a checksum does, which waits for the memory.
        self._speedup = torch.get_num_threads() ** 0.25

    def of_check(self, source: Any) -> int:
        size = sum(
            tensors.span_bytes(tensor)
            for tensor in tensors.tensors_in(self._dialect.source(source))
            if not tensors.obstacle(tensor) and (not self._trust_versions or tensor.is_inference())
        )
        return size * _CHECKSUM_PASSES if size > _SMALL else 0

    def of_call(
        self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> int | None:
        operands, name = [args, kwargs], name_of(node.target).strip("_")
        if node.op == "call_module":
            operands.append(module := self._dialect.attribute(node.target))
            name = type(module).__name__.lower()
        if name in _READ_METADATA or (name == "getattr" and args[1] in METADATA):
            return None
        if name == "getitem" and not isinstance(args[0], Tensor):
            return 0
        if args and tensors.is_view(result, args[0]) and not _is_in_place(node):
            return 0
        inputs = _dense_tensors(operands)
        outputs = [] if _is_in_place(node) else _dense_tensors(result)
        graphs = [each for each in (*args, operands[-1]) if isinstance(each, fx.GraphModule)]
        work = _work(name, inputs, outputs) * (_SLOW_PASSES if any(map(_is_slow, graphs)) else 1)
        if node in self._copied:
            work -= _work("clone", outputs, outputs)
        return _CALL + int(max(work, 0) / self._speedup)


def _is_in_place(node: Any) -> bool:
    name = name_of(node.target)
    return name.endswith("_") or name in fx.graph.inplace_methods


def _work(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    read, written = (sum(map(tensors.own_bytes, side)) for side in (inputs, outputs))
    if name in _LOOKUPS:
        read = written
    written *= _ALLOCATION_PASSES
    if name in _PRODUCTS:
        # The shortest last axis is at most the length of the sums.
        depth = min((tensor.shape[-1] for tensor in inputs if tensor.dim() > 1), default=1)
        return read + written + depth * sum(map(Tensor.numel, outputs)) // _MULTIPLICATIONS_PER_BYTE
    transposes = name in _COPIES and any(t.dim() and t.stride(-1) > 1 for t in inputs)
    return (read + written) * (_SLOW_PASSES if name in _SLOW or transposes else 1)


def _is_slow(module: nn.Module) -> bool:
    """Tell whether a nested graph that folds whole does more than one pass over its weights."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    names = {name_of(node.target) for graph in graphs for node in graph.nodes}
    return not names.isdisjoint(_SLOW | _PRODUCTS)


def _dense_tensors(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors.tensors_in(value) if not tensors.obstacle(tensor)]
