"""The first half of `split_module`: ask the callback where each node goes.

A callback may count its calls, so it gets just the calls that PyTorch would make: one for each
node, and more where the graph changes the grad mode or enters autocast.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.layout cimport CALL_MODULE, GET_ATTR, OUTPUT, PLACEHOLDER, Op, opcode

import torch

from fastfx.torch.dropin.passes.splitting import Piece

cdef object SET_GRAD = torch._C._set_grad_enabled
cdef object ENTER_AUTOCAST = torch.amp._enter_autocast
cdef object EXIT_AUTOCAST = torch.amp._exit_autocast
cdef tuple SYMBOLIC = (torch.SymInt, torch.SymFloat)


@cython.final
cdef class Assignment:
    """What a callback makes of a graph."""

    cdef readonly dict pieces  # by name, in the order of their first nodes
    cdef readonly list owners  # by position: a Piece, or None for the nodes that stay `outside`
    cdef readonly list outside
    cdef readonly list module_calls  # as (node, piece)
    cdef readonly dict symbols  # the first node whose value is each symbol

    # The nodes that switch a mode, and for each that enters one, the callback's answers within it.
    cdef readonly set mode_switches
    cdef readonly dict grad_regions
    cdef readonly dict autocast_regions
    cdef readonly dict autocast_exits
    cdef set grad_region
    cdef dict open_autocasts

    cdef object callback
    cdef list answers
    cdef str prefix

    def __cinit__(self, callback, affix):
        self.callback = callback
        self.prefix = "" if affix is None else f"{affix}_"
        self.pieces, self.symbols, self.mode_switches = {}, {}, set()
        self.owners, self.outside, self.module_calls, self.answers = [], [], [], []
        self.grad_regions, self.autocast_regions = {}, {}
        self.autocast_exits, self.open_autocasts = {}, {}

    def assign(self, graph):
        """Assign each node to a piece. Return False at anything wrong or very unusual."""
        cdef list nodes = []
        cdef Op op
        for node in graph.nodes:
            PyErr_CheckSignals()
            nodes.append(node)
            self._note_symbol(node)
            op = opcode(node.op)
            if op == PLACEHOLDER or op == GET_ATTR or op == OUTPUT:
                if hasattr(node, "_fx_partition"):
                    return False
                self.outside.append(node)
                self.owners.append(None)
            elif not self._place(node, op):
                return False
        return (
            not self.open_autocasts
            and list(graph.nodes) == nodes
            and len({node.name for node in nodes}) == len(nodes)
            and (not self.mode_switches or self._never_goes_back(nodes))
        )

    def replay(self):
        """A callback that repeats the answers given so far, and then asks the real one."""
        answers = self.answers[::-1]
        return lambda node: answers.pop() if answers else self.callback(node)

    cdef object _ask(self, node):
        answer = self.callback(node)
        self.answers.append(answer)
        return answer

    cdef _note_symbol(self, node):
        value = node.meta.get("example_value")
        if value is not None and isinstance(value, SYMBOLIC):
            expression = value.node.expr
            if getattr(expression, "is_Symbol", False):
                self.symbols.setdefault(expression, node)

    cdef bint _place(self, node, Op op) except -1:
        cdef str name = self.prefix + str(self._ask(node))
        piece = self.pieces.get(name)
        if piece is None:
            piece = self.pieces[name] = Piece(name)
        self.owners.append(piece)
        node._fx_partition = piece.name
        if op == CALL_MODULE:
            self.module_calls.append((node, piece))

        target = node.target
        if target is SET_GRAD or target is ENTER_AUTOCAST or target is EXIT_AUTOCAST:
            if not self._switch_mode(node, target, node.args):
                return False
        if self.grad_region is not None:
            self.grad_region.add(self._ask(node))
        for region in self.open_autocasts.values():
            region.add(self._ask(node))
        return True

    cdef bint _switch_mode(self, node, target, args) except -1:
        """Begin or end a region, if the node's arguments are such as tracing gives."""
        self.mode_switches.add(node)
        if target is SET_GRAD:
            if len(args) != 1 or not isinstance(args[0], bool):
                return False
            self.grad_region = self.grad_regions[node] = {self._ask(node)}
        elif target is ENTER_AUTOCAST:
            if node.all_input_nodes:
                return False
            self.open_autocasts[node] = self.autocast_regions[node] = {self._ask(node)}
        else:
            if len(args) != 1 or args[0] not in list(self.open_autocasts):
                return False
            self.open_autocasts.pop(args[0]).add(self._ask(node))
            self.autocast_exits[args[0]] = node
        return True

    cdef bint _never_goes_back(self, list nodes) except -1:
        """Whether the answers never fall, as they must not where a mode is carried forwards."""
        highest = -1
        for node, owner in zip(nodes, self.owners):
            if owner is not None:
                answer = self._ask(node)
                if highest > answer:
                    return False
                highest = answer
        return True
