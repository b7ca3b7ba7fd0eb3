"""Restoring the random generators that a model's code draws from."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastfx.torch.dialect.tensors import reachable, tensors_in


@contextmanager
def keeping_generators(values: Any) -> Iterator[None]:
    """Restore PyTorch's generators: the CPU's, those of some values' devices, and their own."""
    kind = getattr(torch.accelerator.current_accelerator(), "type", None)
    indices = {tensor.device.index for tensor in tensors_in(values) if tensor.device.type == kind}
    own = [(x, x.get_state()) for x in reachable(values) if type(x) is torch.Generator]
    try:
        with torch.random.fork_rng(sorted(indices), device_type=kind if indices else "cpu"):
            yield
    finally:
        for generator, state in own:
            generator.set_state(state)


@contextmanager
def keeping_python_generators() -> Iterator[None]:
    """Restore the global generators of `random` and NumPy."""
    pythons, numpys = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
