"""External data, places to read from and write to, and files that are no usable model."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from fastfx.errors import FastfxError
from fastfx.onnx import fold_file
from fastfx.onnx.io import saving
from fastfx.onnx.model import weights
from tests.onnx.helpers import assert_same, parse, ramp, run, transposed_weight

MODEL, FEEDS = transposed_weight(256, 128)
EXPECTED = run(MODEL, **FEEDS)


def save(path, location="weights.bin", model=MODEL, **options):
    """Save a copy of the model, with its weights in `location` unless that is None."""
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=bool(location), location=location, **options)
    return path


def assert_folded(path):
    onnx.checker.check_model(path, full_check=True)
    assert "Transpose" not in [node.op_type for node in onnx.load(path).graph.node]
    assert_same(run(path, **FEEDS), EXPECTED)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_reference(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("location", [None, "weights.bin", "modèle é.onnx.data"])
def test_output_on_top_of_the_input(tmp_path, location):
    path = save(tmp_path / "mes modèles" / "modèle é.onnx", location)
    backup = shutil.copy(path, path.with_name("backup.onnx"))
    for _ in range(2):
        before = contents(path.parent)
        report = fold_file(path, path)
        assert_folded(path)
        assert set(contents(path.parent)) == {*before, *map(Path, report.files)}
        assert ("no longer needs" in str(report)) == bool(location)
        assert_same(run(backup, **FEEDS), EXPECTED)


def test_folding_again_replaces_the_earlier_output_and_its_data(tmp_path):
    source, target = save(tmp_path / "model.onnx"), tmp_path / "out.onnx"
    for _ in range(2):
        assert fold_file(source, target).files == (str(target), f"{target}.data")
        assert_folded(target)


def test_the_data_of_a_renamed_model_is_not_replaced(tmp_path):
    source, target = save(tmp_path / "model.onnx"), tmp_path / "out.onnx"
    fold_file(source, target)
    target.rename(tmp_path / "v1.onnx")
    before = (tmp_path / "out.onnx.data").stat().st_ino
    for _ in range(2):
        assert fold_file(source, target).files[1] == f"{target}.1.data"
    assert (tmp_path / "out.onnx.data").stat().st_ino == before
    assert_folded(target)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_data_of_a_model_with_a_second_name_is_not_replaced(tmp_path, link):
    link(save(tmp_path / "v1.onnx", "out.onnx.data"), tmp_path / "out.onnx")
    fold_file(save(tmp_path / "model.onnx"), tmp_path / "out.onnx")
    assert_same(run(tmp_path / "v1.onnx", **FEEDS), EXPECTED)


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [("model.onnx", 0o600, 0o600), ("model.onnx", 0o666, 0o666), ("out.onnx", 0o400, 0o600)],
)
def test_permissions_are_kept_and_a_copy_is_no_more_open(tmp_path, name, mode, expected):
    source = save(tmp_path / "model.onnx")
    for path in tmp_path.iterdir():
        path.chmod(mode)
    report = fold_file(source, tmp_path / name)
    assert [os.stat(path).st_mode & 0o777 for path in report.files] == [expected] * 2


@pytest.mark.parametrize("name", ["out.pt2", "out.ORT", "out.json", "out.textproto"])
def test_an_output_named_for_another_format_is_refused(tmp_path, name):
    source = save(tmp_path / "model.onnx", None)
    with pytest.raises(FastfxError, match=r"name it out\.onnx"):
        fold_file(source, tmp_path / name)
    assert list(contents(tmp_path)) == [source]


def test_a_file_for_each_tensor_and_tensors_in_attributes(tmp_path):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    for tensor in reversed(model.graph.initializer):
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    del model.graph.initializer[:]
    options = {"all_tensors_to_one_file": False, "convert_attribute": True, "size_threshold": 0}
    source = save(tmp_path / "in" / "model.onnx", model=model, **options)
    assert len(contents(source.parent)) == 4
    fold_file(source, tmp_path / "out.onnx")
    source.parent.rename(tmp_path / "elsewhere")
    assert_folded(tmp_path / "out.onnx")


def test_data_in_a_subfolder_with_no_stated_length(tmp_path):
    source = save(tmp_path / "model.onnx")
    (tmp_path / "data").mkdir()
    (tmp_path / "weights.bin").rename(tmp_path / "data" / "weights.bin")
    edit_reference(source, location="data/weights.bin", length="")
    fold_file(source, tmp_path / "out.onnx")
    assert_folded(tmp_path / "out.onnx")


def test_tensors_that_share_external_bytes_go_on_sharing_them(tmp_path):
    text = "g (float[64] x) => (float[64] y) { t = Transpose(b) h = MatMul(a, x) y = MatMul(t, h) }"
    source = save(tmp_path / "model.onnx", model=parse(text, a=ramp(64, 64), b=ramp(64, 64)))
    edit_reference(source, offset="0")
    fold_file(source, tmp_path / "out.onnx", check=True)
    assert (tmp_path / "out.onnx.data").stat().st_size == 64 * 64 * 4


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_hub_cache(tmp_path, in_place):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    save(snapshot / "model.onnx", "model.onnx.data")
    blobs.mkdir()
    for blob, name in (("1f", "model.onnx"), ("2e", "model.onnx.data")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    before = contents(blobs)
    target = snapshot / "model.onnx" if in_place else tmp_path / "out.onnx"
    fold_file(snapshot / "model.onnx", target)
    assert_folded(target)
    assert contents(blobs) == before


def test_a_link_to_a_model_finds_the_data_beside_the_model(tmp_path):
    (tmp_path / "latest.onnx").symlink_to(save(tmp_path / "v3" / "model.onnx"))
    fold_file(tmp_path / "latest.onnx", tmp_path / "out.onnx")
    assert_folded(tmp_path / "out.onnx")


def test_the_inputs_data_is_never_overwritten(tmp_path):
    source = save(tmp_path / "renamed.onnx", "out.onnx.data")
    with pytest.raises(FastfxError, match="would overwrite this model's external data"):
        fold_file(source, tmp_path / "out.onnx.data")
    fold_file(source, tmp_path / "out.onnx")
    assert_folded(tmp_path / "out.onnx")
    assert_same(run(source, **FEEDS), EXPECTED)


def test_a_result_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 10_000)
    report = fold_file(save(tmp_path / "model.onnx", None), tmp_path / "out.onnx")
    assert sum(map(os.path.getsize, report.files)) == report.file_bytes[1]
    assert (tmp_path / "out.onnx").stat().st_size < 10_000
    assert_folded(tmp_path / "out.onnx")


def test_results_beyond_their_share_of_memory_wait_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MEMORY_FOR_RESULTS", 0)
    text = (
        "g () => (float[600, 600] y, float[600, 600] z) { y = Neg(a) t = Abs(b) z = Transpose(t) }"
    )
    source = save(tmp_path / "model.onnx", None, parse(text, a=ramp(600, 600), b=ramp(600, 600)))
    report = fold_file(source, tmp_path / "out.onnx", check=True)
    assert (report.nodes, report.difference) == ((3, 0), 0)
    assert len(contents(tmp_path)) == 2


# Failures while writing


@pytest.mark.parametrize("location", [None, "model.onnx.data"])
def test_ctrl_c_leaves_the_input_whole(tmp_path, location):
    def interrupt(stage, done, total):
        if stage == "writing" and done > total / 2:
            raise KeyboardInterrupt

    path = save(tmp_path / "model.onnx", location)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fold_file(path, path, progress=interrupt)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("location", [None, "model.onnx.data"])
def test_running_out_of_room_leaves_the_input_whole(tmp_path, location):
    resource = pytest.importorskip("resource")
    path = save(tmp_path / "model.onnx", location)
    before = contents(tmp_path)
    result = subprocess.run(
        [sys.executable, "-B", "-m", "fastfx", "fold", path, path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        capture_output=True,
        text=True,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert os.strerror(errno.EFBIG) in line
    assert "model.onnx" in line
    assert contents(tmp_path) == before


def test_an_input_that_shrinks_meanwhile_is_noticed(tmp_path):
    source = save(tmp_path / "model.onnx", None)
    with pytest.raises(FastfxError, match="became shorter"):
        fold_file(source, tmp_path / "out.onnx", progress=lambda *_: os.truncate(source, 100))
    assert list(contents(tmp_path)) == [source]


# Bad files

WHOLE = MODEL.SerializeToString()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def serialized(nodes):
    return parse(f"g (float x) => (float y) {{ {nodes} }}").SerializeToString()


def assert_refused(source, message):
    before = contents(source.parent)
    with pytest.raises(FastfxError, match=message) as caught:
        fold_file(source, source.with_name("out.onnx"))
    assert str(caught.value).startswith(str(source))
    assert "\n" not in str(caught.value)
    assert contents(source.parent) == before


BAD_FILES = {
    "empty": (b"", "not an ONNX model: the file is empty"),
    "text": (b"hello, world\n" * 9, "not an ONNX model"),
    "checkpoint": (b"PK\x03\x04" + bytes(99), "not an ONNX model: it is a zip archive"),
    "web page": (b"\n<!DOCTYPE html><html>", "not an ONNX model: it is a web page"),
    "text format": (str(parse("g () => () {}")).encode(), "text format"),
    "a tensor": (MODEL.graph.initializer[-1].SerializeToString(), "not an ONNX model"),
    "pointer": (POINTER, "Git LFS pointer"),
    "half": (WHOLE[: len(WHOLE) // 2], "truncated"),
    "only the start": (WHOLE[:2], "truncated.*no graph"),
    "no opsets": (WHOLE[:-6], "truncated.*no opset"),
    "cycle": (serialized("p = Add(x, y) y = Neg(p)"), "cycle.*'p'"),
    "self cycle": (serialized("y = Neg(y)"), "cycle.*'y'"),
    "undefined": (serialized("y = Neg(z)"), "uses 'z', which nothing defines"),
    "defined twice": (serialized("y = Neg(x) y = Abs(x)"), "defines 'y' twice"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, name):
    data, message = BAD_FILES[name]
    (tmp_path / "model.onnx").write_bytes(data)
    assert_refused(tmp_path / "model.onnx", message)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": ""}, "invalid location"),
        ({"location": "../outside.bin"}, "leaves the model's folder"),
        ({"location": "a/../../outside.bin"}, "leaves the model's folder"),
        ({"location": "..\\outside.bin"}, "leaves the model's folder"),
        ({"location": "{outside}"}, "leaves the model's folder"),
        ({"location": "link.bin"}, "leaves the model's folder, by a link"),
        ({"location": "pointer.bin"}, "Git LFS pointer"),
        ({"offset": "9999999"}, "too short"),
        ({"length": "16"}, "too short"),
        ({"offset": "-1"}, "invalid external data offset"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, message):
    source, outside = save(tmp_path / "model" / "model.onnx"), tmp_path / "outside.bin"
    outside.write_bytes(source.with_name("weights.bin").read_bytes())
    source.with_name("link.bin").symlink_to(outside)
    source.with_name("pointer.bin").write_bytes(POINTER)
    edit_reference(source, **{key: value.format(outside=outside) for key, value in entries.items()})
    assert_refused(source, message)


def test_a_short_data_file_is_refused(tmp_path):
    source = save(tmp_path / "model.onnx")
    os.truncate(tmp_path / "weights.bin", 200_000)
    assert_refused(source, "'weights.bin' is too short: tensor 'square' needs 262,144 bytes")
