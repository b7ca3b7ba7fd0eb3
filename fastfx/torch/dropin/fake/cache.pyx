"""FakeTensorMode's handler: a cache hit from end to end. Misses are PyTorch's to compute."""

import torch
from torch._subclasses import fake_tensor as upstream
from torch._subclasses._fake_tensor_utils import _CacheKeyState
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    _DispatchCacheKey,
    _DispatchCacheValidEntry,
)

from fastfx.torch.dropin.fake import verification
from fastfx.torch.upstream.recognition import variant

from fastfx.torch.dropin.fake.handlers cimport (
    count_call,
    handle,
    has_dispatch_rule,
    is_verifying,
)
from fastfx.torch.dropin.fake.keys cimport CacheKey, key_of
from fastfx.torch.dropin.fake.outputs cimport can_make_output, make_output
from fastfx.torch.dropin.fake.shortcuts cimport (
    can_record,
    count_hits,
    note_miss,
    record,
    shortcut_for,
)
from fastfx.torch.dropin.fake.tensors cimport can_make_fakes, device_of
from fastfx.torch.upstream.logs cimport is_debugging
from fastfx.torch.upstream.originals cimport Guard, Original, original

cdef str MODE = "torch._subclasses.fake_tensor:FakeTensorMode."
cdef str HANDLER = "FakeTensorMode.__torch_dispatch__"
cdef Original DISPATCH = original(MODE + "__torch_dispatch__")
cdef Guard PLAIN_MODE = Guard(
    MODE + "dispatch",
    MODE + "is_our_fake",
    MODE + "_cached_dispatch_impl",
    MODE + "_cache_key",
    MODE + "_prep_args_for_hash",
    MODE + "_output_from_cache_entry",
    MODE + "_get_output_tensor_from_cache_entry",
)
cdef Guard PLAIN_HANDLER = Guard(MODE + "__torch_dispatch__")
cdef Guard PLAIN_MISSES = Guard(MODE + "_dispatch_impl")

cdef object C = torch._C, Key = C.DispatchKey
cdef object FAKE = C._TorchDispatchModeKey.FAKE
cdef object DEVICE = torch.ops.prim.device.default, LOG = upstream.log
cdef tuple ABOVE_PYTHON = (Key.AutogradFunctionality, Key.PythonTLSSnapshot, Key.PreDispatch)
cdef bint OUTPUT_TAKES_FUNC = variant(MODE + "_output_from_cache_entry") < (2, 15)


def torch_dispatch(self, func, types, args=(), kwargs=None):
    return handle(dispatch, DISPATCH, self, func, types, args, kwargs)


cdef dispatch(mode, func, types, tuple args, object kwargs):
    if not is_plain(mode) or C._get_dispatch_mode(FAKE) is not None:
        note_miss()
        return DISPATCH.because("an unusual mode")(mode, func, types, args, dict(kwargs))
    if func is DEVICE and len(args) == 1 and type(args[0]) is FakeTensor:
        count_call(HANDLER)
        return device_of(args[0])
    if not uses_cache(mode):
        note_miss()
        return DISPATCH.because("the cache is off")(mode, func, types, args, dict(kwargs))
    cdef CacheKey key = key_of(mode, func, args, kwargs)
    reason = key.obstacle
    if reason is None:
        stock_key = _DispatchCacheKey(tuple(key.items))
        entry = look_up(key, stock_key)
        result = answer(key, stock_key, entry, args, kwargs)
        if result is not NotImplemented:
            return result
        is_static_bypass = entry is not None and key.symbols is None
        if is_static_bypass and can_record(func) and PLAIN_MISSES.holds(mode):
            stock = DISPATCH.because("an uncached view, seen for the second time")
            return record(entry, stock, (mode, func, types, args, dict(kwargs)), args[0])
        reason = "a cache miss" if entry is None else f"not cacheable: {entry.reason}"
    note_miss()
    return DISPATCH.because(reason)(mode, func, types, args, dict(kwargs))


