"""Full collections during a job."""

import contextlib
import gc

import pytest
import torch

from fastfx.torch.dropin.collector import deferral

pytestmark = pytest.mark.skipif(not gc.get_threshold()[2], reason="no third generation")


def oldest_threshold():
    return gc.get_threshold()[2]


@pytest.mark.parametrize("fails", [False, True])
def test_an_export_puts_them_off_and_leaves_the_settings_as_they_were(installed, fails):
    seen = []

    class Model(torch.nn.Module):
        def forward(self, x):
            seen.append(oldest_threshold())
            return x + ("text" if fails else 1)

    before = gc.get_threshold(), gc.callbacks[:]
    with pytest.raises(TypeError) if fails else contextlib.nullcontext():
        torch.export.export(Model(), (torch.ones(2),))
    assert seen[0] > 10**9 and (gc.get_threshold(), gc.callbacks) == before


def test_they_resume_once_memory_has_grown(monkeypatch):
    usual = oldest_threshold()
    with deferral.job, deferral.job:
        gc.collect(1)
        assert oldest_threshold() > usual
        peak = deferral._peak_bytes()
        monkeypatch.setattr(deferral, "_peak_bytes", lambda: 2 * peak)
        gc.collect(1)
        assert oldest_threshold() == usual
        gc.collect()
        assert oldest_threshold() > usual
    assert oldest_threshold() == usual


def test_a_threshold_that_the_program_sets_meanwhile_stays():
    usual = gc.get_threshold()
    try:
        with deferral.job:
            gc.set_threshold(500, 5, 7)
            gc.collect()
        assert gc.get_threshold() == (500, 5, 7)
    finally:
        gc.set_threshold(*usual)
