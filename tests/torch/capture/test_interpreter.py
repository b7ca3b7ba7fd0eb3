"""The interpreter gives what Python does, or refuses. Its instructions differ with each release."""

import builtins
import inspect
from types import FunctionType

import pytest

from fastfx.torch.capture.interpreter import Frame, Untraceable


class Evaluator:
    """Answers a frame's questions by doing what Python would."""

    truth, attribute = staticmethod(bool), staticmethod(getattr)
    own = contents = plain = staticmethod(lambda value: value)
    state = property(lambda self: self)

    def is_same(self, first, second):
        return first is second

    def unpack(self, value, count):
        return list(value)

    def global_value(self, function, name):
        return function.__globals__.get(name, getattr(builtins, name, None))

    def call(self, callee, args, kwargs=None):
        if type(callee) is not FunctionType:
            return callee(*args, **(kwargs or {}))
        bound = inspect.signature(callee).bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        free = [cell.cell_contents for cell in callee.__closure__ or ()]
        names = bound.arguments | dict(zip(callee.__code__.co_freevars, free, strict=True))
        return Frame(self, callee, callee.__code__, names).run()


def gather(*args, **kwargs):
    return args, kwargs


def loops(a, b):
    total, seen = 0, []
    for index, item in enumerate(range(a + 4)):
        if item == 1:
            continue
        for other in (a, b):
            if other > item:
                break
            total += other * index
        seen.append(total)
    while total > 3:
        total //= 2
    return total, seen


def swaps(a, b):
    a, b = b, a
    a, b, c = b, a + 1, a
    d = e = a - c
    (f, g), h = (d, e), b
    return a, b, c, f, g, h


def assigns(a, b):
    items = [a, b, 3, 4]
    items[0] = 7
    items[1] += a
    items[2:] = [b]
    items[:1] += [a]
    return items, items[1:], items[::2], items[a:-1]


def augments(a, b):
    a += 1
    a *= 3
    a -= b
    a **= 2
    a %= 7
    a <<= 2
    a >>= 1
    a |= 8
    a &= 13
    a ^= 5
    a /= 2
    return a


class Parent:
    def method(self, a, *, b=1):
        return a * b


class Child(Parent):
    def method(self, a, b):
        return super().method(a, b=b) + super(Child, self).method(a)  # noqa: UP008


LISTED = [
    loops,
    swaps,
    assigns,
    augments,
    lambda a, b: Child.method(Child(), a, b),
    lambda a, b: (a + b, a - b, a * b, a / 2, a // 2, a % 2, a**b, -a, ~a, a << b, a >> b),
    lambda a, b: (a & b, a | b, a ^ b, a < b, a <= b, a == b, a != b, a > b, a >= b, 0 < a < b),
    lambda a, b: (a and b, a or b, not a, not not a, not a < b, a if b else -1),  # noqa: SIM208
    lambda a, b: (a is None, a is not None, 1 if a is None else 2, 1 if b is not None else 2),
    lambda a, b: (a in (0, 5), a not in [b, 1], {"a": a, "b": b}, {a: b}, {}, [], [1, 2, 3]),
    lambda a, b: (gather(a, key=b), gather(*[a, b], 1), gather(a, *(b,), **{"c": a}, d=b)),
    lambda a, b: (gather(*(a, b)), gather(**{"c": a}), (*[a], b), "a b".split(" ", maxsplit=a)),
    lambda a, b: [item * b for item in range(a + 2) if item != 1],
    lambda a, b: ([[a + i * j for j in range(b)] for i in range(3)], [-a for a in (b, 2)], a),
]


@pytest.mark.parametrize("function", LISTED)
def test_listed_code_gives_what_python_does(function):
    for args in [(0, 0), (0, 2), (1, 2), (3, 1)]:
        assert repr(Evaluator().call(function, args)) == repr(function(*args))


def catches(a):
    try:
        return 1 / a
    except ZeroDivisionError:
        return 0


def sets_global(a):
    global LISTED
    LISTED = a


def sets_attribute(a):
    Parent.method = a


def counter():
    count = 0

    def step(a):
        nonlocal count
        count += a

    return step


def generates(a):
    yield a


def imports(a):
    import random

    return random.random()


UNLISTED = [catches, sets_global, sets_attribute, counter(), generates, imports]


@pytest.mark.parametrize("function", [*UNLISTED, lambda a: lambda: a, lambda a: (i for i in [a])])
def test_other_code_is_refused(function):
    with pytest.raises(Untraceable):
        Evaluator().call(function, [1])
