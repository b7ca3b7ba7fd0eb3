"""The effect tables, checked against what NumPy really does."""

import functools
import itertools
import warnings

import numpy as np
import pytest

from fastfx.analysis.dialect import ALL, UNKNOWN
from fastfx.numpy import effects
from fastfx.numpy.sizes import allocated_size


def samples():
    """Argument lists, some of which each function accepts."""
    makers = [
        lambda: np.array([[2.0, 1.0], [1.0, 3.0]]),
        lambda: np.array([1, 0]),
        lambda: np.array([1.0, 0.0]),
        lambda: np.array(1.0),
    ]
    others = [*makers, lambda: 0, lambda: 1, lambda: -1, lambda: float, lambda: [np.ones(2)]]
    for first in [*makers, others[-1]]:
        yield (first(),)
        for second in others:
            yield first(), second()
        for second, third in itertools.product(others[1:6:2], repeat=2):
            yield first(), second(), third()
    # For those that take axes, a subscript, a window, a divisor, a percentage or bytes.
    square, indices = makers[:2]
    yield square(), 0, 1
    yield square(), 1, 0, 1
    yield square(), indices().reshape(2, 1), 1
    yield square(), indices().reshape(2, 1), 7.0, 1
    yield "ij->ji", square()
    yield np.ones((2, 2, 2)), 2
    yield (np.array([3, 5], np.uint8),)
    yield ([np.ones((2, 2)), np.ones((2, 2))],)
    yield [np.array([True, False])], [np.ones(2)]
    yield indices(), (2, 2)
    yield 1.0, 8.0, 4
    yield 3, 1.0
    yield (3,)
    yield np.ones(3), np.ones(3)


def arrays_in(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def check_claims(effect_of, call):
    accepted = 0
    for args in samples():
        effect = effect_of(args, {})
        before = [[array.tobytes() for array in arrays_in(arg)] for arg in args]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results = arrays_in(call(*args))
        except Exception:
            continue
        accepted += not effect.unknown
        for at, arg in enumerate(args):
            if not effect.unknown and at not in effect.writes:
                assert [array.tobytes() for array in arrays_in(arg)] == before[at], args
            if not effect.unknown and effect.aliases != ALL and at not in effect.aliases:
                pairs = itertools.product(results, arrays_in(arg))
                assert not any(np.shares_memory(*pair) for pair in pairs), args
    assert accepted, "no sample suits it"


@pytest.mark.parametrize("name", " ".join(effects._FUNCTIONS.values()).split())
def test_functions(name):
    function = functools.reduce(getattr, name.split("."), np)
    check_claims(functools.partial(effects.function_effect, function), function)


@pytest.mark.parametrize("name", sorted({*effects._METHODS, *effects._METHOD_OUT}))
def test_methods(name):
    check_claims(functools.partial(effects.method_effect, name), getattr(np.ndarray, name))


@pytest.mark.parametrize("function", [np.add, np.modf, np.add.outer, np.add.reduce, np.float64])
def test_ufuncs_and_scalar_types(function):
    check_claims(functools.partial(effects.function_effect, function), function)


@pytest.mark.parametrize(
    ("function", "kwargs"),
    [
        (np.frompyfunc(print, 1, 1), {}),
        (np.vectorize(abs), {}),
        (np.add.at, {}),
        (np.random.shuffle, {}),
        (np.random.seed, {}),
        (np.median, {"overwrite_input": True}),
        (np.nan_to_num, {"copy": False}),
    ],
)
def test_calls_that_may_write_are_unknown(function, kwargs):
    assert effects.function_effect(function, (np.ones(2),), kwargs) == UNKNOWN


def test_keywords_that_change_the_effect():
    a = np.ones(2)
    assert effects.function_effect(np.array, (a,), {"copy": None}).aliases
    assert effects.method_effect("astype", (a, float), {"copy": False}).aliases
    assert effects.function_effect(np.clip, (a, 0, 1), {"out": a}).writes
    assert effects.function_effect(np.average, (a,), {"returned": True}).container
    draw = effects.function_effect(np.random.default_rng().random, (2, float, a), {})
    assert draw.random and 2 in draw.writes


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (np.zeros, ((3, 5),)),
        (np.eye, (3, 4)),
        (np.arange, (2, 12, 2)),
        (np.linspace, (0, 1, 7)),
        (np.add, (np.ones((3, 1)), np.ones(4))),
        (np.matmul, (np.ones((2, 3, 1)), np.ones((1, 4)))),
        (np.kron, (np.ones(3), np.ones(4))),
        (np.repeat, (np.ones(3), 4)),
        (np.tile, (np.ones(3), (2, 2))),
    ],
)
def test_estimates(function, args):
    assert allocated_size(function, args, {}) == function(*args).nbytes
