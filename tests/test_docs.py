"""The Python examples of each page run, in order, in a fresh process."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastfx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    source = examples(page)
    for package in ("torch", "onnx"):
        if re.search(rf"\b{package}\b", source) and not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    (tmp_path / "example.py").write_text(source, "utf-8")
    paths = [str(Path(fastfx.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    result = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`op\[.*?`", "", page.read_text("utf-8"))  # `op[f](x)` is no link.
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
