"""Running a module under Dynamo, in a cache of compiled frames that is its own."""

from __future__ import annotations

import builtins
import functools
import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, fx, nn
from torch._C._dynamo import eval_frame as hook
from torch._dynamo import convert_frame, eval_frame, exc, pgo, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.nn.modules.lazy import LazyModuleMixin

from fastfx.passes.report import FoldReport
from fastfx.torch.dynamo.configuration import like_eager
from fastfx.torch.dynamo.draws import CallbackKeepingDraws
from fastfx.torch.dynamo.exceptions import ExceptionPolicy, closing_regions, is_repeatable
from fastfx.torch.dynamo.guards import FrameGuards, noting_traced_code
from fastfx.torch.dynamo.rerun import asking_for_rerun
from fastfx.torch.watching.patches import patched_method

# Work on sizes folds only while they are static, so a function's first compilations are.
_STATIC_COMPILATIONS = 3
_MAX_COMPILATIONS = 16
_MAX_FAILURES = 3
# Dynamo allows 256 compilations of one function in all. The rest are for the user's own.
_MAX_SHARED_ENTRIES = 128

# From now on a function runs as it is, and those that it calls are compiled one by one.
_ONLY_ITS_CALLEES = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
# The same, except for the calls that what is already cached suits.
_NO_MORE_OF_IT = ConvertFrameReturn(FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT))
# This call and all that it makes run as they are, and what is cached stays.
_ONCE_UNCOMPILED = ConvertFrameReturn(
    FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False
)

_routes: weakref.WeakValueDictionary[int, DynamoRoute] = weakref.WeakValueDictionary()


class _NotRepeatable(Exception):
    """The graph writes or draws, so it has to be traced again, with more breaks."""


def _call_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(model).forward(model, *args, **kwargs)


