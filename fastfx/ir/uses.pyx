"""A node's inputs and users.

Two dicts a node would be most of a graph's weight and of the collector's work, so both stay
compact until Python code asks for them, and are ordinary dicts from then on:

- `_input_nodes` is `Unmade`: the inputs are the nodes in `_args` and `_kwargs`.
- `users` is `Unmade` for none, the node itself for one, or a tuple for a few.

`users` is compact only while `_input_nodes` is, so the references to a host's `Unmade` tell
whether any of its nodes is still compact.
"""

cimport cython
from cpython.dict cimport PyDict_Clear, PyDict_Contains, PyDict_DelItem, PyDict_SetItem
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.sequence cimport PySequence_Fast_ITEMS

from fastfx.ir.arguments cimport Visit, is_scalar, rebuild, visit_nodes
from fastfx.ir.layout cimport Host, NodeBase, as_node, is_node, is_unmade


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Inputs:
    """The nodes met in some arguments, kept for one edit. A few take no allocation."""

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(min(self.count, FEW)):
            Py_XDECREF(self.first[i])

    cdef int add(self, node) except -1:
        if self.count < FEW:
            Py_INCREF(node)
            self.first[self.count] = <PyObject*>node
        elif self.rest is None:
            self.rest = [node]
        else:
            self.rest.append(node)
        self.count += 1
        return 0


cdef object note_input(Host host, inputs, leaf):
    if is_node(host, leaf):
        (<Inputs>inputs).add(as_node(host, leaf))
    return leaf


cdef object note_or_vet(Host host, inputs, leaf):
    if is_scalar(leaf):
        return leaf
    if is_node(host, leaf):
        (<Inputs>inputs).add(as_node(host, leaf))
    else:
        host.check_constant(leaf)
    return leaf


cdef object normalize(Host host, argument, Inputs inputs, bint vet):
    """Make `argument` immutable and add its nodes to `inputs`, in one pass."""
    if is_scalar(argument):
        return argument
    if type(argument) is host.node_type:
        inputs.add(as_node(host, argument))
        return argument
    return rebuild(host, argument, note_or_vet if vet else note_input, inputs)


cdef int link(Host host, NodeBase node, args, kwargs, Inputs inputs) except -1:
    """Store normalized arguments, and add the node to the users of `inputs`."""
    cdef Py_ssize_t i
    node._args = args
    node._kwargs = kwargs
    input_map = None if is_unmade(node._input_nodes) else as_dict(node._input_nodes)
    for i in range(inputs.count):
        source = <object>inputs.first[i] if i < FEW else inputs.rest[i - FEW]
        add_user(host, as_node(host, source), node)
        if input_map is not None:
            PyDict_SetItem(input_map, source, None)
    return 0


cdef int set_arguments(Host host, NodeBase node, args, kwargs) except -1:
    """Replace a node's arguments. As in torch.fx, it becomes the last user of each input."""
    cdef Inputs inputs = Inputs.__new__(Inputs)
    args = normalize(host, args, inputs, not host.exact)
    if kwargs is not host.no_kwargs:
        kwargs = normalize(host, kwargs, inputs, not host.exact)
    return relink(host, node, args, kwargs, inputs)


cdef int relink(Host host, NodeBase node, args, kwargs, Inputs inputs) except -1:
    """Give a node arguments that are normalized already, and update the user maps."""
    inputs.user = <PyObject*>node
    visit_inputs(host, as_node(host, node), release, inputs)
    if not is_unmade(node._input_nodes):
        PyDict_Clear(node._input_nodes)
    return link(host, node, args, kwargs, inputs)


cdef int insert_argument(Host host, NodeBase node, Py_ssize_t index, argument) except -1:
    """Insert one argument, and leave the order of existing inputs and users alone."""
    cdef Inputs inputs = Inputs.__new__(Inputs)
    argument = normalize(host, argument, inputs, True)
    make_maps(host, as_node(host, node))
    args = node._args
    return link(host, node, args[:index] + (argument,) + args[index:], node._kwargs, inputs)


cdef int release(Host host, kept, source) except -1:
    """Take a user from one of its old inputs, or put it last if it is about to be added again."""
    cdef NodeBase node = as_node(host, source)
    user = <object>(<Inputs>kept).user
    if is_among_first(<Inputs>kept, source) and move_last(<PyObject*>node.users, user):
        return 0
    return remove_user(host, node, user)


