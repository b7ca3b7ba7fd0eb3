"""A quick deep copy of `meta["from_node"]`, which retracing makes for every node."""

import copy

from torch.fx.traceback import NodeSource, NodeSourceAction

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except -1
    void Py_LeaveRecursiveCall() noexcept

cdef object NodeInfo = NodeSource.NodeInfo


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
    memo[key] = twin = cls.__new__(cls)
    Py_EnterRecursiveCall(" while copying a node's provenance")
    try:
        if cls is list:
            twin.extend([duplicate(item, memo) for item in value])
        else:
            for name, item in value.__dict__.items():
                setattr(twin, name, duplicate(item, memo))
    finally:
        Py_LeaveRecursiveCall()
    return twin
