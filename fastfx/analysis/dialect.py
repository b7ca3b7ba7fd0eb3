"""What a pass asks of a framework: what a node does, how to run it, how to store its value."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Final, Protocol

# Arguments of a call, by position or keyword: `(0, "input")`. For a method, 0 is the receiver.
# One that a call does not pass is ignored, and a list stands for all the nodes inside it.
Arguments = tuple[int | str, ...]

ALL: Final[Arguments] = ("*",)


class Mode(enum.IntEnum):
    """How a node changes the way in which later nodes run."""

    NONE = 0
    ENTER = 1  # Opens a region, such as autocast, in which nothing is folded.
    EXIT = 2  # Closes the innermost region.
    SWITCH = 3  # Leaves values as they are, like the grad mode: only stops merging across it.


@dataclass(frozen=True, slots=True)
class Effect:
    """All that a node may do. The default is a pure call that returns a new value.

    Attributes:
        aliases: The result may be, hold, or share memory with these arguments.
        writes: These arguments may be changed in place.
        writes_state: The module that is called may change its own state.
        random: It draws random numbers.
        stays: It matters for a reason that the graph does not show, as printing does.
        checks: It is there to raise. It goes only once it has passed on constants.
        unknown: It may change, keep or return all that it receives, and its module's state.
        mode: See `Mode`.
        unfoldable: Why it is never folded though it may be pure, as words for the report.
        container: The result may be a list or tuple, which `+` joins without copying the items.
        joins: Like `+`, it aliases only lists and tuples, and the arguments that it writes.
        grows: The result may be far larger than the inputs, so `Dialect.estimate` is asked first.
    """

    aliases: Arguments = ()
    writes: Arguments = ()
    writes_state: bool = False
    random: bool = False
    stays: bool = False
    checks: bool = False
    unknown: bool = False
    mode: Mode = Mode.NONE
    unfoldable: str | None = None
    container: bool = False
    joins: bool = False
    grows: bool = False


PURE: Final = Effect()
VIEW: Final = Effect(aliases=(0,))
IN_PLACE: Final = Effect(aliases=(0,), writes=(0,))
RANDOM: Final = Effect(random=True)
CHECK: Final = Effect(checks=True)
UNKNOWN: Final = Effect(unknown=True)


class Gradient(enum.Enum):
    """When a node's result requires gradients."""

    NONE = enum.auto()  # Never, like a size or a comparison.
    FROM_FIRST = enum.auto()  # If its first argument does.
    FROM_ANY = enum.auto()  # If any argument does.
    OWN = enum.auto()  # Whatever its arguments are, like a trainable weight.


class GradientRules(Protocol):
    """Where gradients start and stop, in a framework that records them."""

    def gradient(self, node: Any) -> Gradient:
        """Say when a node's result requires gradients. That of an unknown call always may.

        A function or method is asked about only if a gradient reaches it, if it is given keyword
        arguments, or if it `may_start` one.
        """

    def may_start(self, target: Any) -> bool:
        """Tell whether a function or method may have a gradient of its own. Asked once a target."""

    def has_trainable_literal(self, node: Any) -> bool:
        """Tell whether an argument that is not a node requires gradients."""


