"""The `fastfx fold` command."""

import io
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from fastfx.cli import main
from fastfx.commands.fold import ProgressBar
from fastfx.onnx import weights
from tests.onnx_models.helpers import parse, ramp

MODEL = parse(
    """g (float[N, 4] "in:0") => (float[N, 4] y, int64[2] s) {
        t = Transpose(w)
        noise = RandomUniformLike(t)
        both = Add(t, noise)
        y = MatMul("in:0", both)
        s = Shape(y)
    }""",
    w=ramp(4, 4),
)


@pytest.fixture
def paths(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return [str(tmp_path / "model.onnx"), str(tmp_path / "out.onnx")]


def test_the_table_shows_operators_sizes_and_reasons(paths, capsys):
    assert main(["fold", *paths]) == 0
    out, err = capsys.readouterr()
    rows = [line.split() for line in out.splitlines()]
    assert ["Transpose", "1", "0", "-1"] in rows
    assert ["all", "nodes", "5", "4", "-1"] in rows
    assert ["initializer", "size", "64", "B", "64", "B"] in rows
    assert "RandomUniformLike (noise): it draws random numbers" in out
    assert not err


def test_json_with_fixed_shapes_and_a_check(paths, capsys):
    assert main(["fold", "--input-shape", "in:0:3,?", "--json", "--check", *paths]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["operators"]["Shape"] == [1, 0]
    assert (report["nodes"], report["difference"], report["files"]) == ([5, 3], 0, paths[1:])


def test_a_failed_check_writes_nothing(paths, capsys, monkeypatch):
    keep = weights.Store.keep
    monkeypatch.setattr(weights.Store, "keep", lambda self, value: keep(self, np.flip(value)))
    assert main(["fold", "--check", paths[0], paths[0]]) == 1
    assert "check failed: output 'y' differs" in capsys.readouterr().err
    assert onnx.load(paths[0]) == MODEL


@pytest.mark.parametrize(
    ("module", "advice"), [("onnxruntime", "pip install onnxruntime"), ("onnx", "[onnx]")]
)
def test_a_missing_package_gets_its_install_command(paths, capsys, monkeypatch, module, advice):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["fold", "--check", *paths]) == 1
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("text", ["x", "x:1,two", ":1"])
def test_a_malformed_shape_is_a_usage_error(paths, capsys, text):
    with pytest.raises(SystemExit):
        main(["fold", *paths, "--input-shape", text])
    assert "as in ids:1,128" in capsys.readouterr().err


def test_a_missing_input_gets_one_line(paths, capsys):
    assert main(["fold", paths[1], paths[0]]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No such file" in line


def test_folding_a_file_imports_no_framework(paths):
    code = """import sys, fastfx.cli
fastfx.cli.main(sys.argv[1:])
sys.exit(sorted({"onnx", "onnxruntime", "torch", "ml_dtypes"} & set(sys.modules)) or 0)"""
    command = [sys.executable, "-c", code, "fold", *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("delay", "shown"), [(0, True), (1000, False)])
def test_progress_shows_only_on_long_work_and_is_wiped(monkeypatch, delay, shown):
    monkeypatch.setattr(ProgressBar, "DELAY", delay)
    bar = ProgressBar(screen := io.StringIO())
    bar.show("writing", 1, 2)
    bar.clear()
    assert ("writing [###" in screen.getvalue() and "50%" in screen.getvalue()) == shown
    assert screen.getvalue().endswith("    \r") == shown
