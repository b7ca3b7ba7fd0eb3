"""Fold or simplify an ONNX file, or a model in memory.

`transform_model` and `transform_file` do all that surrounds the work: they apply the options, load,
check, write and report. The work itself is a `Transform`, of which `fold_model` is one.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastfx.errors import FastfxError, require
from fastfx.files import Outputs, refuse_other_format
from fastfx.onnx import interface
from fastfx.onnx.check.runs import Check, CheckInputs
from fastfx.onnx.declarations import correct_declarations
from fastfx.onnx.functions import drop_uncalled_functions, uncalled_functions
from fastfx.onnx.io.external import DataFiles
from fastfx.onnx.io.loading import load_bytes, load_file
from fastfx.onnx.io.saving import ModelFiles, data_path, replaces_input
from fastfx.onnx.io.writer import Encoding
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.weights import Store
from fastfx.onnx.options import OnnxOptions
from fastfx.onnx.pipeline import Pipeline, Progress
from fastfx.onnx.proto.pieces import join
from fastfx.onnx.report import Outcome, Report

if TYPE_CHECKING:
    import onnx

    from fastfx.rewrite import Rule

StrPath = str | os.PathLike[str]
#: Changes a loaded model in place.
Transform = Callable[[Model, Store, OnnxOptions, Progress | None], Outcome]


def fold(model: onnx.ModelProto, *, check: CheckInputs = False, **options: Any) -> onnx.ModelProto:
    """Return a folded copy of a model. See `fold_file` for `check` and the options.

    Tensors whose external data is not loaded keep their references, and are not folded.
    """
    return transform_model(fold_model, model, check=check, **options)


def fold_file(
    src: StrPath,
    dst: StrPath,
    *,
    check: CheckInputs = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Fold the model in `src` into `dst`, which appears whole or not at all, and may be `src`.

    If the model has external data, or outgrows 2 GB, its weights go to `<dst>.data`, or to a
    numbered name if another model may need that one.

    Args:
        check: Run both models under onnxruntime first, and write nothing unless they agree. True
            makes up the inputs; or give a dict of arrays, by input name.
        dry_run: Make the report, and write nothing.
        progress: Called with a stage's name, how much of it is done, and how much there is.
        options: `input_shapes`, `dims`, `outputs`, `constant_initializers`, `size_limit`, `skip`
            and `strip_metadata`: see `fastfx.onnx.options.OnnxOptions`.

    Raises:
        FastfxError: The file is no usable model, an option does not fit it, or the check failed.
    """
    return transform_file(
        fold_model, src, dst, check=check, dry_run=dry_run, progress=progress, **options
    )


def simplify(
    model: onnx.ModelProto,
    *,
    rules: Iterable[Rule] | Rule = (),
    exact: bool = False,
    skip_rules: Iterable[str] = (),
    **options: Any,
) -> onnx.ModelProto:
    """Return a simplified copy of a model. See `simplify_file` for the arguments."""
    from fastfx.onnx.simplifier import Simplifier  # Here, so that a fold does not load the rules.

    return transform_model(Simplifier(rules, exact, skip_rules), model, **options)


def simplify_file(
    src: StrPath,
    dst: StrPath,
    *,
    rules: Iterable[Rule] | Rule = (),
    exact: bool = False,
    skip_rules: Iterable[str] = (),
    **options: Any,
) -> Report:
    """Fold, rewrite, merge and prune the model in `src` until nothing changes, into `dst`.

    Args:
        rules: Rules of your own, which are tried before the built-in ones.
        exact: Use only the rules that keep every bit. Otherwise results are equal up to rounding.
        skip_rules: The names of built-in rules not to use, or "all".
        options: All that `fold_file` takes.
    """
    from fastfx.onnx.simplifier import Simplifier

    return transform_file(Simplifier(rules, exact, skip_rules), src, dst, **options)


def fold_model(
    model: Model, store: Store, options: OnnxOptions, progress: Progress | None
) -> Outcome:
    """The Transform that folds constants."""
    pipeline = Pipeline(model, store, progress, size_limit=options.size_limit, skip=options.skip)
    pipeline.run()
    return Outcome(pipeline.skipped)


