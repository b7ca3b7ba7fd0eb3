"""`check=`: it passes right folds, and catches wrong ones."""

import numpy as np
import pytest

from fastfx.errors import FastfxError
from fastfx.onnx import fold
from fastfx.onnx.check.comparison import largest_difference
from fastfx.onnx.model import weights
from tests.onnx.helpers import parse, ramp

NOISY = """g (float[N, 64] x) => (float[N, 64] y) {
    d = Sqrt(v)
    m = Mul(x, d)
    a = RandomNormalLike(m)
    e = Exp(v)
    b = RandomUniformLike(m)
    dropped = Dropout(m, ratio, training)
    coin = Bernoulli(b)
    y = Sum(a, b, dropped, coin, e)
}"""


def noisy():
    return parse(NOISY, v=ramp(64) / 64, ratio=np.float32(0.5), training=np.array(True))


def decoder(names):
    text = """g (float[1, new] x, float[1, P] kv, float[1, T] mask) => (float[2, ?] y) {
        s = Sqrt(v) all = Concat<axis = 1>(kv, x) t = Mul(all, s) y = Concat<axis = 0>(t, mask)
    }"""
    model = parse(text, v=np.float32([4]))
    for value, name in zip(model.graph.input[1:], names, strict=True):
        value.type.tensor_type.shape.dim[1].dim_param = name
    return model


@pytest.fixture
def wrong_fold(monkeypatch):
    keep = weights.Store.keep
    monkeypatch.setattr(weights.Store, "keep", lambda self, value: keep(self, value * 1.01))


def test_a_model_that_draws_noise_passes_and_gets_no_seeds():
    assert b"seed" not in fold(noisy(), check=True).SerializeToString()


def test_noise_hides_no_error(wrong_fold):
    with pytest.raises(FastfxError, match="output 'y' differs"):
        fold(noisy(), check=True)


@pytest.mark.parametrize(
    "names",
    [
        ("past_sequence_length", "total_sequence_length"),
        ("past_sequence_length", "past_sequence_length + 1"),
        ("s0", "s0 + new"),
        ("?", "?"),
    ],
)
def test_inputs_are_generated_for_a_decoder_with_a_cache(names, wrong_fold):
    with pytest.raises(FastfxError, match="output 'y' differs"):
        fold(decoder(names), check=True)


def test_the_users_inputs_check_a_model_that_stays_dynamic():
    model = decoder(("cached", "total"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 7
    with pytest.raises(FastfxError, match=r"generated inputs.*--check-inputs"):
        fold(model, check=True)
    inputs = {"x": np.ones((1, 7)), "kv": ramp(1, 5), "mask": np.ones((1, 12), int)}
    assert fold(model, check=inputs).graph.input == model.graph.input


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"arr_0": ramp(1, 64)}, "needs an array for input 'x', and got arr_0"),
        ({}, "needs an array for input 'x'"),
        ({"x": ramp(3)}, "cannot run the original on the given inputs"),
    ],
)
def test_inputs_that_do_not_fit_are_named(inputs, message):
    with pytest.raises(FastfxError, match=message):
        fold(noisy(), check=inputs)


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_hides_no_error_beside_it(mask):
    want = np.float32([mask] * 99 + [3])
    with pytest.raises(FastfxError, match=r"1 of 100 elements: at \[99\] it is 3.01, not 3.0"):
        largest_difference("y", np.float32([mask] * 99 + [3.01]), want)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3])
def test_rounding_passes_at_any_scale_also_near_zero(scale):
    random = np.random.default_rng(0)
    want = (random.standard_normal(10_000) * scale).astype(np.float32)
    got = (want + random.standard_normal(10_000) * scale * 1e-6).astype(np.float32)
    assert 0 < largest_difference("y", got, want) < scale * 1e-5
    with pytest.raises(FastfxError):
        largest_difference("y", got + np.float32(scale / 100), want)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (np.float32([np.nan]), np.float32([1])),
        (np.float32([1]), np.float32([np.nan])),
        (np.float32([-np.inf]), np.float32([np.inf])),
        (np.int64([2**53 + 1]), np.int64([2**53])),
        (np.float32([1]), np.float32([[1]])),
        ([np.float32([1])], []),
    ],
)
def test_other_differences_fail(got, want):
    assert largest_difference("y", want, want) == 0
    with pytest.raises(FastfxError, match="check failed: output 'y'"):
        largest_difference("y", got, want)
