"""Random programs with views, writes, containers and random draws, and how to observe them."""

import operator
import random

import numpy as np

import fastfx


def bump(array):
    """Something that no dialect knows: it writes to its argument, and returns it."""
    array += 1
    return array


class NumpyKit:
    """The parts that programs are made of. Every value is a 2x2 array."""

    graph_class = fastfx.Graph
    module_class = fastfx.GraphModule
    wrap = staticmethod(lambda array: array)
    unwrap = staticmethod(lambda array: array)
    seed = staticmethod(np.random.seed)
    add, negative = np.add, np.negative

    def fresh(self, g, a, b):
        return [
            lambda: g.call_function(np.zeros, ((2, 2),)),
            lambda: g.call_method("copy", (a,)),
            lambda: g.call_function(np.maximum, (a, b)),
        ]

    def views(self, g, a):
        return [
            lambda: g.call_function(getattr, (a, "T")),
            lambda: g.call_function(np.ascontiguousarray, (a,)),
        ]

    def writes(self, g, a, b):
        return [
            lambda: g.call_function(np.negative, (b, a)),
            lambda: (g.call_function(np.copyto, (a, b)), a)[1],
            lambda: (g.call_method("sort", (a,)), a)[1],
        ]

    def draw(self, g):
        return g.call_function(np.random.normal, (), {"size": (2, 2)})

    def halves(self, g, a):
        return g.call_function(np.split, (a, 2))


def _step(kit, g, rng, a, b):
    call = g.call_function

    def rejoin():
        parts = call(operator.add, (kit.halves(g, a), kit.halves(g, b)))
        row = call(operator.getitem, (parts, rng.randrange(4)))
        if rng.random() < 0.3:
            call(operator.imul, (row, -1.0))
        return call(operator.sub, (a, row))

    def write_row():
        call(operator.setitem, (a, 0, call(operator.getitem, (call(kit.negative, (b,)), 1))))
        return a

    pure = [
        lambda: call(kit.negative, (a,)),
        lambda: call(operator.add, (a, b)),
        lambda: call(operator.mul, (a, rng.choice([2, 2.0, 0.0, -0.0]))),
        rejoin,
        *kit.fresh(g, a, b),
    ]
    views = [
        lambda: call(operator.getitem, (a, slice(0, 2))),
        lambda: g.call_method("reshape", (a, 2, 2)),
        lambda: call(operator.getitem, ([a, b], rng.randrange(2))),
        *kit.views(g, a),
    ]
    writes = [
        lambda: call(operator.iadd, (a, call(kit.negative, (b,)))),
        lambda: call(kit.add, (call(kit.negative, (b,)), 1.0), {"out": a}),
        write_row,
        *kit.writes(g, a, call(kit.negative, (b,))),
    ]
    rare = [lambda: kit.draw(g), lambda: call(bump, (a,))]
    return rng.choice(rng.choices([pure, views, writes, rare], [12, 5, 2.5, 1])[0])()


def random_module(kit, seed):
    """Return the same new module for the same seed. Two of its weights share memory."""
    rng = random.Random(seed)
    weights = {name: _array(kit, at) for at, name in enumerate("abc")}
    weights["tied"] = weights["a"].T
    g = kit.graph_class()
    inputs = [g.placeholder("x"), g.placeholder("y")]
    values = [*inputs, *(g.get_attr(name) for name in [*weights, "b"])]
    history = []
    for _ in range(rng.randrange(3, 25)):
        if history and rng.random() < 0.3:
            step = rng.choice(history)
        else:
            pool = rng.choice([values, values[2:], values[-3:]])
            step = rng.random(), rng.choice(pool), rng.choice(pool)
        history.append(step)
        values.append(_step(kit, g, random.Random(step[0]), *step[1:]))
    results = rng.sample(values[7:], 3)
    g.output(
        [r if rng.random() < 0.4 else g.call_function(kit.add, (r, inputs[0])) for r in results]
    )
    return kit.module_class(weights, g), weights


def _array(kit, seed):
    return kit.wrap(np.random.default_rng(seed).integers(-9, 9, (2, 2)).astype(float))


def observe(kit, module, weights, *, caller_writes=True, same_input=False):
    """Return all that three calls show. With `caller_writes`, the caller changes each result."""
    seen = []
    kit.seed(0)
    for call in range(3):
        x = _array(kit, 10 + call)
        y = x if same_input else _array(kit, 20 + call)
        results = module(x, y)
        for result in results:
            seen.append(kit.unwrap(result).tobytes())
            is_weight = any(
                np.shares_memory(*map(kit.unwrap, (result, w))) for w in weights.values()
            )
            if caller_writes or not is_weight:
                result += 1
        seen += [kit.unwrap(value).tobytes() for value in (x, y, *results, *weights.values())]
    return seen


def check_pass(kit, transform, seeds, *, copies=False, **options):
    """Assert that `transform`, from module to module, keeps results. Count the nodes it removes.

    With `copies`, the new module has its own copies of the weights that it reads.
    """
    removed = 0
    for seed in seeds:
        original, originals = random_module(kit, seed)
        module, weights = random_module(kit, seed)
        module = transform(module)
        module.graph.lint()
        removed += len(original.graph.nodes) - len(module.graph.nodes)
        if copies:
            weights = {name: getattr(module, name) for name in weights if hasattr(module, name)}
            originals = {name: originals[name] for name in weights}
        expected = observe(kit, original, originals, same_input=seed % 2, **options)
        assert observe(kit, module, weights, same_input=seed % 2, **options) == expected, seed
    return removed


def in_place(*passes):
    """Return a transform that runs passes on a module."""

    def transform(module):
        for step in passes:
            step(module)
        return module

    return transform
