"""Setting up a decomposition table, which every `run_decompositions` and ONNX export does anew."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._export import utils
from torch._ops import OperatorBase, _OpNamespace

from fastfx.torch.upstream.originals import original

_PY_IMPL = original("torch._ops:OperatorBase.py_impl")


def preservable_operators() -> set[OperatorBase]:
    """Collect the composite operators that export may keep whole.

    PyTorch lists all of the dispatcher's composite kernels again for each namespace.
    """
    utils._materialize_cpp_cia_ops()
    found: set[OperatorBase] = set()
    for name in torch.ops._dir:
        namespace = getattr(torch.ops, name)
        if name == "aten":
            found |= utils._collect_all_valid_cia_ops_for_aten_namespace()
        elif isinstance(namespace, _OpNamespace):
            packets = (getattr(namespace, packet) for packet in namespace)
            overloads = (each for packet in packets for each in packet.op_overloads())
            found |= set(filter(utils._is_preservable_cia_op, overloads))
    return found


def py_impl(self: OperatorBase, k: Any) -> Callable[[Any], Any]:
    if type(k) is not DispatchKey or k == DispatchKey.Python:
        return _PY_IMPL.function(self, k)
    return partial(_register, self, k)


def _register(operator: OperatorBase, key: DispatchKey, fn: Any) -> Any:
    if key in operator.py_kernels:
        return _PY_IMPL.because("a kernel is registered already")(operator, key)(fn)
    operator.py_kernels[key] = fn
    operator._dispatch_cache.clear()
    return fn
