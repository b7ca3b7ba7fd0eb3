"""How a replacement reaches PyTorch's own code, and how it knows that nobody has changed it.

Upstream code is named as in an entry point: "torch.fx.graph:Graph.create_node".
"""

import sys

from fastfx.torch.upstream.fingerprints import known_names

cimport cython
from cpython.object cimport PyObject, PyTypeObject

from fastfx.ir.layout cimport _PyType_Lookup, own_attributes

cdef dict ORIGINALS = {}
cdef object MODULES = sys.modules


@cython.final
cdef class Original:
    """One upstream function or descriptor, fastfx's replacement, and a count of hand-overs.

    `function` is None until a part that lists it has been recognised. It is never cleared, so a
    replacement that is still running, or that somebody kept, works after `uninstall()`.
    """

    def __cinit__(self, str name not None):
        self.name = name
        self.reasons = {}
        self.module, _, qualname = name.partition(":")
        self.attribute = sys.intern(qualname.rpartition(".")[2])

    cpdef object because(self, str reason):
        """Do as `hand_over`, and count the reason, which `fastfx run --report` prints."""
        self.reasons[reason] = self.reasons.get(reason, 0) + 1
        return self.hand_over()

    def __call__(self, /, *args, **kwargs):
        """Count a hand-over and call PyTorch's function."""
        return self.hand_over()(*args, **kwargs)


cpdef Original original(str name):
    """The one record for an upstream name. Fetch it once, when the module is imported."""
    if name not in ORIGINALS:
        ORIGINALS[name] = Original(name)
    return ORIGINALS[name]


def handed_over():
    """Return the records of the replacements that have called PyTorch's own code, by name."""
    return [each for _, each in sorted(ORIGINALS.items()) if each.handovers]


cdef bint overrides(instance, str attribute) except -1:
    """Whether an object has an attribute of its own that hides its class's."""
    cdef dict attributes = own_attributes(instance)
    return attributes is not None and attribute in attributes


cdef bint is_defined(str name) except -1:
    """Whether a name leads to something in a module that is imported."""
    module, _, qualname = name.partition(":")
    found = MODULES.get(module)
    for step in qualname.split("."):
        if not hasattr(found, step):
            return False
        found = getattr(found, step)
    return True


cdef inline bint is_expected(Original expected, PyObject* found) noexcept:
    if found == NULL or found == <PyObject*>None:
        # Absent from this release of torch, which is right only if it was never seen.
        return expected.function is None
    return found == <PyObject*>expected.function or found == <PyObject*>expected.replacement


@cython.final
cdef class Guard:
    """Tells whether the upstream code that a replacement inlines would really be what runs.

    It holds while each name leads to PyTorch's function or to fastfx's replacement for it, and so
    fails for an override in a subclass or an instance, and for a later monkeypatch. A name that
    some releases lack must be listed by a part, which tells it from a misspelt one.
    """

    def __cinit__(self, *names):
        for name in names:
            if name not in known_names() and not is_defined(name):
                raise ValueError(f"a guard names {name}, which PyTorch does not define")
        self.methods = tuple([original(name) for name in names if "." in name.partition(":")[2]])
        self.functions = tuple(
            [original(name) for name in names if original(name) not in self.methods]
        )

    cdef bint inspect_class(self, PyTypeObject* cls) noexcept:
        cdef Original method
        for each in self.methods:
            method = <Original>each
            if not is_expected(method, _PyType_Lookup(cls, method.attribute)):
                return False
        # Read last, because it is a look-up that gives a class its tag.
        cdef unsigned int tag = version_tag(cls)
        self.passed[tag % REMEMBERED_CLASSES] = tag
        return True

    cdef bint functions_hold(self) except -1:
        """Whether the module-level functions among the names are still in place."""
        cdef Original function
        for function in self.functions:
            found = getattr(MODULES.get(function.module), function.attribute, None)
            if not is_expected(function, <PyObject*>found):
                return False
        return True

    cpdef bint holds(self, object instance) except -1:
        """Whether neither `instance`, its class nor a module has changed any of the names."""
        if not self.holds_for_class_of(instance):
            return False
        cdef dict attributes = own_attributes(instance)
        if attributes:
            for method in self.methods:
                if (<Original>method).attribute in attributes:
                    return False
        return not self.functions or self.functions_hold()
