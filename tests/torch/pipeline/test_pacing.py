import itertools

import pytest
import torch

import fastfx
from fastfx.torch.pipeline import runner
from fastfx.torch.pipeline.pacing import Pacer
from tests.torch.helpers import Squared, assert_same


def routed_share(pacer, route_seconds, *, folds=True, calls=4000):
    """Return the share of calls that take the route, where the original takes one second."""
    routed = 0
    for _ in range(calls):
        if pacer.rests():
            continue
        if pacer.is_originals_turn():
            pacer.time(1.0)
        else:
            routed += 1
            pacer.count(was_folded=folds)
            pacer.time(route_seconds)
    return routed / calls


def test_a_faster_route_is_kept():
    assert routed_share(Pacer(), 0.5) > 0.99


def test_a_slower_route_is_left_until_it_is_faster_again():
    pacer = Pacer()
    assert routed_share(pacer, 3.0) < 0.08 and pacer.is_route_slower
    assert routed_share(pacer, 0.5, calls=20_000) > 0.75 and not pacer.is_route_slower


def test_calls_that_fold_nothing_soon_stop_looking():
    assert routed_share(Pacer(), 1.0, folds=False) < 0.04


@pytest.mark.parametrize(("period", "is_due"), [(9, True), (1000, False)])
def test_a_route_that_folds_only_now_and_then_is_timed_as_soon(period, is_due):
    pacer = Pacer()
    pacer.warm_up()
    for call in range(1, 21):
        pacer.count(was_folded=call % period == 0)
    assert pacer.is_on_trial() == is_due


def test_a_much_slower_original_is_hardly_run():
    assert routed_share(Pacer(), 0.01, calls=500) == 498 / 500


@pytest.mark.parametrize("capture", [lambda module: module, torch.fx.symbolic_trace])
@torch.no_grad()
def test_a_fold_that_costs_more_than_it_saves_gives_way(capture, monkeypatch):
    readings = itertools.cycle([0, 3, 0, 1])
    monkeypatch.setattr(runner, "_clock", lambda: next(readings))
    module, x = capture(Squared()), torch.ones(4, 4)
    folded = fastfx.fold_constants(module)
    for _ in range(300):
        assert_same(folded(x), module(x))
    assert "costs more than folding saves" in folded.report.left["forward"]