cdef answer_directly(func, tuple args, dict kwargs):
    """Return what calling `func` would, without the dispatcher, or NotImplemented.

    For another mode's handler, with Dynamo and torch function modes off. It takes a fake mode that
    is next in line, and a cached result that C++ would pass on as it is.
    """
    mode = C._get_dispatch_mode(FAKE)
    if mode is None or C._len_torch_dispatch_stack() != 1:
        return NotImplemented
    if has_dispatch_rule(func) or not PLAIN_HANDLER.holds(mode) or not is_plain(mode):
        return NotImplemented
    if func is DEVICE and len(args) == 1 and type(args[0]) is FakeTensor:
        count_call(HANDLER)
        return device_of(args[0])
    for dispatch_key in ABOVE_PYTHON:
        if not C._dispatch_tls_is_dispatch_key_excluded(dispatch_key):
            return NotImplemented
    if not uses_cache(mode):
        return NotImplemented
    cdef CacheKey key = key_of(mode, func, args, kwargs)
    if key.obstacle is not None:
        return NotImplemented
    stock_key = _DispatchCacheKey(tuple(key.items))
    entry = look_up(key, stock_key)
    if type(entry) is _DispatchCacheValidEntry and not passes_unchanged(func, entry):
        return NotImplemented
    return answer(key, stock_key, entry, args, kwargs)


cdef bint passes_unchanged(func, entry) except -1:
    """Whether C++ would return a result as it is. It makes a list of a tuple for `Tensor[]`."""
    for info in entry.output_infos:
        if info.metadata is None and info.inplace_idx is None:
            return False
    return not entry.is_output_tuple or len(func._schema.returns) > 1


cdef inline bint is_plain(mode) except -1:
    return PLAIN_MODE.holds(mode) and not is_debugging(LOG)


cdef inline bint uses_cache(mode) except -1:
    return mode.cache_enabled and not mode.cache_crosscheck_enabled and can_make_fakes(mode)


cdef look_up(CacheKey key, stock_key):
    if key.symbols is None:
        return FakeTensorMode.cache.get(stock_key)
    shape_env = key.mode.shape_env
    return None if shape_env is None else shape_env.fake_tensor_cache.get(stock_key)


cdef answer(CacheKey key, stock_key, entry, tuple args, dict kwargs):
    """Make a call's result from its cache entry. NotImplemented if the entry does not tell it."""
    mode, func = key.mode, key.items[0]
    if type(entry) is not _DispatchCacheValidEntry:
        shortcut = shortcut_for(entry)
        if shortcut is None or not PLAIN_MISSES.holds(mode):
            return NotImplemented
        info, hits = shortcut
        result = make_output(mode, info, stock_key, args)
        FakeTensorMode.cache_bypasses[entry.reason] += 1
        count_hits(hits, result, info)
    elif not can_make_outputs(key, entry, stock_key):
        state = _CacheKeyState(mode.shape_env)
        state.sym_node_lookup.update(key.symbols or ())
        if OUTPUT_TAKES_FUNC:
            result = mode._output_from_cache_entry(state, entry, stock_key, func, args)
        else:
            result = mode._output_from_cache_entry(state, entry, stock_key, args)
        count_hits(1, None, None)
    elif entry.is_output_tuple:
        infos = entry.output_infos
        result = tuple([make_output(mode, info, stock_key, args) for info in infos])
        count_hits(1, None, None)
    else:
        info = entry.output_infos[0]
        result = make_output(mode, info, stock_key, args)
        count_hits(1, result, info)
    count_call(HANDLER)
    if is_verifying():
        verification.check_hit(mode, func, args, kwargs, stock_key, result)
    return result


cdef bint can_make_outputs(CacheKey key, entry, stock_key) except -1:
    for info in entry.output_infos:
        if not can_make_output(key.mode, info, stock_key, key.symbols is not None):
            return False
    return True
