"""Fixtures that run one test body against PyTorch's own torch.fx and against fastfx's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastfx.torch import dropin

pytest.importorskip("torch")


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


@pytest.fixture
def off_and_on():
    """Calls a function with the switch off, then on, and returns both results."""

    def both(work):
        stock = work()
        with dropin.install():
            assert dropin.status().active
            return stock, work()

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
