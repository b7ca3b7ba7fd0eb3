"""PyTorch's global and thread-local state, as far as it bears on a constant."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.backends import opt_einsum
from torch.nn import attention
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from fastfx.analysis.dialect import PURE, Effect, Mode

_accelerator = torch.accelerator.current_accelerator()
_DEVICE_TYPES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)

# Each of these can change the bits of a result, through its dtype or the kernel that is chosen.
# They are read by `torch._C._get_<name>`. A test checks that no setting of PyTorch's is missing.
ON_ANY_DEVICE = """deterministic_algorithms deterministic_algorithms_warn_only mkldnn_enabled
    mkldnn_deterministic nnpack_enabled flash_sdp_enabled math_sdp_enabled
    math_sdp_allow_fp16_bf16_reduction cpu_allow_fp16_reduced_precision_reduction
    native_aot_enabled native_aot_unconditional_masked"""
ON_ACCELERATORS = """default_device cudnn_enabled cudnn_benchmark cudnn_deterministic
    cudnn_depthwise_kernel miopen_immediate onednn_allow_tf32 cudnn_sdp_enabled fa3_sdp_enabled
    fa4_sdp_enabled mem_efficient_sdp_enabled overrideable_sdp_enabled sdp_priority_order
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    cublas_allow_fp16_accumulation blas_preferred_backend linalg_preferred_backend
    rocm_fa_preferred_backend sm_carveout_experimental cublaslt_prefer_grouped_gemm"""


def _readers(names: str, backend: str) -> list[Callable[[], Any]]:
    """Return the functions that read some settings, and a library's float32 precisions."""
    getters = (getattr(torch._C, f"_get_{name}", None) for name in names.split())
    precision = partial(torch._C._get_fp32_precision_getter, backend)
    return [*filter(None, getters), *(partial(precision, op) for op in ("matmul", "conv", "rnn"))]


def _einsum_readers() -> list[Callable[[], Any]]:
    """Read opt_einsum's flags from both places that hold them, since its `__getattr__` is slow."""
    holders = vars(opt_einsum), vars(vars(opt_einsum)["m"])
    return [partial(holder.get, name) for holder in holders for name in ("enabled", "strategy")]


_READERS = (
    torch.get_default_dtype,
    torch.get_num_threads,
    torch.backends.mha.get_fastpath_enabled,
    # PyTorch cannot be asked about `set_flush_denormal`, but it also governs Python's floats.
    lambda: sys.float_info.min / 2 == 0,
    *(_einsum_readers() if opt_einsum.is_available() else ()),
    *_readers(ON_ANY_DEVICE, "mkldnn"),
)
_ACCELERATOR_READERS = _readers(ON_ACCELERATORS, "cuda") if _accelerator else []

_SETS_ANY = Effect(unknown=True, stays=True, mode=Mode.ENTER)
# Dynamo spells both ends of an `sdpa_kernel` block alike, so no region can be told.
_REGION_EFFECTS: dict[Any, Effect] = {
    attention._backend_from_string: PURE,
    attention._sdpa_kernel: Effect(stays=True, mode=Mode.SWITCH),
}


def settings() -> tuple[Hashable, ...]:
    """Return a key that is equal whenever the same call would give the same bits."""
    key = [read() for read in _READERS]
    if _accelerator is not None:
        key += [_hashable(read()) for read in _ACCELERATOR_READERS]
        key.append(torch.cuda.is_initialized() and torch.cuda.current_device())
    for device_type in _DEVICE_TYPES:
        key.append(
            torch.is_autocast_enabled(device_type)
            and (torch.get_autocast_dtype(device_type), caches_casts(device_type))
        )
    if torch._C._len_torch_function_stack():
        key += [mode.device for mode in _function_modes() if type(mode) is DeviceContext]
    return tuple(key)


def caches_casts(device_type: str) -> bool:
    """Tell whether autocast keeps its casts of trainable float32 weights until its region ends."""
    return (
        torch.is_autocast_enabled(device_type)
        and torch.is_autocast_cache_enabled()
        and not torch.is_inference_mode_enabled()
    )


def _hashable(value: Any) -> Hashable:
    return tuple(value) if type(value) is list else value


def region_effect(target: Any) -> Effect | None:
    """Return the effect of a function that chooses kernels for the nodes after it, if it is one."""
    if type(target) is FunctionType and target in _REGION_EFFECTS:
        return _REGION_EFFECTS[target]
    module = str(getattr(target, "__module__", ""))
    return (
        _SETS_ANY
        if module.startswith("torch.backends") or target is attention.sdpa_kernel
        else None
    )


def is_transformed() -> bool:
    """Tell whether something records this thread's operations, or may change their results."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or (torch._C._len_torch_function_stack() and _has_function_mode())
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or forward_ad._current_level >= 0
        or parametrize._cache_enabled
        or modules._has_any_global_hook()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _has_function_mode() -> bool:
    """Tell whether a torch function mode is on, other than a default device."""
    return any(type(mode) is not DeviceContext for mode in _function_modes())


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operations from the caller's modes, such as a fake tensor mode."""
    with ExitStack() as stack:
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if _has_function_mode():
            stack.enter_context(torch._C.DisableTorchFunction())
        yield


@contextmanager
def computing_constants(*, keep_autocast: bool) -> Iterator[None]:
    """Make ordinary tensors with no history, which a later call may use in any grad mode."""
    was_caching = torch.is_autocast_cache_enabled()
    # The cache holds casts of weights as they were when the caller's region began.
    torch.set_autocast_cache_enabled(False)
    try:
        with ExitStack() as stack:
            stack.enter_context(unobserved())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if not keep_autocast:
                stack.enter_context(torch._C._DisableAutocast())
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _function_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]
