"""The verifier's sweep over the nodes of a program, which runs after every transformation.

It only recognises programs that are plainly valid. PyTorch's own sweep judges the others.
"""

from fastfx.torch.upstream.originals cimport Guard, Original, original

from types import BuiltinFunctionType

import torch
from torch._export import verifier as upstream
from torch._ops import OpOverload
from torch.fx import GraphModule

cdef Original CHECK = original("torch._export.verifier:Verifier._check_graph_module")
cdef Guard NO_OPERATOR_CHECK = Guard("torch._export.verifier:Verifier.check_valid_op")
cdef tuple VALUES = (torch.Tensor, int, float, type(None), torch.SymInt, torch.SymBool)
cdef tuple SIZE_FUNCTIONS = (torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_float)


cdef bint has_plain_value(node) except -1:
    meta = node.meta
    if "val" not in meta:
        return type(node.target) is OpOverload and not node.target._schema.returns
    value = meta["val"]
    if isinstance(value, (tuple, list)):
        return all([isinstance(item, VALUES) for item in value])
    return isinstance(value, VALUES)


cdef bint is_allowed(verifier, target) except -1:
    types = verifier.allowed_op_types()
    if object in types:
        return False
    if isinstance(target, types):
        is_operator = isinstance(target, OpOverload)
        return not is_operator or verifier.dialect == "TRAINING" or upstream.is_functional(target)
    builtins = verifier.allowed_builtin_ops()
    if not all([isinstance(each, BuiltinFunctionType) for each in builtins]):
        return False
    return target in builtins or target in SIZE_FUNCTIONS


cdef bint is_nested_graph(verifier, module, target, bint is_root) except -1:
    ask = verifier.allowed_getattr_types if is_root else verifier.allowed_getattr_types_for_subgm
    types = ask()
    return (
        isinstance(module._modules.get(target), GraphModule)
        and GraphModule in types
        and object not in types
    )


cdef list calls_if_plain(verifier, root):
    """Return the targets of all calls, or None unless every node is plainly valid."""
    cdef list targets = []
    cdef set allowed = set()
    for module in root.modules():
        if not isinstance(module, GraphModule):
            continue
        try:
            module.graph.lint()
        except Exception:
            return None  # PyTorch may find another fault first.
        for node in module.graph.nodes:
            op, target = node.op, node.target
            if op == "call_function":
                is_known = id(target) in allowed or is_allowed(verifier, target)
                if not (is_known and has_plain_value(node)):
                    return None
                allowed.add(id(target))
                targets.append(target)
            elif not (
                op == "output"
                or op == "placeholder" and has_plain_value(node)
                or op == "get_attr" and is_nested_graph(verifier, module, target, module is root)
            ):
                return None
    return targets


def check_graph_module(self, gm):
    targets = calls_if_plain(self, gm)
    if targets is None:
        return CHECK.because("an unusual or invalid node")(self, gm)
    if not NO_OPERATOR_CHECK.holds(self):
        for target in targets:
            self.check_valid_op(target)
    self.check_additional(gm)
