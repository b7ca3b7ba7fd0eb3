"""Giving a new GraphModule the attributes that its graph names, which is most of its constructor.

nn.Module reads and stores its members in Python. Where it would plainly use one of its three
registries, this goes there directly.
"""

from cpython.object cimport Py_TYPE, PyTypeObject

from fastfx.ir.layout cimport _PyType_Lookup, own_attributes
from fastfx.torch.upstream.originals cimport Guard, Original, original

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as modules

from fastfx.torch.upstream.recognition import variant

cdef Original COPY_ATTR = original("torch.fx.graph_module:_copy_attr")
cdef bint KEEPS_PERSISTENCE = variant(COPY_ATTR.name) >= (2, 14)
cdef Guard READING = Guard("torch.nn.modules.module:Module.__getattr__")
cdef Guard STORING = Guard(
    "torch.nn.modules.module:Module.__setattr__",
    "torch.nn.modules.module:Module.register_parameter",
    "torch.nn.modules.module:Module.register_buffer",
)
cdef tuple REGISTRIES = ("_parameters", "_buffers", "_modules")
cdef object ABSENT = object(), UNCERTAIN = object()


def copy_attribute(source, destination, target):
    if type(target) is not str or is_registration_hooked():
        return COPY_ATTR.hand_over()(source, destination, target)
    cdef list path = (<str>target).split(".")
    last = path.pop()
    for name in path:
        source, holder = read(source, name), member(destination, name)
        if holder is ABSENT or holder is UNCERTAIN:
            holder = None if holder is ABSENT else getattr(destination, name, None)
        if holder is source:
            return None  # It came with a module that was copied whole.
        if holder is None:
            holder = torch.nn.Module()
            store(destination, name, holder)
        destination = holder
    value = read(source, last)
    if not isinstance(value, Tensor) or isinstance(value, Parameter):
        store(destination, last, value)
    elif KEEPS_PERSISTENCE:
        persistent = last not in source._non_persistent_buffers_set
        if not (persistent and register(destination, "_buffers", last, value)):
            destination.register_buffer(last, value, persistent=persistent)
    elif not register(destination, "_buffers", last, value):
        destination.register_buffer(last, value)


cdef bint is_registration_hooked() except -1:
    return bool(
        modules._global_parameter_registration_hooks
        or modules._global_buffer_registration_hooks
        or modules._global_module_registration_hooks
    )


cdef object member(holder, str name):
    """Return an attribute, ABSENT, or UNCERTAIN if reading it could run other code."""
    cdef PyTypeObject* cls = Py_TYPE(holder)
    cdef dict fields = own_attributes(holder)
    if (
        fields is None
        or not READING.holds_for_class_of(holder)
        or _PyType_Lookup(cls, name) != NULL
        or _PyType_Lookup(cls, "__getattribute__")
        != _PyType_Lookup(<PyTypeObject*>object, "__getattribute__")
    ):
        return UNCERTAIN
    if name in fields:
        return fields[name]
    for registry_name in REGISTRIES:
        registry = fields.get(registry_name)
        if type(registry) is not dict:
            return UNCERTAIN
        if name in <dict>registry:
            return (<dict>registry)[name]
    return ABSENT


cdef object read(holder, str name):
    value = member(holder, name)
    return getattr(holder, name) if value is ABSENT or value is UNCERTAIN else value


cdef int store(holder, str name, value) except -1:
    """Do what `setattr` does."""
    cdef bint is_done = False
    if type(value) is Parameter:
        is_done = value.grad_fn is None and register(holder, "_parameters", name, value)
    elif isinstance(value, Module):
        is_done = register(holder, "_modules", name, value)
    if not is_done:
        setattr(holder, name, value)
    return 0


cdef bint register(holder, str registry, str name, value) except -1:
    """Add a new member to a plain module. Otherwise do nothing, and return False."""
    if not (name and member(holder, name) is ABSENT and STORING.holds(holder)):
        return False
    holder._non_persistent_buffers_set.discard(name)
    vars(holder)[registry][name] = value
    return True
