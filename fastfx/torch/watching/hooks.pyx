"""Telling quickly whether calling a module would do no more than run its class's `forward`."""

cimport cython

from torch.nn import Module
from torch.nn.modules import module as modules

from fastfx.torch.fx.modules import HOOKS, is_stock_function


cdef extern from *:
    """
    #define VERSION_TAG(owner) (Py_TYPE(owner)->tp_version_tag)
    #define IS_EMPTY_DICT(table) (PyDict_Check(table) && !PyDict_GET_SIZE(table))
    """
    # That of the object's class. CPython sets it to 0 when the class or one of its bases changes.
    unsigned int VERSION_TAG(object owner)
    bint IS_EMPTY_DICT(object table)


cdef tuple OWN_HOOKS = HOOKS
cdef tuple GLOBAL_HOOKS = tuple(getattr(modules, f"_global{name}") for name in HOOKS)


@cython.final
cdef class HookCheck:
    """The check for a folded module of `model`, whose class has a `forward` with this `code`."""

    cdef object model, code
    cdef dict members
    cdef unsigned int folded_tag, model_tag  # when the classes were last found to be as expected

    def __cinit__(self, model, code):
        self.model, self.members, self.code = model, vars(model), code

    def passes(self, folded):
        """Tell whether there is no hook, and neither `forward` nor `_call_impl` is replaced."""
        for name in OWN_HOOKS:
            if not IS_EMPTY_DICT(self.members.get(name)):
                return False
        for hooks in GLOBAL_HOOKS:
            if not IS_EMPTY_DICT(hooks):
                return False
        if "forward" in self.members:
            return False
        cdef unsigned int folded_tag = VERSION_TAG(folded), model_tag = VERSION_TAG(self.model)
        if 0 != folded_tag == self.folded_tag and 0 != model_tag == self.model_tag:
            return True
        if getattr(type(folded).forward, "__code__", None) is not self.code:
            return False
        if not is_stock_function(type(self.model)._call_impl, Module):
            return False
        self.folded_tag, self.model_tag = folded_tag, model_tag
        return True
