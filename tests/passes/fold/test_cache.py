"""When the cache of folds makes a new one, and when it lets the original run."""

import random
from types import SimpleNamespace

from fastfx.passes.fold.cache import FoldCache


class Model:
    def __init__(self):
        self.version = self.folds = 0

    def fold(self, key):
        self.folds += 1
        version = self.version
        return SimpleNamespace(key=key, is_current=lambda: self.version == version)


def test_a_fold_is_kept_until_it_is_out_of_date():
    cache, model = FoldCache(8), Model()
    first, other = cache.for_call("a", model.fold), cache.for_call("b", model.fold)
    assert cache.for_call("a", model.fold) is first and cache.peek("b") is other
    model.version += 1
    assert cache.for_call("a", model.fold).is_current() and cache.peek("b") is None


def test_folds_that_are_never_used_again_become_rare_and_come_back():
    cache, model = FoldCache(), Model()
    for model.version in range(3000):
        cache.for_call(None, model.fold)
    assert model.folds < 25
    assert [cache.for_call(None, model.fold) for _ in range(1100)][-1].is_current()


def test_a_full_cache_does_not_fold_for_every_new_key():
    cache, model, draw = FoldCache(8), Model(), random.Random(0)
    for _ in range(3000):
        key = draw.randrange(32)
        fold = cache.for_call(key, model.fold)
        assert fold is None or fold.key == key
    assert model.folds < 25
    assert cache.current("new", model.fold).key == "new"


def test_without_a_capacity_every_key_is_folded_at_once():
    cache, model = FoldCache(), Model()
    assert all(cache.for_call(key, model.fold) for key in range(100))
