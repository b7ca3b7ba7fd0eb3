"""Outputs appear whole or not at all."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from fastfx.files import Outputs


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_pair(folder):
    with Outputs() as outputs:
        outputs.create(folder / "model").write(b"new model")
        outputs.create(folder / "data").write(b"new data")


def test_files_replace_the_old_ones_and_keep_their_mode(tmp_path):
    (tmp_path / "model").write_bytes(b"old")
    (tmp_path / "model").chmod(0o640)
    (tmp_path / "data").write_bytes(b"old")
    write_pair(tmp_path)
    assert contents(tmp_path) == {"model": b"new model", "data": b"new data"}
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o640


def test_a_failed_block_leaves_no_trace_and_names_the_destination(tmp_path):
    (tmp_path / "model").write_bytes(b"old")
    with pytest.raises(OSError, match=r"No space.*model"), Outputs() as outputs:
        outputs.create(tmp_path / "model").write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert contents(tmp_path) == {"model": b"old"}


@pytest.mark.parametrize("old", [{}, {"model": b"old model", "data": b"old data"}])
@pytest.mark.parametrize("step", range(6))
def test_an_interrupt_around_any_rename_leaves_all_old_or_all_new(tmp_path, monkeypatch, old, step):
    for name, data in old.items():
        (tmp_path / name).write_bytes(data)
    steps, replace = iter(range(100)), os.replace

    def interrupted(source, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        try:
            replace(source, target)
        finally:
            if next(steps) == step:
                raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_pair(tmp_path)
    new = {"model": b"new model", "data": b"new data"}
    assert contents(tmp_path) == (new if step == 5 else old)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_nothing_behind_and_still_ends_the_process(tmp_path, name):
    code = f"""import pathlib, signal, fastfx.files as files
signal.signal(signal.{name}, signal.SIG_DFL)
with files.temporary_folder(pathlib.Path()), files.Outputs() as outputs:
    outputs.create("model").write(b"half")
    signal.raise_signal(signal.{name})"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stderr) == (-getattr(signal, name), b"")
    assert contents(tmp_path) == {}


def test_a_programs_own_signal_handler_is_left_alone(tmp_path):
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        with Outputs() as outputs:
            outputs.create(tmp_path / "model").write(b"whole")
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (received, contents(tmp_path)) == ([signal.SIGTERM], {"model": b"whole"})


def test_a_link_is_replaced_and_its_target_left_alone(tmp_path):
    (tmp_path / "blob").write_bytes(b"shared")
    (tmp_path / "model").symlink_to("blob")
    write_pair(tmp_path)
    assert contents(tmp_path) == {"blob": b"shared", "model": b"new model", "data": b"new data"}


def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match="regular file"), Outputs() as outputs:
            outputs.create(path)
    assert (tmp_path / "pipe").is_fifo()


def test_a_missing_folder_is_reported_by_the_name_the_user_gave(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.model'"):
        write_pair(tmp_path / "nowhere")
