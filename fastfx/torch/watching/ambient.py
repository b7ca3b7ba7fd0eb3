"""PyTorch's global and thread-local state, as far as it bears on a constant."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from fastfx.torch.watching.modes import only_watches

_accelerator = torch.accelerator.current_accelerator()
_DEVICE_TYPES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)

# Each of these can change the bits of a result, through its dtype or the kernel that is chosen.
_SETTINGS: tuple[Callable[[], Hashable], ...] = (
    torch.get_default_dtype,
    torch.get_num_threads,
    torch._C._get_deterministic_algorithms,
    torch._C._get_mkldnn_enabled,
    torch._C._get_cudnn_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch.backends.mha.get_fastpath_enabled,
    *(
        partial(torch._C._get_fp32_precision_getter, backend, operation)
        for backend in ("mkldnn", "cuda")
        for operation in ("matmul", "conv")
    ),
)


def settings() -> tuple[Hashable, ...]:
    """Return a key that is equal whenever the same call would give the same bits."""
    key: list[Hashable] = [read() for read in _SETTINGS]
    for device_type in _DEVICE_TYPES:
        key.append(torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type))
    if torch._C._len_torch_function_stack():
        key += [mode.device for mode in _function_modes() if type(mode) is DeviceContext]
    return tuple(key)


def is_transformed() -> bool:
    """Tell whether something records this thread's operations, or may change their results."""
    return bool(
        (has_modes() and not _modes_only_watch())
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or forward_ad._current_level >= 0
        or parametrize._cache_enabled
        or modules._has_any_global_hook()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def has_modes() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def _modes_only_watch() -> bool:
    handlers = [type(mode).__torch_dispatch__ for mode in _get_current_dispatch_mode_stack()]
    handlers += [
        type(m).__torch_function__ for m in _function_modes() if type(m) is not DeviceContext
    ]
    return all(map(only_watches, handlers))


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operations from the caller's modes, such as a fake tensor mode."""
    with ExitStack() as stack:
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if any(type(mode) is not DeviceContext for mode in _function_modes()):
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
