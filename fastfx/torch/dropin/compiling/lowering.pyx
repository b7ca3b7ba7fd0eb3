"""The helpers that Inductor calls for every operation of every loop that it lowers or generates."""

import torch
from torch._inductor import utils, virtualized
from torch._inductor.codegen import common
from torch._inductor.ir import TensorBox

cimport cython

from fastfx.torch.upstream.originals cimport Original, original

cdef Original SET_UP_DTYPES = original(
    "torch._inductor.dtype_propagation:DtypePropagationOpsHandler.__init__"
)
cdef Original PROMOTED_DTYPE = original("torch._inductor.lowering:get_promoted_dtype")
cdef object THREAD = virtualized.threadlocal
cdef dict PROMOTIONS = {}
cdef tuple last_set_up = ()


def set_up_dtype_rules(self):
    """Give the one handler its rules only if they have changed, not at each `Handler()`."""
    global last_set_up
    rules, operations = utils.op_dtype_propagation_rules, len(common.pointwise_overrides_data)
    if (self, rules, operations) != last_set_up:
        SET_UP_DTYPES.because("new rules")(self)
        last_set_up = (self, dict(rules), operations)


cdef object promotion_class(operand):
    """All that type promotion looks at in an operand, or None if that is not known."""
    cls = type(operand)
    if cls is TensorBox:
        return operand.get_dtype(), len(operand.get_size()) == 0
    return cls if cls is int or cls is float or cls is bool else None


def promoted_dtype(*operands, **options):
    """Remember promotions, for which PyTorch makes a tensor of each operand's dtype and rank."""
    classes = [promotion_class(operand) for operand in operands]
    if None in classes:
        return PROMOTED_DTYPE.because("symbolic or constant operand")(*operands, **options)
    key = (torch.get_default_dtype(), *options.values(), *classes)
    dtype = PROMOTIONS.get(key)
    if dtype is None:
        dtype = PROMOTIONS[key] = PROMOTED_DTYPE.because("first use")(*operands, **options)
    return dtype


@cython.final
cdef class Restore:
    """Puts back the earlier value of one of `V`'s variables, at the end of a `with`."""

    cdef object key, value

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        setattr(THREAD, self.key, self.value)


def set_handler(self, value):
    cdef Restore restore = Restore.__new__(Restore)
    restore.key, restore.value = self._key, self._get_handler(False)
    setattr(THREAD, restore.key, value)
    return restore
