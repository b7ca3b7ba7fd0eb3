"""What NumPy's functions and array methods do. Whatever is not listed here is unknown."""

from __future__ import annotations

import functools
import inspect
from dataclasses import replace
from typing import Any

import numpy as np

from fastfx.analysis.dialect import ALL, PURE, RANDOM, UNKNOWN, VIEW, Effect
from fastfx.analysis.python_effects import python_effect, words

_GROWS = Effect(grows=True)
_ALIASES = Effect(aliases=ALL)
_MANY = Effect(container=True)
_MANY_VIEWS = Effect(aliases=ALL, container=True)

_FUNCTIONS = {
    PURE: """all allclose amax amin any append argmax argmin argsort argwhere array_equal average
        bincount clip column_stack concatenate convolve copy corrcoef correlate count_nonzero cov
        cross cumprod cumsum delete dstack empty_like flatnonzero full_like geomspace hamming
        hanning hstack inner insert interp isclose isin logspace max mean median min nanmax
        nanmean nanmin nanstd nansum nanvar ndim ones_like percentile polyval prod ptp quantile
        resize result_type roll searchsorted sinc size sort stack std sum take take_along_axis
        tensordot trace tril triu var vdot vstack zeros_like pad array nan_to_num
        angle bartlett blackman diagflat digitize kaiser nanargmax nanargmin nancumprod nancumsum
        nanmedian nanprod packbits partition argpartition select unpackbits vander
        fft.fft fft.fftfreq fft.fftshift fft.ifft fft.ifftshift fft.irfft fft.rfft fft.rfftfreq
        linalg.cholesky linalg.det linalg.eigvals linalg.eigvalsh linalg.inv linalg.matrix_rank
        linalg.multi_dot linalg.norm linalg.pinv linalg.solve""",
    _GROWS: "arange dot empty eye full identity kron linspace ones outer repeat tile tri zeros",
    Effect(container=True, grows=True): "where",
    _MANY: """nonzero shape unique diag_indices tril_indices triu_indices gradient unravel_index
        linalg.eig linalg.eigh linalg.lstsq linalg.qr linalg.slogdet linalg.svd""",
    # Each may return its input or a view of it, if only for some arguments.
    _ALIASES: """around block asanyarray asarray ascontiguousarray asfortranarray broadcast_to
        diag diagonal diff einsum expand_dims flip fliplr flipud imag moveaxis ravel real reshape
        rollaxis rot90 round squeeze swapaxes transpose linalg.matrix_power
        fft.fft2 fft.fftn fft.ifft2 fft.ifftn lib.stride_tricks.sliding_window_view""",
    _MANY_VIEWS: """array_split atleast_1d atleast_2d atleast_3d broadcast_arrays dsplit hsplit
        meshgrid split vsplit""",
    Effect(writes=(0, "dst", "a", "arr")): "copyto fill_diagonal place put put_along_axis putmask",
}
# Some NumPy versions give these no signature to read the position of `out` from.
_OUT_POSITIONS = {np.dot: 2, np.concatenate: 2}

# Read-only methods, by the position at which they take `out`, counting the array itself.
_METHODS_BY_OUT = {
    1: "conj conjugate",
    2: "all any argmax argmin dot max min round",
    3: "clip compress cumprod cumsum mean prod std sum take var",
    5: "trace",
}
_METHODS = {
    **dict.fromkeys(["argsort", "item", "repeat", "searchsorted", "tobytes"], PURE),
    # `flatten` copies an array, but a graph with no module may be running on tensors.
    **dict.fromkeys(["conj", "conjugate", "diagonal", "flatten", "ravel", "reshape"], VIEW),
    **dict.fromkeys(["squeeze", "swapaxes", "transpose", "view"], VIEW),
    **dict.fromkeys(["fill", "partition", "put", "sort"], Effect(aliases=(0,), writes=(0,))),
    "astype": PURE,
    "copy": Effect(aliases=(0,), joins=True),
    **dict.fromkeys(["nonzero", "tolist"], _MANY),
    "round": VIEW,
}
#: Queues, streams and loggers have these too, so the name alone does not tell what a call does.
AMBIGUOUS_METHODS = words("compress fill put take trace")
_METHOD_OUT = {name: at for at, names in _METHODS_BY_OUT.items() for name in names.split()}
_FIELDS = {
    **dict.fromkeys(["dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"], PURE),
    **dict.fromkeys(["T", "mT", "imag", "real"], VIEW),
}
_UFUNC_METHOD_OUT = {"accumulate": 3, "outer": 2, "reduce": 3, "reduceat": 4}
_RANDOM_STATES = (np.random.RandomState, np.random.Generator)
_RANDOM_WRITERS = ("shuffle", "permuted", "seed", "set_state")