cdef inline bint is_among_first(Inputs inputs, node) noexcept:
    cdef Py_ssize_t i
    for i in range(min(inputs.count, FEW)):
        if inputs.first[i] == <PyObject*>node:
            return True
    return False


cdef inline bint move_last(PyObject* users, user) noexcept:
    """Put `user` last, if it is among `users`. False if that field cannot be changed in place."""
    cdef Py_ssize_t i
    if type(<object>users) is not tuple or users.ob_refcnt > 1:
        return users == <PyObject*>user
    cdef PyObject** items = PySequence_Fast_ITEMS(<object>users)
    for i in range(len(<tuple>users) - 1):
        if items[i] == <PyObject*>user:
            items[i], items[i + 1] = items[i + 1], items[i]
    return True


cdef int visit_inputs(Host host, NodeBase node, Visit visit, context) except -1:
    """Visit the inputs in the order of `_input_nodes`. One may come up more than once."""
    if is_unmade(node._input_nodes):
        args, kwargs = node._args, node._kwargs
        visit_nodes(host, args, visit, context)
        if kwargs is not host.no_kwargs:
            visit_nodes(host, kwargs, visit, context)
    else:
        for source in <dict>as_dict(node._input_nodes):
            visit(host, context, source)
    return 0


cdef inline object as_dict(field):
    if not isinstance(field, dict):
        raise TypeError(f"a node's users and inputs must be dicts, not {type(field).__name__}")
    return field


cdef inline Py_ssize_t position_in(tuple users, user) noexcept:
    cdef Py_ssize_t i
    for i in range(len(users)):
        if users[i] is user:
            return i
    return -1


cdef inline tuple with_user(tuple users, user):
    return (users[0], users[1], user) if len(users) == 2 else users + (user,)


cdef inline object without_user(tuple users, Py_ssize_t i):
    if len(users) == 2:
        return users[1 - i]
    if len(users) == 3:
        return users[1 if i == 0 else 0], users[1 if i == 2 else 2]
    return users[:i] + users[i + 1:]


cdef int add_user(Host host, NodeBase node, user) except -1:
    users = node.users
    if type(user) is host.node_type:
        if is_unmade(users):
            node.users = user
            return 0
        if type(users) is host.node_type:
            if users is not user:
                node.users = (users, user)
            return 0
        if type(users) is tuple and len(<tuple>users) < FEW:
            if position_in(<tuple>users, user) < 0:
                node.users = with_user(<tuple>users, user)
            return 0
    users = as_dict(user_map(host, node))
    if not PyDict_Contains(users, user):
        PyDict_SetItem(users, user, None)
    return 0


cdef int remove_user(Host host, NodeBase node, user) except -1:
    cdef Py_ssize_t i
    users = node.users
    if users is user:
        node.users = host.unmade
    elif type(users) is tuple:
        i = position_in(<tuple>users, user)
        if i >= 0:
            node.users = without_user(<tuple>users, i)
    elif not is_unmade(users) and type(users) is not host.node_type:
        if PyDict_Contains(as_dict(users), user):
            PyDict_DelItem(users, user)
    return 0


cdef int add_key(Host host, keys, key) except -1:
    (<dict>keys)[key] = None
    return 0


cdef dict new_input_map(Host host, NodeBase node):
    cdef dict inputs = {}
    visit_inputs(host, node, add_key, inputs)
    return inputs


cdef list input_list(Host host, NodeBase node):
    return list(new_input_map(host, node))


cdef list user_list(Host host, NodeBase node):
    users = node.users
    if is_unmade(users):
        return []
    return [users] if type(users) is host.node_type else list(users)


cdef object user_map(Host host, NodeBase node):
    users = node.users
    if is_unmade(users):
        users = {}
    elif type(users) is host.node_type:
        users = {users: None}
    elif type(users) is tuple:
        users = {user: None for user in <tuple>users}
    else:
        return users
    node.users = users
    return users


cdef int make_maps(Host host, NodeBase node) except -1:
    """Give the node the two dicts that torch.fx's nodes have from birth."""
    if is_unmade(node._input_nodes):
        user_map(host, node)
        node._input_nodes = new_input_map(host, node)
    return 0
