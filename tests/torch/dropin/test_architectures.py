"""Exports of many real architectures, with the switch off and on, compared in every detail.

FASTFX_TEST_SCALE=2 or more decomposes every one of them, where a usual run takes a share.
"""

import os

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from fastfx.torch import dropin
from tests.torch import zoo
from tests.torch.dropin.traces import describe_program

pytestmark = pytest.mark.filterwarnings("ignore")

DECOMPOSED = zoo.NAMES[:: 1 if int(os.environ.get("FASTFX_TEST_SCALE", "1")) > 1 else 6]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", zoo.NAMES)
def test_export(name, dynamic):
    model, x = zoo.architecture(name)
    shapes = [dict.fromkeys(range(2 if name in zoo.TEXT else 1), Dim.AUTO)] if dynamic else None

    def export():
        FakeTensorMode.cache_clear()
        programs = [torch.export.export(model, (x,), dynamic_shapes=shapes)]
        if name in DECOMPOSED:
            programs.append(programs[0].run_decompositions())
        return [line for each in programs for line in describe_program(each)]

    stock = export()
    for verify in (False, True)[: 1 + (name in DECOMPOSED)]:
        with dropin.install(verify=verify):
            assert {"fake tensors", "pytree", "tracer"} <= set(dropin.status().active)
            assert export() == stock
