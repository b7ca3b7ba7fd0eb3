"""Running a graph from a flat plan, with no generated code.

Every node, literal and container argument has a slot in a list that each run copies, so runs
share nothing. A step reads slots, fills one, and empties those that no later step reads.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM

from fastfx.ir.arguments cimport check_depth, is_scalar
from fastfx.ir.flow cimport Flow, position
from fastfx.ir.ints cimport Ints, append
from fastfx.ir.layout cimport CALL_FUNCTION, CALL_METHOD, CALL_MODULE, GET_ATTR, OUTPUT, PLACEHOLDER

import sys

from fastfx.errors import GraphError
from fastfx.ir.code.signature import NestedSignature, Signature


cdef extern from "Python.h":
    size_t PY_VECTORCALL_ARGUMENTS_OFFSET
    object PyObject_Vectorcall(object function, PyObject** args, size_t count, PyObject* names)
    object PyObject_VectorcallMethod(object name, PyObject** args, size_t count, PyObject* names)


cdef enum Action:
    CALL, METHOD, MODULE, FETCH, LIST, TUPLE

# A step in `Executor.code` is these words, then the slots that it reads. A slot is written as
# its complement (~slot) where it is read for the last time, or filled and never read.
cdef enum:
    ACTION, NODE, RESULT, COUNT, HEADER


def _dict_of(*items):
    return dict(zip(items[::2], items[1::2]))


@cython.final
cdef class Executor:
    """A snapshot of a graph of any host, which runs it. Threads may share one.

    An attribute or module whose target is `constants[i]` is `values[i]` of each run. Others are
    looked up on `root` in each run. `function(op, target)`, if given, says what to call in place
    of a call_function's target.
    """

    cdef Ints code
    cdef list subjects  # by step: the function, the method's name, or the attribute's path
    cdef list keywords  # by step: the names of its last arguments, or None
    cdef list slots  # the literals, and None in the slots that a run fills
    cdef list names  # by node, for errors
    cdef Ints input_slots, constant_slots, constant_indices
    cdef Py_ssize_t output_slot, widest, constant_count
    cdef object signature, codegen
    cdef bint is_plain
    cdef str defect  # why the graph cannot run

    def __cinit__(self, graph, constants=(), function=None):
        cdef Flow flow = Flow(graph)
        self.code, self.input_slots = Ints(), Ints()
        self.constant_slots, self.constant_indices = Ints(), Ints()
        self.subjects, self.keywords = [], []
        self.slots = [None] * (flow.size + 1)
        self.output_slot = flow.size
        self.names = [node.name for node in flow.nodes]
        self.constant_count = len(constants)
        if not flow.is_sorted:
            self.defect = "a node comes before one of its inputs: sort the graph first"
        self.plan_inputs(flow)
        self.plan_steps(flow, {name: i for i, name in enumerate(constants)}, function)
        self.mark_last_uses()

    def run(self, root, tuple args not None, dict kwargs=None, values=()):
        """Call the graph as its generated `forward` would be called."""
        if self.is_plain and not kwargs and len(args) == self.input_slots.size:
            return self.execute(root, args, tuple(values))
        if self.codegen is not None and isinstance(self.signature, Signature):
            args = tuple(self.codegen.process_inputs(*args))
        inputs = self.signature.bind(root, args, kwargs or {})
        result = self.execute(root, tuple(inputs), tuple(values))
        return result if self.codegen is None else self.codegen.process_outputs(result)

    def run_flat(self, root, inputs, values=()):
        """Run with one input for each placeholder, and return the output node's own value."""
        return self.execute(root, tuple(inputs), tuple(values))

    # Planning

    cdef int plan_inputs(self, Flow flow) except -1:
        cdef Py_ssize_t i
        names, defaults = [], []
        for i in range(flow.size):
            if flow.ops[i] == PLACEHOLDER:
                append(self.input_slots, i)
                names.append(flow.targets[i])
                defaults.append(flow.substitute(flow.args[i][:1], self.slots))
        self.codegen = getattr(flow.graph, "_codegen", None)
        if type(self.codegen).__name__ in ("CodeGen", "NoneType"):
            self.codegen = None
        info = getattr(self.codegen, "pytree_info", None)
        self.signature = Signature(names, defaults) if info is None else NestedSignature(info)
        self.is_plain = self.codegen is None and self.signature.is_plain
        return 0

    cdef int plan_steps(self, Flow flow, dict constants, function) except -1:
        cdef Py_ssize_t i
        cdef Ints reads = Ints()
        cdef dict functions = {}
        for i in range(flow.size):
            PyErr_CheckSignals()
            target = flow.targets[i]
            if flow.ops[i] == CALL_FUNCTION:
                if function is not None:
                    key = id(target)
                    if key not in functions:
                        functions[key] = function("call_function", target)
                    target = functions[key]
                self.plan_call(flow, i, CALL, target, reads)
            elif flow.ops[i] == CALL_METHOD and flow.args[i]:
                self.plan_call(flow, i, METHOD, sys.intern(str(target)), reads)
            elif flow.ops[i] == CALL_MODULE and target in constants:
                append(reads, self.new_slot(None))
                append(self.constant_slots, reads.at[0])
                append(self.constant_indices, constants[target])
                self.plan_call(flow, i, METHOD, "__call__", reads)
            elif flow.ops[i] == CALL_MODULE:
                self.plan_call(flow, i, MODULE, path_of(target), reads)
            elif flow.ops[i] == GET_ATTR and target in constants:
                append(self.constant_slots, i)
                append(self.constant_indices, constants[target])
            elif flow.ops[i] == GET_ATTR:
                self.add_step(FETCH, path_of(target), None, i, i, reads, 0)
            elif flow.ops[i] == OUTPUT:
                if flow.args[i]:
                    self.output_slot = self.plan_argument(flow, i, flow.args[i][0], reads, 0)
                break
            elif flow.ops[i] != PLACEHOLDER:
                self.defect = f"{self.names[i]} has no op that can run, or no object for its method"
        return 0

    cdef int plan_call(self, Flow flow, Py_ssize_t i, Action action, subject, Ints reads) except -1:
        names = None
        for argument in <tuple>flow.args[i]:
            append(reads, self.plan_argument(flow, i, argument, reads, 0))
        if flow.kwargs[i]:
            kwargs = dict(flow.kwargs[i])
            names = tuple([sys.intern(name) for name in kwargs])
            for argument in kwargs.values():
                append(reads, self.plan_argument(flow, i, argument, reads, 0))
        return self.add_step(action, subject, names, i, i, reads, 0)

    cdef Py_ssize_t plan_argument(
        self, Flow flow, Py_ssize_t i, argument, Ints reads, int depth
    ) except -1:
        """Return the slot that will hold an argument of node `i`, after any steps that build it."""
        cdef Py_ssize_t found = position(flow, argument), first = reads.size
        cdef Action action = CALL
        if found >= 0:
            return found
        if is_literal(flow, argument, depth):
            return self.new_slot(argument)
        items, maker = argument, type(argument)
        if isinstance(argument, dict):
            items, maker = [part for pair in argument.items() for part in pair], _dict_of
        elif maker is slice:
            items = (argument.start, argument.stop, argument.step)
        elif isinstance(argument, list):
            action = LIST
        elif not hasattr(argument, "_fields"):
            action = TUPLE
        for item in items:
            append(reads, self.plan_argument(flow, i, item, reads, depth + 1))
        found = self.new_slot(None)
        self.add_step(action, maker, None, i, found, reads, first)
        return found

    cdef Py_ssize_t new_slot(self, value) except -1:
        self.slots.append(value)
        return len(self.slots) - 1

    cdef int add_step(
        self, Action action, subject, names, Py_ssize_t node, Py_ssize_t result,
        Ints reads, Py_ssize_t first,
    ) except -1:
        """Add a step that reads the slots `reads[first:]`, and take those off `reads`."""
        cdef Py_ssize_t k
        append(self.code, action)
        append(self.code, node)
        append(self.code, result)
        append(self.code, reads.size - first)
        for k in range(first, reads.size):
            append(self.code, reads.at[k])
        self.widest = max(self.widest, reads.size - first)
        reads.size = first
        self.subjects.append(subject)
        self.keywords.append(names)
        return 0

    cdef int mark_last_uses(self) except -1:
        cdef Ints last_word = Ints(len(self.slots), -1)
        cdef Py_ssize_t k, slot, start = 0
        cdef Py_ssize_t* code = self.code.at
        while start < self.code.size:
            last_word.at[code[start + RESULT]] = start + RESULT
            for k in range(start + HEADER, start + HEADER + code[start + COUNT]):
                last_word.at[code[k]] = k
            start += HEADER + code[start + COUNT]
        for slot in range(last_word.size):
            if last_word.at[slot] >= 0 and slot != self.output_slot and self.slots[slot] is None:
                code[last_word.at[slot]] = ~slot
        return 0

    # Running

    cdef object execute(self, root, tuple inputs, tuple values):
        cdef list slots = self.start_run(inputs, values)
        cdef Ints stack = Ints(self.widest + 1)
        cdef Py_ssize_t* step = self.code.at
        cdef Py_ssize_t index, k
        try:
            for index in range(len(self.subjects)):
                if index % 1024 == 1023:
                    PyErr_CheckSignals()
                result = self.perform(index, step, root, slots, <PyObject**>stack.at + 1)
                if step[RESULT] >= 0:
                    slots[step[RESULT]] = result
                result = None
                for k in range(HEADER, HEADER + step[COUNT]):
                    if step[k] < 0:
                        slots[~step[k]] = None
                step += HEADER + step[COUNT]
        except Exception as error:
            note = f"while running the node {self.names[step[NODE]]}"
            vars(error).setdefault("__notes__", []).append(note)
            raise
        return slots[self.output_slot]

    cdef list start_run(self, tuple inputs, tuple values):
        cdef Py_ssize_t k
        if self.defect is not None:
            raise GraphError(self.defect)
        if len(inputs) != self.input_slots.size:
            raise TypeError(f"the graph has {self.input_slots.size} inputs, but got {len(inputs)}")
        if len(values) != self.constant_count:
            raise TypeError(f"the graph has {self.constant_count} constants, but got {len(values)}")
        cdef list slots = self.slots[:]
        for k in range(self.input_slots.size):
            slots[self.input_slots.at[k]] = inputs[k]
        for k in range(self.constant_slots.size):
            slots[self.constant_slots.at[k]] = values[self.constant_indices.at[k]]
        return slots

    cdef inline object perform(
        self, Py_ssize_t index, Py_ssize_t* step, root, list slots, PyObject** args
    ):
        """Return a step's result. `args` borrows from `slots`, and has a spare place before it."""
        cdef Py_ssize_t k, slot, count = step[COUNT]
        cdef PyObject* names = PyList_GET_ITEM(self.keywords, index)
        subject = <object>PyList_GET_ITEM(self.subjects, index)
        for k in range(count):
            slot = step[HEADER + k]
            args[k] = PyList_GET_ITEM(slots, slot if slot >= 0 else ~slot)
        if names == <PyObject*>None:
            names = NULL
        else:
            count -= len(<tuple>names)
        if step[ACTION] == CALL:
            return PyObject_Vectorcall(subject, args, count | PY_VECTORCALL_ARGUMENTS_OFFSET, names)
        if step[ACTION] == METHOD:
            return PyObject_VectorcallMethod(subject, args, count, names)
        if step[ACTION] == FETCH:
            return follow(root, <tuple>subject)
        if step[ACTION] == MODULE:
            return PyObject_Vectorcall(follow(root, <tuple>subject), args, count, names)
        items = [<object>args[k] for k in range(count)]
        return items if step[ACTION] == LIST else tuple(items)


cdef tuple path_of(target):
    return tuple([sys.intern(name) for name in str.split(target, ".")])


cdef inline object follow(holder, tuple path):
    cdef Py_ssize_t k
    for k in range(len(path)):
        holder = getattr(holder, <object>PyTuple_GET_ITEM(path, k))
    return holder


cdef bint is_literal(Flow flow, argument, int depth) except -1:
    """Whether every run may be given this very object: it holds no node, list or dict."""
    if is_scalar(argument):
        return True
    check_depth(depth)
    if type(argument) is slice:
        argument = (argument.start, argument.stop, argument.step)
    if isinstance(argument, tuple):
        for item in argument:
            if not is_literal(flow, item, depth + 1):
                return False
        return True
    return position(flow, argument) < 0 and not isinstance(argument, (list, dict))
