"""Making fake tensors: from a meta tensor, and as a snapshot of another fake tensor."""

import sys

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConfig, FakeTensorMode

from cpython.object cimport PyObject_SetAttr

from fastfx.torch.dropin.fake.handlers cimport holds_for_class, in_function_mode
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef Original NEW = original("torch._subclasses.fake_tensor:FakeTensor.__new__")
cdef Guard PLAIN_CLASS = Guard(
    "torch._subclasses.fake_tensor:FakeTensor.__new__",
    "torch._subclasses.fake_tensor:FakeTensor.__init__",
    "torch._subclasses.fake_tensor:FakeTensor.device",
    "torch._subclasses.fake_tensor:FakeTensor.fake_device",
)

cdef object C = torch._C, Key = C.DispatchKey
cdef object Tensor = torch.Tensor, Device = torch.device
cdef object CPU = Device("cpu"), META = Device("meta"), STRIDED = torch.strided
cdef object make_subclass = Tensor._make_subclass, detach = C.TensorBase.detach
cdef object layout_of = C.TensorBase.layout.__get__
cdef object is_exporting = torch.compiler.is_exporting
cdef object InKernelInvocation = getattr(C, "_InKernelInvocation", None)

# The attributes that a new fake tensor has as None, in PyTorch's order.
cdef tuple UNSET = ("constant", "pytype", "dispatch_keys", "real_tensor") + tuple([
    sys.intern(f"_{memo}_memo{suffix}")
    for memo in ("nonzero", "item", "unique", "unique_consecutive", "nested_int")
    for suffix in ("", "_vc", "_epoch")
])


cdef bint is_plain_fake(value) except -1:
    """Whether a value is a dense FakeTensor that stands for nothing more than its metadata."""
    return (
        type(value) is FakeTensor
        and value.dispatch_keys is None
        and layout_of(value) is STRIDED
        and not value.is_nested
        and not value.is_quantized
    )


cdef bint can_make_fakes(mode) except -1:
    """Whether `make_fake` and `in_kernel` would now do what PyTorch does for this mode."""
    return (
        holds_for_class(PLAIN_CLASS, FakeTensor)
        and not FakeTensorConfig.debug
        and not mode.in_kernel_invocation
        and not C._meta_in_tls_dispatch_include()
    )


cdef device_of(fake):
    """The device that a fake tensor reports just now."""
    return META if fake.fake_mode.in_kernel_invocation else fake._fake_device


cdef allocate(mode, meta, device, requires_grad):
    if not mode.allow_meta and device.type == "meta":
        return NEW.because("meta is not allowed").__func__(FakeTensor, mode, meta, device)
    fake = make_subclass(
        FakeTensor, meta, requires_grad, dispatch_device=True, device_for_backend_keys=device
    )
    if mode._allow_unsafe_data_ptr_access:
        C._set_warn_deprecated_on_mutable_data_ptr(fake)
    else:
        C._set_throw_on_mutable_data_ptr(fake)
    fake._fake_device = device
    fake.fake_mode = mode
    for name in UNSET:
        PyObject_SetAttr(fake, name, None)
    return fake


cdef make_fake(mode, meta, device, requires_grad):
    """Wrap a meta tensor as a fake tensor on `device`, which is that of another fake tensor."""
    fake = allocate(mode, meta, device, requires_grad)
    if tracks_leaks():
        fake.__init__()
    return fake


cdef bint tracks_leaks() except -1:
    """Whether export is keeping a list of fake tensors, to warn of those that outlive it."""
    return is_exporting() and torch._export.config.detect_non_strict_fake_tensor_leaks


def new(cls, *args, **kwargs):
    if (
        cls is FakeTensor
        and len(args) == 3
        and type(args[0]) is FakeTensorMode
        and type(args[1]) is Tensor
        and type(args[2]) is Device
        and sets_nothing(kwargs)
        and holds_for_class(PLAIN_CLASS, cls)
        and not FakeTensorConfig.debug
        and not in_function_mode()
        and args[1].is_meta
    ):
        mode, meta, device = args
        if device != CPU:
            device = FakeTensor._normalize_fake_device(device)
        return allocate(mode, meta, device, meta.requires_grad)
    return NEW.because("unusual arguments").__func__(cls, *args, **kwargs)


cdef bint sets_nothing(dict kwargs) except -1:
    for name, value in kwargs.items():
        if value is not None or name not in UNSET[:4]:
            return False
    return True


cdef in_kernel(mode, function, tuple args):
    """Call a function on fake tensors as if they were meta tensors."""
    with C._DisableTorchDispatch(), C._IncludeDispatchKeyGuard(Key.Meta):
        mode.in_kernel_invocation = True
        try:
            if InKernelInvocation is None:
                return function(*args)
            with InKernelInvocation():
                return function(*args)
        finally:
            mode.in_kernel_invocation = False


cdef snapshot(fake):
    """Return a detached alias of a plain fake tensor, as a node's `meta["val"]` holds it."""
    mode = fake.fake_mode
    with C._DisablePythonDispatcher():
        meta = in_kernel(mode, detach, (fake,))
    return make_fake(mode, meta, fake._fake_device, False)
