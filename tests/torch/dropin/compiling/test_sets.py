"""OrderedSet's operators give the same elements in the same order, off and on."""

import operator
import random

import torch
from torch.utils._ordered_set import OrderedSet

REPLACED = [f"torch.utils._ordered_set:OrderedSet.__{name}__" for name in ("or", "and", "sub")]

OPERATORS = [operator.or_, operator.and_, operator.sub]


class Subclass(OrderedSet):
    pass


def test_random_sets(off_and_on):
    def work():
        rng, results = random.Random(0), []
        for _ in range(300):
            # 1 and 1.0 are equal, and show from which side an element was taken.
            left = rng.choice([OrderedSet] * 5 + [Subclass])(
                rng.sample(range(12), rng.randint(0, 9))
            )
            floats = map(float, rng.sample(range(12), rng.randint(0, 9)))
            right = rng.choice([OrderedSet] * 5 + [Subclass, set, list])(floats)
            results += [repr((function(left, right), left, right)) for function in OPERATORS]
        return results

    stock, fast = off_and_on(work)
    assert fast == stock


def test_dynamo_traces_them_in_a_users_code(switch):
    def function(x):
        a, b = OrderedSet([1, 2, 3]), OrderedSet([3, 4])
        return x + len(a | b) * 100 + len(a & b) * 10 + len(a - b)

    torch.compiler.reset()
    assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(())) == 412