def transform_model(
    transform: Transform, model: onnx.ModelProto, *, check: CheckInputs = False, **given: Any
) -> onnx.ModelProto:
    """Return a transformed copy of a model."""
    model_type = require("onnx").ModelProto
    if not isinstance(model, model_type):
        kind = type(model).__name__
        raise TypeError(f"this takes an onnx.ModelProto, not {kind}: fold_file takes a path")
    from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

    options, checker = OnnxOptions.of(**given), Check.of(check)
    try:
        original = model.SerializeToString()
    except EncodeError:
        advice = "save it with external data, and use fold_file"
        raise FastfxError(f"a model over 2 GB cannot be folded in memory: {advice}") from None
    loaded = load_bytes(original, options.named_nodes, options.constant_initializers)
    _run(transform, loaded, original, Store(None, external=False), options, checker, None)
    result = join(Encoding(loaded, None).pieces)
    if checker:
        checker.compare(loaded, result)
    return model_type.FromString(result)


def transform_file(
    transform: Transform,
    src: StrPath,
    dst: StrPath,
    *,
    check: CheckInputs = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **given: Any,
) -> Report:
    """Transform the model in `src` into `dst`, as `fold_file` describes."""
    source, target = Path(src), Path(dst)
    refuse_other_format(source, target, ".onnx")
    # Large temporary files go beside the output, which is known to need the room.
    scratch = None if dry_run else target.parent
    options, checker = OnnxOptions.of(**given), Check.of(check, scratch)
    inputs, in_place = DataFiles(source), replaces_input(source, target)
    with ExitStack() as stack:
        outputs = stack.enter_context(Outputs())
        file = stack.enter_context(source.open("rb"))
        out = None if dry_run else outputs.create(target, like=source)
        with _about(source):
            model = load_file(file, inputs, options.named_nodes, options.constant_initializers)
            data = data_path(source, target, inputs)
            bytes_before = source.stat().st_size + inputs.size
            store = Store(scratch or Path(tempfile.gettempdir()), external=bool(inputs.paths))
            stack.enter_context(closing(store))
            outcome = _run(transform, model, source, store, options, checker, progress)
            files = ModelFiles(model, data.name)
            if out is not None:
                weights = inputs.most_private() or source
                files.write(out, lambda: outputs.create(data, weights, in_place), progress)
            draft = None if out is None else Path(out.name)
            difference = checker.compare(model, draft) if checker else None

    if in_place and inputs.paths and not dry_run:
        first, *others = sorted(inputs.locations)
        more = f" and {len(others):,} more" if others else ""
        outcome.notes.append(f"the model no longer needs {first}{more}, left as it was")
    encoding, written = files.encoding, (target, data) if files.data else (target,)
    labels = sorted({*model.counts, *encoding.counts})
    return Report(
        operators={label: (model.counts[label], encoding.counts[label]) for label in labels},
        initializers=(model.initializers, encoding.initializers),
        initializer_bytes=(model.initializer_bytes, encoding.initializer_bytes),
        file_bytes=(bytes_before, files.size),
        files=() if dry_run else tuple(map(str, written)),
        skipped=tuple(outcome.skipped),
        notes=tuple(outcome.notes),
        difference=difference,
        rules=outcome.rules,
        declined=tuple(outcome.declined),
    )


def _run(
    transform: Transform,
    model: Model,
    original: Path | bytes,
    store: Store,
    options: OnnxOptions,
    checker: Check | None,
    progress: Progress | None,
) -> Outcome:
    """Apply the options, run the transform, and leave the model ready to be written."""
    never_called = uncalled_functions(model, set())
    notes = interface.unmatched_names_note(model, options.skip)
    interface.fix_dimensions(model, options.input_shapes, options.dims)
    if options.outputs and (dropped := interface.select_outputs(model, options.outputs)):
        notes.append(f"inputs that these outputs do not need are gone: {', '.join(dropped)}")
    if options.strip_metadata:
        model.strip_metadata()
    if checker:
        checker.run_original(model, None if options.outputs else original)

    outcome = transform(model, store, options, progress)
    drop_uncalled_functions(model, never_called)
    notes += correct_declarations(model, refine=options.changes_interface)
    outcome.notes += notes + interface.default_inputs_note(model, bool(outcome.rules))
    return outcome


@contextmanager
def _about(path: Path) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except FastfxError as error:
        raise FastfxError(f"{path}: {error}") from None