# By identity, since a graph's targets need not be hashable.
_EFFECTS = {
    id(functools.reduce(getattr, name.split("."), np)): effect
    for effect, names in _FUNCTIONS.items()
    for name in names.split()
}


def function_effect(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
    """Return the effect of calling a function on these arguments, some of which are nodes."""
    owner = getattr(function, "__self__", None)
    if _asks_for_objects(args, kwargs):
        return UNKNOWN
    if id(function) in _EFFECTS:
        return _listed_effect(function, args, kwargs)
    if _is_numeric_ufunc(function):
        effect = _GROWS if function.nout == 1 else replace(_GROWS, container=True)
        return _with_out(effect, function.nin, args, kwargs)
    if _is_numeric_ufunc(owner) and function.__name__ in _UFUNC_METHOD_OUT:
        return _with_out(PURE, _UFUNC_METHOD_OUT[function.__name__], args, kwargs)
    if isinstance(owner, _RANDOM_STATES) and function.__name__ not in _RANDOM_WRITERS:
        fills = function.__name__.startswith(("random", "standard_"))
        return _with_out(RANDOM, 2 if fills else len(args), args, kwargs)
    if function is getattr and len(args) == 2 and isinstance(args[1], str):
        return _FIELDS.get(args[1], UNKNOWN)
    if isinstance(function, type) and np.sctypeDict.get(function.__name__) is function:
        return _ALIASES  # np.float32(array) is the array itself if that is float32.
    return python_effect(function) or UNKNOWN


def method_effect(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
    """Return the effect of an array's method. `args` starts with the array."""
    if _asks_for_objects(args, kwargs):
        return UNKNOWN
    if name in _METHOD_OUT:
        return _with_out(_METHODS.get(name, PURE), _METHOD_OUT[name], args, kwargs)
    if name == "astype" and (len(args) > 5 or kwargs.get("copy", True) is not True):
        return VIEW
    return _METHODS.get(name, UNKNOWN)


def _asks_for_objects(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether a call names the object dtype, whose arrays keep what is put in them."""
    return any(
        isinstance(value, type | str | np.dtype) and value in (object, np.object_, "O", "object")
        for value in (*args, kwargs.get("dtype"))
    )


def _listed_effect(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
    positions = _positions(function)

    def passed(name: str, default: bool) -> Any:
        position = positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name, default)

    if passed("overwrite_input", False) is not False:
        return UNKNOWN
    if function in (np.array, np.nan_to_num) and passed("copy", True) is not True:
        return _ALIASES if function is np.array else UNKNOWN
    if function is np.where and len(args) == 3:
        return _GROWS
    out = _OUT_POSITIONS.get(function, positions.get("out", len(args)))
    effect = _EFFECTS[id(function)]
    if passed("returned", False) is not False or passed("retstep", False) is not False:
        effect = replace(effect, container=True)
    return _with_out(effect, out, args, kwargs)


@functools.cache
def _positions(function: Any) -> dict[str, int]:
    """Return the position of each parameter that may be passed by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return {}
    return {p.name: at for at, p in enumerate(parameters) if p.kind <= p.POSITIONAL_OR_KEYWORD}


def _with_out(effect: Effect, first: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
    """Add the write to `out`, if it is passed by keyword or from position `first` on."""
    if kwargs.get("out") is None and (len(args) <= first or all(a is None for a in args[first:])):
        return effect
    out = (*range(first, len(args)), "out")
    aliases = ALL if effect.aliases == ALL else effect.aliases + out
    return replace(effect, aliases=aliases, writes=out)


def _is_numeric_ufunc(function: Any) -> bool:
    """Tell compiled ufuncs from those of `np.frompyfunc`, which run any Python code."""
    return isinstance(function, np.ufunc) and not function.__name__.endswith("(vectorized)")
