"""A write inside an autocast region has the effect on a folded module that it has on the model."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import fastfx
from tests.torch.helpers import assert_same, model

X = torch.linspace(-1, 1, 16).reshape(4, 4)


def direct(self, x):
    return x @ (self.w @ self.w)


def through_dynamo(self, x):
    assert x.dim(), f"{x.shape}"
    return direct(self, x)


def build(forward):
    return model(forward, w=nn.Parameter(X.cos()))


def around_a_write(call, module, mode=torch.no_grad, **options):
    with mode(), torch.autocast("cpu", **options):
        before = call(X)
        module.w.data.mul_(2)
        return before, call(X)


@pytest.mark.parametrize(
    ("forward", "prepare"),
    [
        (direct, fastfx.fold_constants),
        (through_dynamo, fastfx.fold_constants),
        (direct, torch.compile(backend="fastfx")),
    ],
)
def test_results_are_the_originals_as_the_cache_comes_and_goes(forward, prepare):
    module = build(forward).requires_grad_(False)
    original, folded = copy.deepcopy(module), prepare(module)
    for mode, options, is_trainable in [
        (torch.no_grad, {}, False),
        (torch.inference_mode, {}, True),
        (torch.no_grad, {"cache_enabled": False}, True),
        (torch.no_grad, {}, True),
        (nullcontext, {}, True),
    ]:
        results = [
            around_a_write(call, each.requires_grad_(is_trainable), mode, **options)
            for call, each in ((folded, module), (original, original))
        ]
        assert_same(*results)


@torch.no_grad()
def test_the_report_says_how_to_fold_under_autocast():
    folded = fastfx.fold_constants(build(direct))
    with torch.autocast("cpu"):
        assert not folded.report.folded and "inference_mode" in str(folded.report)
        with torch.inference_mode():
            assert folded.report.folded
        assert fastfx.fold_constants(build(direct), trust_versions=True).report.folded
