"""What importing fastfx does, and what it says when an extra is missing."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

import fastfx
from fastfx.cli import main

WITHOUT_EXTRAS = "import sys; sys.modules.update(torch=None, onnx=None)\n"


def run(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def test_importing_loads_no_framework():
    result = run(
        "import sys, fastfx; fastfx.Graph().placeholder('x'); fastfx.install()\n"
        "print(sorted({'torch', 'onnx', 'numpy'} & set(sys.modules)))"
    )
    assert result.stdout == "[]\n", result.stderr


def test_every_name_in_all_works_without_the_extras():
    result = run(f"{WITHOUT_EXTRAS}from fastfx import *; print(Graph(), status().installed)")
    assert result.stdout == "graph(): False\n", result.stderr


@pytest.mark.parametrize(
    "statement, extra",
    [
        ("fastfx.split_const_subgraphs", "torch"),
        ("fastfx.from_fx", "torch"),
        ("fastfx.onnx.export(None, (), 'model.onnx')", "torch"),
        ("fastfx.onnx.fold(None)", "onnx"),
    ],
)
def test_a_missing_extra_names_its_install_command(statement, extra):
    result = run(f"{WITHOUT_EXTRAS}import fastfx; {statement}")
    assert f'pip install ".[{extra}]"' in result.stderr.splitlines()[-1]


def test_the_command_tells_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fastfx {fastfx.__version__}\n"


PUBLIC = {
    "fastfx": """FastfxError Graph GraphError GraphModule Node Status VerificationError
        fold_constants freeze install map_aggregate map_arg simplify status uninstall""",
    "fastfx.passes": """CycleError Dialect Effect FoldReport PassError PassManager PassReport
        eliminate_common_subexpressions eliminate_dead_code fold_constants rewrite
        sort_topologically""",
    "fastfx.rewrite": """ANY Language NoMatch RewriteReport Rewriter Rule RuleError Schema Value
        check_rule constant either""",
    "fastfx.onnx": "Report export fold fold_file simplify simplify_file",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_stay(name):
    module = importlib.import_module(name)
    assert set(module.__all__) == set(PUBLIC[name].split())
    assert all(getattr(module, each) is not None for each in module.__all__)


@pytest.mark.parametrize(
    "path",
    [
        *("FoldedGraphModule", "split_const_subgraphs", "get_unique_attr_name_in_module"),
        *("from_fx", "to_fx", "torch.dialect.TorchDialect", "torch.backend.backend"),
        *("numpy.dialect.NumpyDialect", "errors.FastfxError"),
    ],
)
def test_the_other_documented_names_stay(path):
    pytest.importorskip("torch")
    assert callable(pkgutil.resolve_name(f"fastfx.{path}"))
