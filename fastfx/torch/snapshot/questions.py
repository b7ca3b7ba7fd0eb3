"""Noting what a model's code asks during export, which bakes in the answers and adds no guard."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from fastfx.torch.fx.checks import Setting, read_setting
from fastfx.torch.fx.modules import package_of

_SETTINGS = (
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "is_autocast_enabled",
    "get_autocast_dtype",
    "get_default_dtype",
)
_STRIDES = ("is_contiguous", "stride")
_DTYPES = ("dtype", "element_size", "itemsize", "nbytes", "new", "new_tensor", "type")


@dataclass
class Questions:
    """What code outside PyTorch has asked, in one thread.

    Attributes:
        settings: The global settings, with their values outside any region that the model opened.
        strides: Whether it asked how a tensor is laid out.
        devices: Those on which it asked for a dtype that autocast may have chosen.
    """

    settings: list[Setting] = field(default_factory=list)
    strides: bool = False
    devices: set[str] = field(default_factory=set)

    def assumed(self) -> list[Setting]:
        """Return the settings on which the answers depend."""
        found = list(self.settings)
        for device in filter(torch.amp.is_autocast_available, sorted(self.devices)):
            found.append(read_setting(torch.is_autocast_enabled, device))
            if found[-1].value:
                found.append(read_setting(torch.get_autocast_dtype, device))
        return list(dict.fromkeys(found))


@contextmanager
def noting_questions() -> Iterator[Questions]:
    questions, thread = Questions(), threading.get_ident()
    settings: dict[tuple[Any, ...], None] = {}

    def noting(usual: Callable[..., Any], note: Callable[..., object]) -> Callable[..., Any]:
        def ask(*args: Any, **kwargs: Any) -> Any:
            if calling_package() not in ("torch", "fastfx") and threading.get_ident() == thread:
                note(*args, *kwargs.values())
            return usual(*args, **kwargs)

        return ask

    def note_setting(*call: Any) -> None:
        settings[call] = None

    def note_strides(*_: Any) -> None:
        questions.strides = True

    def note_dtype(tensor: Tensor, *_: Any) -> None:
        if not isinstance(tensor, nn.Parameter) and tensor.dtype.is_floating_point:
            questions.devices.add(tensor.device.type)

    def note_conversion(_: Tensor, like: Any = None, *__: Any) -> None:
        if isinstance(like, Tensor):
            note_dtype(like)

    with ExitStack() as stack:

        def patch(owner: Any, name: str, note: Callable[..., object]) -> None:
            usual = getattr(owner, name)
            new = noting(usual, note) if callable(usual) else property(noting(usual.__get__, note))
            stack.enter_context(mock.patch.object(owner, name, new))

        for name in _SETTINGS:
            patch(torch, name, functools.partial(note_setting, getattr(torch, name)))
        for name in _STRIDES:
            patch(Tensor, name, note_strides)
        for name in _DTYPES:
            patch(FakeTensor, name, note_dtype)
        patch(FakeTensor, "to", note_conversion)
        yield questions
    questions.settings = [read_setting(*call) for call in settings]


def calling_package() -> str:
    """Return the top package of the code that called the caller."""
    return package_of(sys._getframe(2).f_globals.get("__name__"))
