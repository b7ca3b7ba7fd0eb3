"""Fixtures that run one test body against PyTorch's own torch.fx and against fastfx's."""

import cProfile
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastfx.torch import dropin
from fastfx.torch.upstream.originals import original

pytest.importorskip("torch._dynamo")  # Some parts wait for it.


@pytest.fixture(autouse=True)
def stock():
    """Every test starts and ends with the switch off, whatever FASTFX says."""
    dropin.uninstall()
    yield
    dropin.uninstall()


@pytest.fixture
def installed():
    dropin.install()
    assert dropin.status().active


@pytest.fixture(params=[False, True], ids=["off", "on"])
def switch(request):
    """Runs the test twice. The value says whether the switch is on."""
    if request.param:
        request.getfixturevalue("installed")
    return request.param


def _with_calls_counted(work, names):
    """Return the result of `work`, and how often PyTorch's own code for these names ran."""
    if not names:
        return work(), 0
    profile = cProfile.Profile(subcalls=False, builtins=False)
    result = profile.runcall(work)
    codes = {id(inspect.unwrap(original(name).function).__code__) for name in names}
    return result, sum(each.callcount for each in profile.getstats() if id(each.code) in codes)


@pytest.fixture
def off_and_on(request):
    """Calls a function with the switch off, then on, and returns both results.

    A test module lists the PyTorch functions that it is about in `REPLACED`. They must run less
    often with the switch on, unless the test says that its case is a rare one.
    """

    def both(work, *, may_hand_over=False):
        names = () if may_hand_over else getattr(request.module, "REPLACED", ())
        with dropin.install():  # It records PyTorch's functions.
            assert dropin.status().active
        stock, calls_off = _with_calls_counted(work, names)
        with dropin.install():
            fast, calls_on = _with_calls_counted(work, names)
        assert not names or calls_on < calls_off, "the fast path did not run"
        return stock, fast

    return both


@pytest.fixture
def python(tmp_path):
    """Runs Python in a fresh process, with extra environment variables as keywords."""

    def run(*arguments, status=0, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "FASTFX"}
        # Children run elsewhere, and must find the same fastfx.
        paths = [str(Path(dropin.__file__).parents[3]), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=environment | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert result.returncode == status, result.stderr
        return result

    return run