class DynamoRoute:
    """Runs a module's `forward`, with each graph in it replaced by `fold(graph, inputs)`.

    That gives a `CompiledGraph`. Whatever Dynamo cannot capture runs as it is.

    Attributes:
        latest: The result of `fold` that ran last.
        folded_runs: How many times one that has folded something has run.
        attempts: How many times Dynamo has set out to compile a frame.
    """

    def __init__(
        self,
        model: nn.Module,
        fold: Callable[[fx.GraphModule, Sequence[Any]], Any],
        pure: Collection[Any],
    ) -> None:
        self.latest: Any = None
        self.folded_runs = self.attempts = 0
        self._model, self._fold, self._pure = model, fold, pure
        self._have_run: dict[int, Any] = {}
        self._id = next(eval_frame._next_isolate_recompiles_id)
        self._callback = CallbackKeepingDraws(_Converter(self._id), Hooks())
        # Compiled frames hang on code objects. With no graph break, they all hang on this one.
        scope = {"__name__": __name__, "__builtins__": builtins}
        self._entry = FunctionType(_call_forward.__code__.replace(), scope)
        self._kept: list[Any] = []
        self._compilations: Counter[CodeType] = Counter()
        self._failures: Counter[CodeType] = Counter()
        self._seen_sizes: Any = defaultdict(pgo.CodeState)
        self._breaks: dict[str, str] = {}
        _routes[self._id] = self

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the `forward` of the model's class would."""
        entry, outer_id = self._entry, hook.set_eval_frame_isolate_recompiles_id(self._id)
        was_skipping_guards = hook.set_skip_guard_eval_unsafe(False)
        outer_callback = hook.set_eval_frame(self._callback)
        try:
            return entry(self._model, args, kwargs)
        finally:
            hook.set_eval_frame(outer_callback)
            hook.set_skip_guard_eval_unsafe(was_skipping_guards)
            hook.set_eval_frame_isolate_recompiles_id(outer_id)

    @property
    def report(self) -> FoldReport:
        """The sum of the graphs' reports, with the graph breaks in `left` under their places."""
        reports = [graph.report for _, graph in sorted(self._have_run.items())]
        if len(reports) > 1:
            reports = [_prefixed(each, f"graph{index}.") for index, each in enumerate(reports)]
        return FoldReport(
            folded=tuple(name for each in reports for name in each.folded),
            stored=tuple(name for each in reports for name in each.stored),
            pruned=tuple(name for each in reports for name in each.pruned),
            bytes_added=sum(each.bytes_added for each in reports),
            left=functools.reduce(dict.__or__, (each.left for each in reports), dict(self._breaks)),
        )

    def convert(self, frame: Any, cache_entry: Any) -> ConvertFrameReturn:
        """Compile a frame that no cached one suits, or say how it is to run instead."""
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR:
            return _ONLY_ITS_CALLEES
        if self._compilations[code] >= _MAX_COMPILATIONS:
            self._note(code, "it has been called in too many ways, and new ones run unfolded")
            # Attention reads its layer's number, so it differs for each. Its projections do not.
            return _ONCE_UNCOMPILED if code is self._entry.__code__ else _NO_MORE_OF_IT
        if hook._get_total_cache_entry_count(code) >= _MAX_SHARED_ENTRIES:
            self._note(code, "it has been compiled for too many other models")
            return _ONLY_ITS_CALLEES
        # Dynamo would initialize a lazy layer as it traces, and then undo the random draws.
        if code is self._entry.__code__ and any(map(_is_lazy, self._model.modules())):
            self._note(code, "calls run unfolded until every lazy layer has been initialized")
            return _ONCE_UNCOMPILED
        # A graph names a method, so it would call a wrapper that Dynamo has traced through.
        if method := patched_method(vars(Tensor), vars(nn.Parameter)):
            self._note(self._entry.__code__, f"the {method} method of tensors is monkeypatched")
            return _ONCE_UNCOMPILED
        self.attempts += 1
        try:
            return self._compile(frame, cache_entry, may_rerun=True)
        except (exc.Unsupported, exc.SkipFrame) as error:
            self._note(_place_of(error) or code, f"graph break: {_summary(error)}")
            return _ONLY_ITS_CALLEES
        except Exception as error:
            # A call with bad arguments fails here too, and says nothing about later calls.
            self._failures[code] += 1
            if self._failures[code] < _MAX_FAILURES:
                return _ONCE_UNCOMPILED
            self._note(_place_of(error) or code, f"Dynamo failed: {_summary(error)}")
            return _ONLY_ITS_CALLEES

    def _compile(self, frame: Any, cache_entry: Any, *, may_rerun: bool) -> ConvertFrameReturn:
        code, known_breaks = frame.f_code, len(utils.graph_break_reasons)
        is_dynamic = self._compilations[code] >= _STATIC_COMPILATIONS
        policy = ExceptionPolicy(may_rerun=may_rerun)
        backend = functools.partial(self._backend, policy)
        try:
            with (
                like_eager(self._seen_sizes, policy, dynamic=is_dynamic),
                noting_traced_code() as traced,
            ):
                convert = convert_frame.convert_frame_assert(backend, one_graph=False)
                result = convert(frame, cache_entry, Hooks(), {})
        except exc.BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, _NotRepeatable):
                raise
            result = None
        finally:
            for each in utils.graph_break_reasons[known_breaks:]:
                place = each.user_stack[-1] if each.user_stack else code
                self._note(place, f"graph break: {_summary(each.reason)}")
            del utils.graph_break_reasons[known_breaks:]
        if result is None:
            return self._compile(frame, cache_entry, may_rerun=False)
        if result.guarded_code is None:
            return result
        guards = FrameGuards(result.guarded_code.guard_manager, frame, traced)
        if obstacle := guards.obstacle():
            self._note(code, f"graph break: {obstacle}")
            return _ONLY_ITS_CALLEES
        self._kept.append(guards.install())
        if not guards.accept(frame):
            self._note(code, "graph break: it would have to be compiled again for each call")
            return _ONLY_ITS_CALLEES
        self._compilations[code] += 1
        return result

    def _backend(
        self, policy: ExceptionPolicy, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        """Fold a graph. Dynamo gets no reference to it, since it would keep that for ever."""
        if policy.needs_rerun and not is_repeatable(module, self._pure):
            raise _NotRepeatable
        self._kept.append(self._fold(module, inputs))
        run = functools.partial(_run_graph, self._id, len(self._kept) - 1)
        closing = closing_regions(module.graph, run)
        return asking_for_rerun(closing) if policy.needs_rerun else closing

    def _note(self, place: Any, reason: str) -> None:
        if isinstance(place, CodeType):
            is_entry = place is self._entry.__code__
            name = "forward" if is_entry else f"{place.co_filename}:{place.co_firstlineno}"
        else:
            name = f"{place.filename}:{place.lineno}"
        self._breaks.setdefault(name, reason)


def _run_graph(route_id: int, index: int, *inputs: Any) -> Any:
    route = _routes[route_id]
    route.latest = route._have_run[index] = graph = route._kept[index]
    route.folded_runs += bool(graph.report.folded)
    return graph(*inputs) if graph.is_needed else graph.run(*inputs)


class _Converter:
    """A route's callback, which Dynamo keeps for ever, and which therefore knows only its number.

    The number of the current region is shared by all threads, and the callback is not. So it is by
    the callback's backend that Dynamo's cache tells one route's frames from another's.
    """

    def __init__(self, route_id: int) -> None:
        self._route_id = route_id
        self._torchdynamo_orig_backend = functools.partial(_run_graph, route_id)

    def __call__(self, frame: Any, cache_entry: Any, *_: Any, **__: Any) -> ConvertFrameReturn:
        # Another thread may have gone back to the region of the user's own compilations.
        if hook.get_eval_frame_isolate_recompiles_id() not in _routes:
            return _ONCE_UNCOMPILED
        return _routes[self._route_id].convert(frame, cache_entry)

    def _clone_with_backend(self, backend: Any) -> _Converter:
        """Decline the backend that splits graphs under `DistributedDataParallel`."""
        return self


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def _place_of(error: Exception) -> Any:
    stack = getattr(error, "real_stack", None)
    return stack[-1] if stack else None


def _summary(message: Any) -> str:
    """Return the explanation in one of Dynamo's long messages, or else its first line."""
    text = str(message).strip()
    if text.startswith("generic_jump"):
        return "it branches on the value of a tensor"
    return (text.partition("Explanation: ")[2] or text).partition("\n")[0]


def _prefixed(report: FoldReport, prefix: str) -> FoldReport:
    names: dict[str, Any] = {
        field: tuple(prefix + name for name in getattr(report, field))
        for field in ("folded", "stored", "pruned")
    }
    return replace(report, **names, left={prefix + name: why for name, why in report.left.items()})
