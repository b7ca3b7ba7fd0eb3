"""Each small model pins down one thing that a folder must get right, file to file."""

import pytest

from fastfx.onnx import fold_file
from tests.onnx.cases import CASES
from tests.onnx.judge import check


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    assert check(CASES[name](), fold_file) is None
