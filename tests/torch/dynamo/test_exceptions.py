"""An operator that raises on the Dynamo route leaves behind what it would in eager code."""

import contextlib
import random
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastfx
from fastfx.torch.dialect.settings import settings
from tests.torch.helpers import assert_same, model, weight

GOOD, BAD = torch.eye(4), -torch.eye(4)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def logging(self, x):
    self.state["busy"] = True
    self.log.append("before")
    x = torch.linalg.cholesky(x)
    self.log.append("after")
    return x @ self.w.exp()


def logging_after_a_break(self, x):
    return logging(self, x if x.sum() else -x)


def logging_in_a_closure(self, x):
    calls = 0

    def step(x, /, *notes, scale, **more):
        nonlocal calls
        calls += 1
        self.log += [calls, *notes, *more]
        return (lambda: torch.linalg.cholesky(x) @ self.w.exp() * scale)()

    try:
        torch._dynamo.graph_break()
        return step(x, "note", scale=2, other=None)
    finally:
        self.state["calls"] = calls


def writing_and_drawing(self, x):
    self.steps.add_(torch.rand(1))
    self.last = self.steps * 2
    return torch.linalg.cholesky(x) * random.random()


def cleaning_up(self, x):
    try:
        return torch.linalg.cholesky(x) @ self.w.exp()
    finally:
        self.steps.add_(1)


@contextlib.contextmanager
def noting_errors(log):
    try:
        yield
    except torch.linalg.LinAlgError:
        log.append("failed")


def swallowing(self, x):
    with noting_errors(self.log):
        x = torch.linalg.cholesky(x)
    return x @ self.w.exp()


def validating(self, x):
    torch.linalg.cholesky(x)
    return x @ self.w.exp()


def validating_in_a_try(self, x):
    try:
        return validating(self, x)
    except torch.linalg.LinAlgError:
        return x


def in_regions(self, x):
    with sdpa_kernel(SDPBackend.MATH):
        x = torch.linalg.cholesky(x.abs() * x.trace())
    return x @ self.w.exp()


def in_inference_mode(self, x):
    with torch.inference_mode():
        return torch.linalg.cholesky(x)


def outcomes(forward, prepare):
    torch.manual_seed(0)
    random.seed(0)
    module = model(forward, w=weight(4, 4), steps=torch.zeros(1), log=[], state={}, last=None)
    called, seen = prepare(module), []
    for x in (BAD, GOOD, BAD):
        try:
            seen.append(called(x))
        except torch.linalg.LinAlgError as error:
            seen += [str(error), torch.is_inference_mode_enabled(), repr(settings())]
        seen += [list(module.log), dict(module.state), module.last, module.steps.clone()]
    return called, [seen, torch.rand(1), random.random()]


@pytest.mark.parametrize(
    ("forward", "folds"),
    [
        (logging, True),
        (logging_after_a_break, True),
        (logging_in_a_closure, True),
        (writing_and_drawing, False),
        (cleaning_up, False),
        (swallowing, True),
        (validating, True),
        (validating_in_a_try, True),
        (in_regions, sys.version_info >= (3, 11)),
        (in_inference_mode, False),
    ],
)
def test_a_failed_call_leaves_the_originals_state(forward, folds):
    _, expected = outcomes(forward, lambda module: module)
    folded, actual = outcomes(forward, fastfx.fold_constants)
    assert_same(actual, expected)
    assert folded.report.folded or not folds


def test_a_kernel_block_gives_way_to_the_callers():
    folded = fastfx.fold_constants(model(in_regions, w=weight(4, 4)))
    folded(GOOD)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        before = settings()
        folded(GOOD)
        assert settings() == before


def test_a_frame_that_starts_again_may_succeed():
    def forward(self, x):
        self.log.append("before")
        try:
            return torch.linalg.cholesky(x) @ self.w.exp()
        except torch.linalg.LinAlgError:
            return x

    inner = model(forward, w=weight(4, 4), log=[])
    module = model(lambda self, x: self.inner(x if x.sum() else -x) + 1, inner=inner)
    folded = fastfx.fold_constants(module)
    for x in (GOOD, BAD, GOOD):
        assert_same(folded(x), module(x))
    assert inner.log == ["before"] * 6 and folded.report.folded
