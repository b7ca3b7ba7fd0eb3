"""Making the fake tensor for a real one, where that is a plain weight with static sizes."""

import sys

import torch
from torch import Tensor
from torch._logging._internal import trace_log
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.meta_utils import MetaConverter
from torch.nn import Parameter

from fastfx.torch.dropin.fake import verification

from fastfx.torch.dropin.fake.handlers cimport in_function_mode, is_verifying
from fastfx.torch.dropin.fake.tensors cimport can_make_fakes, make_fake
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str META_UTILS = "torch._subclasses.meta_utils:"
cdef Original FROM_REAL = original(
    "torch._subclasses.fake_tensor:FakeTensorConverter.from_real_tensor"
)
cdef Guard PLAIN_CONVERTER = Guard(
    META_UTILS + "MetaConverter.__call__", META_UTILS + "MetaConverter.meta_tensor"
)

cdef object C = torch._C, Key = C.DispatchKey, META = torch.device("meta")
cdef object copy_backend_meta = getattr(torch._utils, "copy_backend_meta", None)
cdef dict PLAIN_KEYS = {}


def from_real_tensor(
    self,
    fake_mode,
    t,
    make_constant=False,
    shape_env=None,
    *,
    source=None,
    symbolic_context=None,
    trace=True,
):
    if make_constant or shape_env is not None or symbolic_context is not None:
        reason = "a constant, or sizes that may be symbolic"
    elif not is_plain_setting(self, fake_mode) or (source is not None and trace_log.handlers):
        reason = "an unusual mode"
    elif not is_plain_weight(t) or (t.dim() == 0 and not self.export):
        reason = "not a plain weight"
    else:
        fake = self._get_memo(t)
        if fake is None:
            fake = convert(self.meta_converter, fake_mode, t)
        if fake is not None:
            return fake
        reason = "a storage that is shared"
    return FROM_REAL.because(reason)(
        self,
        fake_mode,
        t,
        make_constant,
        shape_env,
        source=source,
        symbolic_context=symbolic_context,
        trace=trace,
    )


cdef bint is_plain_setting(converter, mode) except -1:
    meta_converter = converter.meta_converter
    return (
        type(mode) is FakeTensorMode
        and converter is mode.fake_tensor_converter
        and type(meta_converter) is MetaConverter
        and PLAIN_CONVERTER.holds(meta_converter)
        and not meta_converter.copy_data
        and can_make_fakes(mode)
        and not in_function_mode()
        and not torch.is_inference_mode_enabled()
        and not C._dispatch_tls_is_dispatch_key_excluded(Key.Python)
        and not C._dispatch_tls_is_dispatch_key_included(Key.Functionalize)
        and C._functorch.peek_interpreter_stack() is None
    )


cdef bint is_plain_weight(tensor) except -1:
    """Whether a tensor is a dense leaf without a gradient, which fills a storage of its own."""
    if type(tensor) is not Parameter and type(tensor) is not Tensor:
        return False
    nested = sys.modules["torch.nested._internal.nested_tensor"]
    return (
        has_plain_keys(tensor)
        and tensor.is_leaf
        and tensor.grad is None
        and not tensor._is_view()
        and (not tensor.requires_grad or tensor.grad_dtype is tensor.dtype)
        and tensor.storage_offset() == 0
        and tensor.untyped_storage().nbytes() == tensor.nbytes > 0
        and not hasattr(tensor, "_is_buffer")
        and not (len(nested._tensor_symint_registry) and tensor in nested._tensor_symint_registry)
    )


cdef bint has_plain_keys(tensor) except -1:
    """Whether a tensor's dispatch keys are those of `torch.empty` on the CPU, CUDA or meta."""
    keys = C._dispatch_keys(tensor)
    raw = keys.raw_repr()
    if raw not in PLAIN_KEYS:
        PLAIN_KEYS[raw] = str(keys) in [
            f"DispatchKeySet({backend}, ADInplaceOrView, Autograd{backend}{autocast})"
            for backend in ("CPU", "CUDA", "Meta")
            for autocast in ("", f", Autocast{backend}")
        ]
    return PLAIN_KEYS[raw]


cdef convert(converter, mode, tensor):
    """Make and remember a weight's fake tensor. None if its storage has to be shared or resized."""
    describer, storage = converter.describer, tensor.untyped_storage()
    storage_id = describer.get_storage_id(storage)
    if storage_id in converter.storage_memo:
        return None
    with C._DisableTorchDispatch(), C._DisablePythonDispatcher():
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
    if meta.untyped_storage().nbytes() != storage.nbytes():
        return None
    device = tensor.device
    if device.type == "cuda":
        device = torch._subclasses.FakeTensor._normalize_fake_device(device)
    fake = make_fake(mode, meta, device, tensor.requires_grad)
    if type(tensor) is Parameter:
        fake._is_param = True
    if copy_backend_meta is not None:
        copy_backend_meta(tensor, fake, for_fake=True)
    if is_verifying():
        verification.check_conversion(FROM_REAL.function, mode, tensor, fake)
    converter.hit += 1
    converter.arg_cnt += 1
    converter.storage_memo[storage_id] = fake.untyped_storage()
    converter.tensor_memo[describer.get_tensor_id(tensor)] = fake
    return fake
