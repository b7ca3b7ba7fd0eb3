"""Making and copying `meta["from_node"]`, which retracing does for every node."""

import copy

from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.traceback import NodeSource, NodeSourceAction

from fastfx.torch.upstream.recognition import variant

from fastfx.torch.upstream.originals cimport Original, original

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except -1
    void Py_LeaveRecursiveCall() noexcept

cdef object NodeInfo = NodeSource.NodeInfo
cdef Original INIT = original("torch.fx.traceback:NodeSource.__init__")
cdef bint SHARES_SOURCES = variant(INIT.name) >= (2, 15)
cdef dict OPERATOR_NAMES = {}


def init(self, node, pass_name="", action=None):
    if (type(self), type(node), type(action)) != (NodeSource, Node, NodeSourceAction):
        return INIT.because("unusual arguments")(self, node, pass_name, action)
    self.pass_name = pass_name
    self.action = [action]
    self.node_info = NodeInfo(node.name, spelled(node.target), id(node.graph))
    sources = node.meta.get("from_node", [])
    self.from_node = list(sources) if SHARES_SOURCES else duplicate(sources, {})
    self._action_string = None
    self._dict = None


cdef spelled(target):
    if type(target) is not OpOverload:
        return str(target)
    name = OPERATOR_NAMES.get(target._name)
    if name is None:
        name = OPERATOR_NAMES[target._name] = str(target)
    return name


def deepcopy(self, memo):
    if type(self) is NodeSource:
        return duplicate(self, memo)
    # A subclass gets what `copy.deepcopy` would have done had there been no such method.
    return copy._reconstruct(self, memo, *self.__reduce_ex__(4))


cdef duplicate(value, memo):
    cls = type(value)
    if value is None or cls is str or cls is int or cls is NodeSourceAction:
        return value
    if cls is not list and cls is not NodeSource and cls is not NodeInfo:
        return copy.deepcopy(value, memo)
    key = id(value)
    if key in memo:
        return memo[key]
    memo[key] = copied = cls.__new__(cls)
    Py_EnterRecursiveCall(" while copying a node's provenance")
    try:
        if cls is list:
            copied.extend([duplicate(item, memo) for item in value])
        else:
            for name, item in value.__dict__.items():
                setattr(copied, name, duplicate(item, memo))
    finally:
        Py_LeaveRecursiveCall()
    return copied
