"""Damaged files are folded or refused in one line. FASTFX_FUZZ_RUNS sets a longer run."""

import os
import random

import onnx
import pytest
from google.protobuf.message import DecodeError

from fastfx.errors import FastfxError
from fastfx.onnx import fold_file
from fastfx.onnx.proto.wire import Malformed, Message, field, integer_field
from tests.onnx.cases import CASES
from tests.onnx.helpers import parse

RUNS = int(os.environ.get("FASTFX_FUZZ_RUNS", 1000))
AWKWARD = [b"\0", b"\xff" * 9 + b"\x01", b"\xff" * 11, b"\xff\xff\xff\xff\x07", b"\x80"]


# What the cases lack: functions, a loop, an If on a constant, and nodes with several outputs.
SCOPES = parse(
    """g (float[N, 2] x) => (float[N, 2] y) <bool yes = {1}, int64 n = {2}, float[2] w = {1, 2}> {
        a, b = local.halves<slope = 0.5>(w)
        s = Shape(x)
        rows, columns = Split<num_outputs = 2>(s)
        c = CastLike(columns, x)
        d, e = If(yes) <
            then_branch = t () => (float[1] p, float[N, 2] q) { p = Add(a, c) q = Mul(x, b) },
            else_branch = f () => (float[1] p, float[N, 2] q) { p = Neg(a) q = Dropout(x) }>
        y = Loop(n, yes, e) <
            body = l (int64 i, bool go, float[N, 2] v) => (bool on, float[N, 2] u) {
            on = Identity(go)
            k = Sqrt(d)
            u = Add(v, k)
        }>
    }
    <domain: "local", opset_import: ["" : 18]>
    halves <slope: float = 0.1> (v) => (p, q) {
        one = Constant<value_float = 1.0>()
        r = Sub(one, v)
        leaky = LeakyRelu<alpha: float = @slope>(r)
        p, q = Split<num_outputs = 2>(leaky)
    }""",
    domains=["local"],
)


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice((rng.randbytes(1), rng.choice(AWKWARD), data[other : other + 9], b""))
        data[at : at + rng.choice((len(new), len(new), 0, 1))] = new
    return bytes(data)


def damage_fields(data, rng):
    """Change one field at some depth and keep the lengths right, to get past the parser."""
    try:
        message = Message(data)
        numbers = [number for number in range(1, 27) if message.strings(number)]
    except Malformed:
        return damage_bytes(data, rng)
    if not numbers or rng.random() < 0.1:
        value = rng.choice((0, 1, 2, -1, rng.randrange(30), 2**31, 2**62))
        return data + integer_field(rng.choice((1, 2, 3, 7, 14, 20)), value)
    (number,) = rng.choices(numbers, [len(b"".join(message.strings(n))) + 1 for n in numbers])
    items = message.strings(number)
    at, action = rng.randrange(len(items)), rng.random()
    if action < 0.8:
        items[at] = damage_fields(items[at], rng)
    else:
        items[at : at + 1] = rng.choice(([], [b""], [items[at]] * 2, [rng.choice(items)]))
        if action > 0.95:
            rng.shuffle(items)
    return message.without(number) + b"".join(field(number, item) for item in items)


def parses(data):
    try:
        onnx.ModelProto.FromString(data)
    except DecodeError:
        return False
    return True


@pytest.mark.parametrize("damage", [damage_bytes, damage_fields])
def test_damaged_models(tmp_path, damage):
    rng = random.Random(RUNS)
    models = [build().model for build in CASES.values()] + [SCOPES] * 10
    seeds = [model.SerializeToString() for model in models if model.ByteSize() < 4000]
    source, target = tmp_path / "model.onnx", tmp_path / "out.onnx"
    onnx.save(CASES["external_data"]().model, source, save_as_external_data=True, location="w.bin")
    seeds.append(source.read_bytes())

    refused = 0
    for _ in range(RUNS):
        source.write_bytes(data := damage(rng.choice(seeds), rng))
        target.unlink(missing_ok=True)
        try:
            fold_file(source, target)
        except FastfxError as error:
            assert "\n" not in str(error)
            assert not target.exists()
            refused += 1
        else:
            assert parses(target.read_bytes()) or not parses(data)
    assert RUNS / 20 < refused < RUNS * 19 / 20


def test_every_truncation_is_refused(tmp_path):
    data = CASES["if_captures_outer_values"]().model.SerializeToString()
    for length in range(len(data)):
        (tmp_path / "model.onnx").write_bytes(data[:length])
        with pytest.raises(FastfxError, match=r"truncated|empty"):
            fold_file(tmp_path / "model.onnx", tmp_path / "out.onnx")
