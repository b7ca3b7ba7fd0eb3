"""The switch from a fresh start: import order, FASTFX=1, the commands and child processes."""

import json
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from fastfx import autoload

# Says whether the switch is on without importing fastfx, which the program would not do either.
IS_ON = "hasattr(__import__('torch').fx.Interpreter.run, '__wrapped__')"

needs_entry_point = pytest.mark.skipif(bool(autoload.obstacle()), reason=str(autoload.obstacle()))


def script(folder, source, name="program.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def test_install_before_torch_imports_nothing_heavy(python, tmp_path):
    source = f"""
        import sys
        import fastfx

        fastfx.install()
        assert "torch" not in sys.modules and not fastfx.status().active
        assert fastfx.status().inactive["module"].startswith("waits for torch.fx")
        import torch

        assert {IS_ON}
        assert not [name for name in sys.modules if name.startswith(("torch._dynamo", "sympy"))]
        from torch.fx.experimental.proxy_tensor import PythonKeyTracer

        assert hasattr(PythonKeyTracer.create_arg, "__wrapped__")
        fastfx.uninstall()
        assert not {IS_ON}
    """
    assert python("-W", "error::RuntimeWarning", script(tmp_path, source)).stderr == ""


def test_nothing_happens_unasked(python):
    source = (
        "import sys, fastfx, torch; assert 'fastfx.torch.dropin' not in sys.modules;"
        f"assert not fastfx.status().active and not {IS_ON}"
    )
    python("-c", source, FASTFX="0")


def test_the_programs_own_choice_beats_the_variable(python):
    python("-c", f"import fastfx; fastfx.uninstall(); assert not {IS_ON}", FASTFX="1")


def test_a_broken_fastfx_cannot_break_importing_torch(monkeypatch, capsys):
    monkeypatch.setenv("FASTFX", "1")
    monkeypatch.setitem(sys.modules, "fastfx.torch.dropin.switch", None)
    autoload.autoload()
    assert "fastfx stays off" in capsys.readouterr().err


@needs_entry_point
def test_run_is_python_with_the_switch_on_in_children_too(python, tmp_path):
    folder = tmp_path / "my programs"
    folder.mkdir()
    script(folder, "", "neighbour.py")
    source = f"""
        import multiprocessing, sys
        import neighbour

        def is_on():
            return {IS_ON}

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(is_on(), pool.apply(is_on), sys.argv[1:])
            sys.exit(3)
    """
    result = python("-m", "fastfx", "run", script(folder, source), "-m", "a b", "-h", status=3)
    assert result.stdout == "True True ['-m', 'a b', '-h']\n"


@needs_entry_point
def test_run_reaches_the_workers_of_torchrun(python, tmp_path):
    worker = script(tmp_path, f"print('worker', {IS_ON})")
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    assert "worker True" in python("-m", "fastfx", "run", *launcher, worker).stdout


@needs_entry_point
def test_the_variable_reaches_inductors_workers(python, tmp_path):
    source = f"""
        from torch._inductor.compile_worker.subproc_pool import SubprocPool

        pool = SubprocPool(1)
        print(pool.submit(eval, {IS_ON!r}).result())
        pool.shutdown()
    """
    assert python(script(tmp_path, source), FASTFX="1").stdout == "True\n"


def test_run_says_what_is_wrong(python):
    assert "name a script" in python("-m", "fastfx", "run", status=1).stderr
    blocked = python("-m", "fastfx", "run", "x.py", status=1, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD" in blocked.stderr


def test_the_status_command(python):
    report = json.loads(python("-m", "fastfx", "status", "--json").stdout)
    assert report["torch_version"] == torch.__version__
    assert "module under dynamo" in report["active"]
    assert all(why.startswith("waits for executorch") for why in report["inactive"].values())


@needs_entry_point
def test_a_torch_whose_code_has_changed_keeps_its_own_behaviour(python, tmp_path):
    installed, edited = Path(torch.__file__).parent, tmp_path / "torch"
    edited.mkdir()
    for entry in installed.iterdir():
        if entry.name == "fx":
            shutil.copytree(entry, edited / "fx")
        elif entry.name != "__pycache__":
            (edited / entry.name).symlink_to(entry)
    path = edited / "fx/interpreter.py"
    line = "        self.extra_traceback = True\n"
    path.write_text(path.read_text("utf-8").replace(line, line + "        self.new = 1\n"), "utf-8")
    source = """
        import torch, fastfx

        fastfx.uninstall()
        fastfx.install()
        interpreter = torch.fx.Interpreter(torch.fx.symbolic_trace(lambda x: x + 1))
        assert interpreter.new == 1 and interpreter.run(1) == 2
        assert "module" in fastfx.status().active and "interpreter" not in fastfx.status().active
    """
    said = python(script(tmp_path, source), FASTFX="1").stderr
    assert said.count("Interpreter.__init__ is not a version that fastfx knows") == 1


def test_run_reports_times_and_hand_overs_once(python, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, torch\n"
        "assert 'FASTFX_REPORT' not in os.environ\n"
        "model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(300)))\n"
        "torch.fx.symbolic_trace(model).graph.python_code('self', colored=True)\n"
        "raise SystemExit(3)"
    )
    report = python("-m", "fastfx", "run", "--report", "job.py", status=3).stderr
    assert report.count("time since torch was imported") == 1
    assert re.search(r"\d+%  torch.fx\n", report)
    assert re.search(r"1  torch.fx.graph.Graph.python_code\n +1  a rare option", report)
