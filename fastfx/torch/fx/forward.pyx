"""A GraphModule's `forward` that has its source and has not been compiled yet.

It is compiled code for more than speed: it may be woken where Dynamo captures every Python frame.
"""

from types import MethodType

cimport cython

from torch._C._dynamo.eval_frame import set_eval_frame


@cython.final
cdef class PendingForward:
    """Stands in its class until anybody looks at it, and then puts the real function there.

    Those who read a class's `__dict__`, as Dynamo and `inspect.getattr_static` do, get this
    object itself, so it also passes for the function.
    """

    cdef object __weakref__
    cdef object owner
    cdef str source
    cdef str filename
    cdef dict scope
    cdef object prepare
    cdef object function

    def __cinit__(self, owner, str source, str filename, dict scope not None, prepare):
        """`scope` becomes the function's globals, and `prepare`, if any, is given its code."""
        self.owner = owner
        self.source = source
        self.filename = filename
        self.scope = scope
        self.prepare = prepare

    cdef object resolve(self):
        if self.function is None:
            function = self.define()
            if self.function is None:  # Another thread may have been quicker.
                self.function = function
        if self.owner.__dict__.get("forward") is self:
            self.owner.forward = self.function
        return self.function

    cdef object define(self):
        cdef dict defined = {}
        code = compile(self.source, self.filename, "exec", dont_inherit=True)
        capturing = set_eval_frame(None)
        try:
            exec(code, self.scope, defined)
        except AttributeError as error:
            # nn.Module would swallow it, and report that there is no `forward`.
            raise RuntimeError(f"the generated forward cannot be defined: {error}") from error
        finally:
            set_eval_frame(capturing)
        function = defined.pop("forward")
        self.scope.update(defined)
        if self.prepare is not None:
            self.prepare(function.__code__)
        return function

    def __get__(self, instance, owner):
        function = self.resolve()
        return function if instance is None else MethodType(function, instance)

    def __call__(self, /, *args, **kwargs):
        return self.resolve()(*args, **kwargs)

    def __getattribute__(self, name):
        return getattr(self.resolve(), name)

    def __setattr__(self, name, value):
        setattr(self.resolve(), name, value)

    def __delattr__(self, name):
        delattr(self.resolve(), name)

    def __repr__(self):
        return repr(self.resolve())

    # `__getattribute__` answers first. These let a static look-up find what a function has.

    @property
    def __code__(self):
        return self.resolve().__code__

    @property
    def __defaults__(self):
        return self.resolve().__defaults__

    @property
    def __kwdefaults__(self):
        return self.resolve().__kwdefaults__

    @property
    def __annotations__(self):
        return self.resolve().__annotations__

    @property
    def __globals__(self):
        return self.resolve().__globals__

    @property
    def __closure__(self):
        return self.resolve().__closure__

    @property
    def __name__(self):
        return self.resolve().__name__

    @property
    def __qualname__(self):
        return self.resolve().__qualname__
