"""`fastfx fold` on a saved program."""

import errno
import json

import numpy as np
import pytest
import torch

from fastfx import FastfxError, cli, files
from fastfx.torch.pipeline.files import freeze_file
from fastfx.torch.pipeline.options import FoldOptions
from tests.torch.helpers import assert_same, model, weight

X = torch.linspace(-1, 1, 16).reshape(4, 4)


def forward(self, x, *, gain):
    self.calls.add_(1)
    table = torch.zeros(600, 600).add(x[0, 0]).sum()
    return x @ (self.w * 2).t() * gain + self.calls + torch.rand(4), table, x.argmax()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    module = model(forward, w=weight(4, 4), calls=torch.zeros(1))
    path = tmp_path_factory.mktemp("programs") / "in.pt2"
    torch.export.save(torch.export.export(module, (X,), {"gain": torch.ones(1)}), path)
    return path


def fold(capfd, *arguments):
    status = cli.main(["fold", *map(str, arguments)])
    return status, *capfd.readouterr()


def test_the_table_and_the_check(source, tmp_path, capfd):
    status, out, _ = fold(capfd, source, tmp_path / "out.pt2", "--check")
    lines = [line.split() for line in out.splitlines()]
    assert status == 0 and lines[0] == ["operator", "before", "after", "change"]
    assert ["mul", "2", "1", "-1"] in lines and "--size-limit 1440000" in out
    assert out.endswith(f"the outputs are equal\nwrote {tmp_path / 'out.pt2'}\n")
    assert_same(torch.export.load(tmp_path / "out.pt2").state_dict["calls"], torch.zeros(1))


def test_skip_size_limit_and_a_dry_run(source, capfd):
    _, out, _ = fold(capfd, source, "--dry-run", "--json", "--skip", "t", "--size-limit", "1440000")
    report = json.loads(out)
    assert (report["operators"]["t"], report["operators"]["zeros"]) == ([1, 1], [1, 0])
    assert report["files"] == [] and list(source.parent.iterdir()) == [source]


def test_a_check_on_given_inputs(source, tmp_path):
    ones = np.ones((4, 4), np.float32)
    assert freeze_file(source, tmp_path / "out.pt2", check={"x": ones}).difference == 0
    with pytest.raises(FastfxError, match="the original raised"):
        freeze_file(source, tmp_path / "out.pt2", check={"x": ones[:2]})
    with pytest.raises(FastfxError, match="no input 'y', only x, gain"):
        freeze_file(source, tmp_path / "out.pt2", check={"y": ones})
    with pytest.raises(FastfxError, match="the array for 'x' cannot be that input"):
        freeze_file(source, tmp_path / "out.pt2", check={"x": np.array(["text"])})


def test_a_misspelt_name_to_skip_is_noted(source, capfd):
    _, out, _ = fold(capfd, source, "--dry-run", "--skip", "aten.t.default", "mull")
    assert "note: there is no node to skip for 'mull'\n" in out


def test_an_operator_of_another_library_is_named(tmp_path, capfd):
    with torch.library._scoped_library("fastfx_absent", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        module = model(lambda self, x: x + torch.ops.fastfx_absent.twice(self.w), w=weight(4))
        torch.export.save(torch.export.export(module, (X,)), tmp_path / "in.pt2")
        assert "call fastfx.freeze" in fold(capfd, tmp_path / "in.pt2", "--dry-run")[1]
    status, _, error = fold(capfd, tmp_path / "in.pt2", "--dry-run")
    assert status == 1 and "calls torch.ops.fastfx_absent.twice.default, which" in error


def test_a_failed_check_writes_nothing(source, tmp_path):
    def drop_transposes(work):
        found = work.graph.find_nodes(op="call_function", target=torch.ops.aten.t.default)
        for node in found:
            node.target = torch.ops.aten.clone.default
        return bool(found)

    options = FoldOptions(rewrites=(drop_transposes,))
    with pytest.raises(FastfxError, match="check failed: output 0 differs by up to"):
        freeze_file(source, tmp_path / "out.pt2", options, check=True)
    assert not list(tmp_path.iterdir())


def test_progress_is_told_for_each_stage(source, tmp_path):
    seen = []
    freeze_file(source, tmp_path / "out.pt2", check=True, progress=lambda *step: seen.append(step))
    stages = list(dict.fromkeys(stage for stage, _, _ in seen))
    assert stages == ["reading", "folding", "writing", "checking"]
    assert all(0 <= done <= total for _, done, total in seen)


@pytest.mark.parametrize("room", [0, 2000, 9000])
def test_a_full_disk_gives_one_line_and_no_output(room, source, tmp_path, capfd, monkeypatch):
    create = files.Outputs.create

    class Full:
        def __init__(self, *args, **kwargs):
            self.file = create(*args, **kwargs)
            self.seek = self.file.seek

        def write(self, data):
            if self.file.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    monkeypatch.setattr(files.Outputs, "create", lambda *args, **kwargs: Full(*args, **kwargs))
    status, _, error = fold(capfd, source, tmp_path / "out.pt2")
    assert status == 1 and len(error.splitlines()) == 1
    assert "No space left" in error and "out.pt2" in error and not list(tmp_path.iterdir())
