"""Judge a file-to-file constant folder on one ``cases.Case``.

The oracle is onnxruntime, with graph optimizations off, running the original model.
"""

from __future__ import annotations

import copy
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from tests.onnx.cases import Case


def check(case: Case, fold_file: Callable[[str, str], object]) -> str | None:
    """Return None if ``fold_file(src_path, dst_path)`` handles ``case``, else what went wrong.

    Problems are joined by "; " and each starts with its kind: crash, source, invalid,
    interface, metadata, wrong, kept, growth, orphans or gone. The two paths are in
    different directories, and the source directory is deleted before the result is read.
    """
    with tempfile.TemporaryDirectory() as root:
        src, dst = Path(root, "src", "model.onnx"), Path(root, "dst", "folded.onnx")
        src.parent.mkdir()
        dst.parent.mkdir()
        onnx.save(
            copy.deepcopy(case.model),  # saving external data strips the tensors in place
            src,
            save_as_external_data=case.external_data,
            location="weights.bin",
        )
        onnx.checker.check_model(src, full_check=True)
        expected = _run(case.model, case)
        source_files = _read_files(src.parent)

        try:
            fold_file(str(src), str(dst))
        except Exception as error:
            return f"crash: {_brief(error)}"
        if _read_files(src.parent) != source_files:
            return "source: the input directory was modified"
        shutil.rmtree(src.parent)

        try:
            onnx.checker.check_model(dst, full_check=True)
            folded = onnx.load(dst)
        except Exception as error:
            return f"invalid: {_brief(error)}"
        growth = _total_size(_read_files(dst.parent)) - _total_size(source_files)

    problems = [
        *_interface_problems(case.model, folded),
        *_value_problems(case, folded, expected),
        *_structure_problems(case, folded, growth),
    ]
    return "; ".join(problems) or None


def _interface_problems(original, folded) -> Iterator[str]:
    before = _interface(original, original.ir_version)
    after = _interface(folded, original.ir_version)
    for part in before:
        if before[part] != after[part]:
            yield f"interface: {part} {before[part]} became {after[part]}"
    if lost := _annotations(original) - _annotations(folded):
        yield "metadata: lost " + ", ".join(sorted(where for where, _ in lost))


def _value_problems(case, folded, expected) -> Iterator[str]:
    try:
        actual = _run(folded, case)
    except Exception as error:
        yield f"invalid: onnxruntime says {_brief(error)}"
        return
    for name, want in expected.items():
        got = actual.get(name)
        if got is None:
            continue  # already reported as an interface change
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            yield f"wrong: {name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        elif not _same_values(got, want, case.rtol):
            yield f"wrong: {name} starts {got.ravel()[:4]}, expected {want.ravel()[:4]}"


def _structure_problems(case, folded, growth) -> Iterator[str]:
    graphs = [*_graphs(folded.graph)]
    bodies = graphs + [body for function in folded.functions for body in _graphs(function)]
    nodes = [node for body in bodies for node in body.node]
    op_types = {node.op_type for node in nodes}
    used = {name for node in nodes for name in node.input}
    used |= {value.name for graph in graphs for value in (*graph.input, *graph.output)}

    if missing := [op for op in case.kept if op not in op_types]:
        yield f"kept: {', '.join(missing)} disappeared"
    if growth > case.max_growth_bytes:
        yield f"growth: {growth} bytes, limit {case.max_growth_bytes}"
    if orphans := [t.name for graph in graphs for t in graph.initializer if t.name not in used]:
        yield f"orphans: unused initializers {', '.join(orphans)}"
    if left := [op for op in case.gone if op in op_types]:
        yield f"gone: {', '.join(left)} still present"


def _run(model, case) -> dict[str, np.ndarray]:
    model = copy.deepcopy(model)
    model.functions.extend(case.hidden_functions)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, case.feeds), strict=True))


def _same_values(got, want, rtol) -> bool:
    if rtol and want.dtype.kind == "f":
        return np.allclose(got, want, rtol=rtol, atol=0, equal_nan=True)
    return got.tobytes() == want.tobytes()


def _interface(model, source_ir_version) -> dict[str, list]:
    """Return what callers depend on. Before IR 4 an initializer is not a real input."""
    fixed = {t.name for t in model.graph.initializer} if source_ir_version < 4 else set()
    return {
        "inputs": [value.name for value in model.graph.input if value.name not in fixed],
        "outputs": [value.name for value in model.graph.output],
        "opset": [opset.version for opset in model.opset_import if not opset.domain],
    }


def _annotations(model) -> set[tuple[str, object]]:
    """Return every descriptive field that is set, as (where, value) pairs."""
    graph = model.graph
    parts = [("model", model), ("graph", graph)]
    parts += [(part.name, part) for part in (*graph.input, *graph.output, *graph.node)]
    found = {("model.domain", model.domain), ("model.model_version", model.model_version)}
    for label, part in parts:
        found.add((f"{label}.doc_string", part.doc_string))
        found.update((f"{label}[{entry.key}]", entry.value) for entry in part.metadata_props)
    return {(where, value) for where, value in found if value}


def _graphs(body) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Yield a graph or function, then every subgraph nested in it."""
    yield body
    for node in body.node:
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(subgraph)


def _read_files(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _total_size(files: dict[Path, bytes]) -> int:
    return sum(map(len, files.values()))


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]
