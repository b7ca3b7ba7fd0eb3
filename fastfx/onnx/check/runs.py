"""Run a model under onnxruntime before and after it is transformed, and compare the outputs."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from fastfx.errors import FastfxError
from fastfx.files import temporary_folder
from fastfx.ir.node import Node
from fastfx.onnx.check.comparison import largest_difference
from fastfx.onnx.check.feeds import Feeds, generated_feeds, given_feeds
from fastfx.onnx.io.saving import ModelFiles
from fastfx.onnx.model.effects import RANDOM
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.operators import Attribute

#: Whether to check, or the inputs to check on, by name.
CheckInputs = bool | Mapping[str, Any] | None


def import_runtime() -> ModuleType:
    """Import onnxruntime, or say how to install it."""
    try:
        return importlib.import_module("onnxruntime")
    except ModuleNotFoundError:
        raise FastfxError("checking needs onnxruntime: run pip install onnxruntime") from None


class Check:
    """Holds the original's outputs until the result is there.

    onnxruntime seeds a random node by its position, which a fold changes. So a model that has such
    nodes is run as a temporary copy, in which each has a seed of its own.

    Args:
        inputs: The user's arrays, or None to make some up.
        folder: Where temporary copies go. None means the system's folder.
    """

    def __init__(self, inputs: Mapping[str, Any] | None, folder: Path | None) -> None:
        self._runtime = import_runtime()
        self._inputs, self._folder = inputs, folder
        self._seeds: dict[Node, int] = {}
        self._feeds: Feeds = {}
        self._expected: list[Any] = []

    @staticmethod
    def of(check: CheckInputs, folder: Path | None = None) -> Check | None:
        """Return the Check that a `check=` argument asks for."""
        if isinstance(check, Mapping):
            return Check(check, folder)
        if check not in (None, True, False):
            raise TypeError(f"check must be True or a dict of arrays, not {check!r}")
        return Check(None, folder) if check else None

    def run_original(self, model: Model, stored: Path | bytes | None) -> list[Any]:
        """Return the model's outputs. `stored` is its file or its bytes, if those still match."""
        given = self._inputs
        attempts = generated_feeds(model) if given is None else [given_feeds(model, given)]
        with self._session(model, stored, "the original") as session:
            errors = []
            for feeds in attempts:
                try:
                    self._feeds, self._expected = feeds, session.run(None, feeds)
                    return self._expected
                except Exception as error:  # onnxruntime's errors have no base class of their own.
                    errors.append(error)
        if given is not None:
            raise _failure("run the original on the given inputs", errors[0])
        advice = "; give it real ones with --check-inputs, or check={...} in Python"
        raise _failure("run the original on generated inputs", errors[0], advice)

    def run_result(self, model: Model, stored: Path | bytes | None) -> list[Any]:
        """Return the changed model's outputs, for the inputs that the original had."""
        with self._session(model, stored, "the result") as session:
            try:
                return list(session.run(None, self._feeds))
            except Exception as error:
                raise _failure("run the result", error) from None

    def compare(self, model: Model, stored: Path | bytes | None) -> float:
        """Return the largest absolute difference in any output, or raise if one is too large."""
        results = self.run_result(model, stored)
        outputs = zip(model.main.outputs, results, self._expected, strict=True)
        return max(
            (largest_difference(p.label, got, want) for p, got, want in outputs), default=0.0
        )

    @contextmanager
    def _session(self, model: Model, stored: Path | bytes | None, what: str) -> Iterator[Any]:
        runtime = self._runtime
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        # Otherwise a product with a weight that has become constant is summed in another order.
        options.add_session_config_entry("session.disable_prepacking", "1")
        with ExitStack() as stack:
            if (unseeded := _unseeded(model)) or stored is None:
                folder = stack.enter_context(temporary_folder(self._folder))
                stored = self._save_copy(model, unseeded, folder)
            try:
                session = runtime.InferenceSession(stored, options, ["CPUExecutionProvider"])
            except Exception as error:
                raise _failure(f"load {what}", error) from None
            yield session

    def _save_copy(self, model: Model, unseeded: list[Node], folder: Path) -> Path:
        operators = {node: node.target for node in unseeded}
        for node, operator in operators.items():
            number = self._seeds.setdefault(node, len(self._seeds) + 1)
            seed = Attribute.of("seed", number if operator.op_type == "Dropout" else float(number))
            node.target = replace(operator, attributes=[*operator.attributes, seed])
        files = ModelFiles(model, "model.data")
        for node, operator in operators.items():
            node.target = operator
        with (folder / "model.onnx").open("wb") as file, (folder / "model.data").open("wb") as data:
            files.write(file, lambda: data)
        return folder / "model.onnx"


def _unseeded(model: Model) -> list[Node]:
    """Return the nodes that may draw random numbers, and have no seed."""
    return [
        node
        for node in model.calls(*RANDOM, "Dropout")
        if node.target.attribute("seed") is None
        and (node.target.op_type != "Dropout" or len(node.args) > 2)
    ]


def _failure(action: str, error: Exception, advice: str = "") -> FastfxError:
    cause = " ".join(str(error).split())[:300]
    return FastfxError(f"check failed: onnxruntime cannot {action}: {cause}{advice}")
