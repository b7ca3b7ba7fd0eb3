"""The catalog lists exactly what the modules register, and loads only what is asked for."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

from fastfx.onnx import kernels
from fastfx.onnx.kernels.catalog import MODULES
from fastfx.onnx.kernels.registry import KERNELS


def test_every_kernel_is_listed():
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    assert set(KERNELS) == set(MODULES)


def test_operators_are_listed_under_their_own_module():
    for op_type, module in MODULES.items():
        source = importlib.import_module(f"{kernels.__name__}.{module}").__file__
        assert f'"{op_type}"' in Path(source).read_text()


def test_little_is_imported():
    unwanted = {"onnx", "ml_dtypes", "fastfx.onnx.kernels.matrix"}
    code = f"""if True:
        import sys
        from fastfx.onnx.kernels import find
        print(find("Add", 17) is not None, {unwanted} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True set()"