class Dialect:
    """A framework's answers about the nodes of one graph. The defaults assume the worst.

    A *source* is a node that reads something outside the graph: a `get_attr`, a `call_module`
    (its module's state), or a placeholder that the caller of a fold declares constant.
    """

    #: Whether the caller can change what the graph returns, so that it must be new on each call.
    outputs_escape: bool = True
    #: Whether the caller can ask for the gradient by a result, which its other uses would change.
    tracks_gradients: bool = False
    #: Whether calls will check the settings that constants depend on, so that those must be found.
    checks_settings: bool = True
    #: The targets that the user declares pure. Passes apply this themselves, to the top graph.
    pure: Collection[Any] = ()

    # What nodes do

    def target_effect(self, op: str, target: Any) -> Effect | None:
        """Return the effect of every `call_*` or `get_attr` node with this target.

        It is asked once for each target. None means that `node_effect` decides for each node.
        """
        return PURE if op == "get_attr" else UNKNOWN

    def node_effect(self, node: Any) -> Effect:
        """Return the effect of a node whose target alone does not tell."""
        return UNKNOWN

    def pure_targets(self, pure: Collection[Any]) -> list[Any]:
        """Return the targets that a user's `pure=` stands for."""
        if isinstance(pure, str) or callable(pure):
            raise TypeError(f"pure must be a list of targets, such as [{pure!r}]")
        return list(pure)

    def pinned_nodes(self) -> Iterable[Any]:
        """Return the nodes that something outside the graph refers to, and that must stay."""
        return ()

    def gradient_rules(self, graph: Any) -> GradientRules | None:
        """Return how to find the nodes that a backward pass runs through, if those must stay."""
        return None

    def needs_distinct_inputs(self, target: Any) -> bool:
        """Tell whether the inputs of a function or a module must not come to share memory."""
        return False

    def distinct_nodes(self, graph: Any) -> Iterable[Any]:
        """Return nodes of which no two may be merged, nor come to share memory."""
        return ()

    def is_array(self, node: Any) -> bool:
        """Tell whether a placeholder is known to be one array, and so no list that holds others.

        `x += w` and `x[0] = w` copy into an array, where a list would keep `w` for its owner.
        """
        return False

    def storages(self, node: Any) -> Iterable[Hashable]:
        """Name the memory that a source reads. Sources that may overlap have a key in common."""
        return (node.target,)

    def exclude_hidden_writes(self, sources: Iterable[Any]) -> bool:
        """Refuse from now on what unknown code can reach by closure or global, not by argument.

        Return whether any of `sources` is affected, so that the fold must be done again.
        """
        return False

    def is_immutable(self, kind: type) -> bool:
        """Tell whether objects of this type, found among a node's arguments, never change.

        Python's own scalars are not asked about. A node with a mutable literal is not folded.
        """
        return False

    # Evaluation. An exception from `load` or from a call leaves the node in place, with a reason.

    def evaluating(self) -> AbstractContextManager[Any]:
        """Return the context in which constants are evaluated."""
        return nullcontext()

    def constant_inputs(self) -> list[Any]:
        """Return the placeholders that hold weights which may be folded."""
        return []

    def load(self, node: Any) -> Any:
        """Return the value of a `get_attr` or constant placeholder, when a fold first needs it."""
        raise NotImplementedError

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        """Return what to call, with a node's arguments, to evaluate it. Asked once a target."""
        if op == "call_method":
            return lambda self, /, *args, **kwargs: getattr(self, target)(*args, **kwargs)
        return target

    def estimate(self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        """Return the bytes that a node which `grows` would allocate, or None if unknown."""
        return None

    def observe(self, node: Any, value: Any) -> None:
        """See each value that is computed. Not called unless overridden."""

    def explain(self, error: Exception) -> str:
        """Word, for the report, why a node stays that raised when it was loaded or evaluated."""
        message = str(error).strip().partition("\n")[0][:200]
        return f"evaluating it raised {type(error).__name__}" + (f": {message}" if message else "")

    # Size

    def size(self, value: Any) -> int | None:
        """Return the bytes that storing a value takes, or None if it cannot be stored."""
        return None

    def source_size(self, node: Any) -> int:
        """Return the bytes that a source holds, without loading it."""
        return 0

    def is_view(self, value: Any, base: Any) -> bool:
        """Tell whether storing `value` takes no memory beyond that of `base`, which it aliases."""
        return False

    # Storing

    def refusal(self, value: Any) -> str | None:
        """Say why a value must not be stored though it has a size. Not asked unless overridden."""
        return None

    def hold(self, node: Any, value: Any) -> Any:
        """Take a value that will probably be stored, and return what stands for it from now on.

        This is the place to move a large value out of memory. The fold may yet decline it.
        """
        return value

    def attach(self, values: Sequence[Any]) -> list[str]:
        """Put held values on the graph's module, and return a new attribute name for each."""
        raise NotImplementedError

    def assumed_settings(self, plan: Any) -> Sequence[Any]:
        """Return the global settings on which the values that a `FoldPlan` stores depend."""
        return ()

    def add_checks(self, graph: Any, assumed: Sequence[Any]) -> None:
        """Make calls of a folded graph raise unless those settings are as they were."""
        raise NotImplementedError

    def refresh(self, module: Any) -> None:
        """Make a module run its graph as it is now."""
        module.recompile()
