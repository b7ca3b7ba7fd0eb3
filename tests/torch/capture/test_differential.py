"""Drawn modules, changed between calls, behave folded as they do eagerly.

FASTFX_TEST_SCALE=10 draws ten times as many.
"""

import contextlib
import os
import random
from itertools import product

import pytest
import torch

import fastfx
from tests.torch.capture.programs import CHANGES, INSIDE, OUTSIDE, define
from tests.torch.helpers import assert_same

SCALE = int(os.environ.get("FASTFX_TEST_SCALE", "1"))
SETTINGS = [torch.no_grad] * 4 + [
    torch.enable_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu", torch.bfloat16),
]


def draw_call(rng):
    rows = rng.choice([2, 2, 3, 5])
    keywords = rng.choice([{}, {}, {"mask": torch.full((rows, 4), 0.5)}, {"gain": 2.5}])
    return rng.choice(SETTINGS), torch.linspace(-1, rng.random(), rows * 4).view(rows, 4), keywords


def behaviour(scope, module, steps):
    """Return what each call gave or raised, and all the state that is left at the end."""
    torch.manual_seed(1)
    random.seed(1)
    seen = []
    for change, (setting, x, keywords) in steps:
        with contextlib.suppress(RuntimeError, KeyError):  # It may not suit an earlier change.
            exec(change, scope)
        try:
            with setting():
                seen.append(module(x.clone(), **keywords))
        except (AssertionError, RuntimeError) as error:
            seen.append(type(error).__name__)
    state = dict(scope["m"].state_dict()), scope["m"].calls, len(scope["LOG"])
    return seen, state, torch.rand(1), random.random()


def compare(statements, steps, monkeypatch):
    eager, scope = define(statements, monkeypatch), define(statements, monkeypatch)
    folded = fastfx.fold_constants(scope["m"])
    assert_same(behaviour(scope, folded, steps), behaviour(eager, eager["m"], steps))
    return folded


def draw_steps(rng, changes):
    """Each change comes between two calls that are alike, so that only a guard can notice it."""
    steps = []
    for change in changes:
        call = draw_call(rng) if not steps or rng.random() < 0.4 else steps[-1][1]
        steps += [("", call), (change, call)]
    return steps


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_modules_inside_the_closed_list(seed, monkeypatch):
    rng = random.Random(seed)
    statements = rng.sample(INSIDE, 6)
    assert fastfx.fold_constants(define(statements, monkeypatch)["m"]).report.folded
    compare(statements, draw_steps(rng, rng.sample(CHANGES, 4)), monkeypatch)


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_modules_outside_it(seed, monkeypatch):
    rng = random.Random(seed)
    statements = rng.sample(INSIDE, 3) + [OUTSIDE[(3 * seed + i) % len(OUTSIDE)] for i in range(3)]
    rng.shuffle(statements)
    compare(statements, draw_steps(rng, rng.sample(CHANGES, 3)), monkeypatch)


# Dynamo's own guards see the other changes, which only a long run tries on that route.
PATCHES = [change for change in CHANGES if "__" in change or "lambda" in change or SCALE > 1]


@pytest.mark.parametrize(
    ("route", "change"), [*product(["direct"], CHANGES), *product(["dynamo"], PATCHES)]
)
def test_each_change_is_followed(route, change, monkeypatch):
    statements = [INSIDE[i] for i in (0, 1, 4, 7, 8, 9, 10, 11, 12)]
    statements += [OUTSIDE[12]] * (route == "dynamo")
    call = (torch.no_grad, torch.ones(2, 4), {"mask": torch.ones(4) / 2})
    compare(statements, [("", call), (change, call)], monkeypatch)
