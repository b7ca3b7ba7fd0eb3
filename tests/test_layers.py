"""Imports point one way. Cython modules count too, which is why no import linter does this."""

import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import fastfx

PACKAGE = Path(fastfx.__file__).parent

# Lowest first. A room imports only from those before it; names in one string are independent.
LAYERS = {
    "fastfx": [
        *("errors", "formats files tables", "ir", "analysis", "rewrite", "passes"),
        *("numpy torch", "onnx", "api", "commands", "cli"),
    ],
    "fastfx.torch": [
        *(
            "upstream",
            "fx",
            "dialect dropin",
            "rules watching",
            "capture dynamo",
            "snapshot",
            "pipeline",
        ),
    ],
    "fastfx.onnx": [
        *("proto", "kernels", "model", "io", "evaluation", "shapes", "dialect", "check", "rules"),
    ],
}
_IMPORT = re.compile(r"^( *)(?:from ([\w.]+) c?import (\([^)]*\)|.*)|c?import ([\w.]+))", re.M)
_FOR_TYPE_CHECKERS = re.compile(r"^if TYPE_CHECKING:\n(?:(?: .*)?\n)+", re.M)


def sources():
    found = {}
    for path in PACKAGE.rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd"):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            name = name.removesuffix(".__init__")
            found[name] = found.get(name, "") + path.read_text("utf-8")
    return found


def imports(*, in_functions):
    """Yield each module with each that it imports."""
    modules = sources()
    for importer, text in modules.items():
        for indent, package, names, plain in _IMPORT.findall(_FOR_TYPE_CHECKERS.sub("", text)):
            if indent and not in_functions:
                continue
            for name in re.findall(r"(?<!as )\b\w+", names.partition("#")[0]) or [""]:
                submodule = f"{package}.{name}"
                imported = submodule if submodule in modules else package or plain
                if imported != importer and name != "as":
                    yield importer, imported


def room(module, parent):
    inside = module.startswith(f"{parent}.")
    return module.removeprefix(f"{parent}.").partition(".")[0] if inside else None


@pytest.mark.parametrize("parent", LAYERS)
def test_a_room_imports_only_from_lower_ones(parent):
    levels = {name: level for level, names in enumerate(LAYERS[parent]) for name in names.split()}
    upward = [
        (importer, imported)
        for importer, imported in imports(in_functions=True)
        if (source := room(importer, parent)) in levels
        and (target := room(imported, parent)) not in (source, None, "autoload")
        and levels.get(target, len(levels)) >= levels[source]
    ]
    assert not upward


def test_there_are_no_circles():
    sorter = TopologicalSorter()
    for importer, imported in imports(in_functions=False):
        sorter.add(importer, imported)
    assert "fastfx.ir.graph" in sorter.static_order()


def test_the_core_imports_no_framework():
    core = {"ir", "analysis", "passes"}
    assert not [
        (importer, imported)
        for importer, imported in imports(in_functions=True)
        if room(importer, "fastfx") in core and imported.split(".")[0] in ("torch", "onnx", "numpy")
    ]


def test_the_passes_load_no_framework():
    program = "import sys, fastfx.passes; print({'torch', 'onnx', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_folding_loads_neither_the_drop_in_nor_what_takes_long_to_import():
    pytest.importorskip("torch")
    program = (
        "import sys, torch, fastfx\n"
        "for fold in (fastfx.fold_constants, fastfx.freeze, fastfx.split_const_subgraphs):\n"
        "    fold(torch.fx.symbolic_trace(torch.nn.Linear(2, 2)))(torch.ones(2))\n"
        "print(sorted({'fastfx.torch.dropin', 'sympy', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
