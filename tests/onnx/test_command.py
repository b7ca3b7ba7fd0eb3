"""The `fastfx fold` command."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from fastfx.cli import build_parser, main
from fastfx.commands.console import ProgressBar
from fastfx.onnx.model import weights
from tests.onnx.helpers import parse, ramp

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


def test_a_missing_package_gets_its_install_command(paths, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["fold", "--check", *paths]) == 1
    assert "pip install onnxruntime" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["x", "x:1,two", ":1"])
def test_a_malformed_shape_is_a_usage_error(paths, capsys, text):
    with pytest.raises(SystemExit):
        main(["fold", *paths, "--input-shape", text])
    assert "as in ids:1,128" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "IN OUT --input-shape a:2,3 b:2,3",
        "--input-shape a:2,? b:?,3 IN OUT",
        "IN --dim N=2 M=3 OUT",
        "--dim N=2,M=3 --skip Exp Log,Sin IN --strip-metadata OUT --size-limit 1.5MB",
        "IN OUT --dim N=2 --input-shape b:-1,3 --outputs s --constant-initializers",
    ],
)
def test_options_take_several_values_before_or_after_the_files(paths, words):
    text = "g (float[N, M] a, float[N, M] b) => (int64[2] s) { c = Add(a, b) s = Shape(c) }"
    onnx.save(parse(text), paths[0])
    files = {"IN": paths[0], "OUT": paths[1]}
    assert main(["fold", *(files.get(word, word) for word in words.split())]) == 0
    (shape,) = onnx.load(paths[1]).graph.initializer
    assert onnx.numpy_helper.to_array(shape).tolist() == [2, 3]


def test_one_name_cannot_have_two_sizes(paths, capsys):
    assert main(["fold", *paths, "--dim", "N=1", "--dim", "N=2"]) == 1
    assert "--dim gives 'N' both 1 and 2" in capsys.readouterr().err


def test_only_a_dry_run_needs_no_output(paths, capsys):
    assert main(["fold", paths[0], "--dry-run"]) == 0
    assert "wrote nothing" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["fold", paths[0]])
    assert onnx.load(paths[0]) == MODEL


def test_inputs_for_the_check_come_from_an_npz_file(paths, tmp_path, capsys):
    np.savez(tmp_path / "inputs.npz", **{"in:0": np.ones((5, 4))})
    assert main(["fold", *paths, "--check-inputs", str(tmp_path / "inputs.npz")]) == 0
    assert "check passed" in capsys.readouterr().out
    np.save(tmp_path / "one.npy", np.ones((5, 4)))
    assert main(["fold", *paths, "--check-inputs", str(tmp_path / "one.npy")]) == 1
    assert "numpy.savez" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [("out.pt2 --dim N=1", "--dim is for ONNX models"), ("out.onnx", "name it out.pt2")],
)
def test_what_does_not_go_with_a_saved_program_is_refused(capsys, words, message):
    assert main(["fold", "program.pt2", *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_the_examples_in_the_help_are_valid_commands(capsys):
    with pytest.raises(SystemExit):
        main(["fold", "--help"])
    examples = capsys.readouterr().out.partition("examples:")[2].strip().splitlines()
    assert len(examples) > 3
    for example in examples:
        assert build_parser().parse_args(example.split()[1:]).files


@pytest.mark.parametrize("closed", [[1], [2], [0, 1, 2], "reader"])
def test_closed_streams_are_no_failure(paths, closed):
    def close():
        if closed == "reader":
            reader, writer = os.pipe()
            os.dup2(writer, 1)
            os.close(reader)
        else:
            for descriptor in closed:
                os.close(descriptor)

    command = [sys.executable, "-m", "fastfx", "fold", *paths]
    result = subprocess.run(command, capture_output=True, preexec_fn=close)
    assert (result.returncode, result.stderr) == (0, b"")
    onnx.checker.check_model(paths[1])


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
