"""Look a setting up before Python has failed to find it among the module's attributes.

That failure builds an AttributeError, which costs more than PyTorch's `__getattr__` after it.
"""

from cpython.object cimport Py_TYPE

from fastfx.ir.layout cimport _PyType_Lookup, own_attributes
from fastfx.torch.upstream.originals cimport Guard

from types import ModuleType

from torch.utils import _config_module

cdef object UNSET = _config_module._UNSET_SENTINEL
cdef object IMMUTABLE = _config_module._IMMUTABLE_CONFIG_TYPES
cdef object ORDINARY_LOOKUP = ModuleType.__getattribute__
cdef Guard PLAIN = Guard("torch.utils._config_module:ConfigModule.__getattr__")


cdef object plain_setting(module, name):
    """Return a setting's value, or UNSET if it is no setting or reading it has side effects."""
    cdef dict members = own_attributes(module)
    if members is None or name in members or _PyType_Lookup(Py_TYPE(module), name) != NULL:
        return UNSET
    settings = members.get("_config")
    entry = (<dict>settings).get(name) if type(settings) is dict else None
    if entry is None or entry.hide or entry.deprecated or entry.alias is not None:
        return UNSET
    if not PLAIN.holds_for_class_of(module) or entry.env_value_force is not UNSET:
        return UNSET
    value = entry.user_override.get()
    if value is UNSET:
        value = entry.env_value_default
    if value is UNSET and entry.justknob is None and isinstance(entry.default, IMMUTABLE):
        return entry.default
    return value


def get_attribute(self, name):
    value = plain_setting(self, name) if type(name) is str else UNSET
    return ORDINARY_LOOKUP(self, name) if value is UNSET else value
