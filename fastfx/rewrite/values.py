"""What conditions and replacements work with: the values of a match, and their `op`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from fastfx.rewrite.language import Language, RuleError
from fastfx.rewrite.syntax import Operand, Operators

if TYPE_CHECKING:
    from fastfx.rewrite.editing import Editor


class Value(Operand):
    """A node of the graph. What is not known of it is None.

    Attributes:
        node: The node itself.
        is_constant: It is a weight that nothing writes, or is computed from such weights alone.
    """

    __slots__ = ("is_constant", "node")
    _op: MatchOperators

    def __init__(self, op: MatchOperators, node: Any, is_constant: bool) -> None:
        self._op, self.node, self.is_constant = op, node, is_constant

    @property
    def type(self) -> Any:
        """The framework's own record of the value's type, such as a fake tensor."""
        return self._op.language.type_of(self.node)

    @property
    def dtype(self) -> Any:
        """The element type, as the framework spells it."""
        return getattr(self.type, "dtype", None)

    @property
    def shape(self) -> tuple[Any, ...] | None:
        """The sizes. Each is an integer, or a symbol of the framework's."""
        return self._op.language.shape_of(self.node)

    @property
    def rank(self) -> int | None:
        """The number of dimensions."""
        shape = self.shape
        return None if shape is None else len(shape)

    @property
    def constant(self) -> Any:
        """The array or tensor, if the value is constant. Do not write to it."""
        return self._op.language.constant(self.node) if self.is_constant else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and other.node is self.node

    def __hash__(self) -> int:
        return hash(self.node)

    def __iter__(self) -> NoReturn:
        raise RuleError("to unpack a call's results, give it their number, as `_outputs=2`")

    def __repr__(self) -> str:
        return f"<Value {self.node.name}>"


class MatchOperators(Operators):
    """The `op` of conditions and replacements. Calling an operator adds a node to the graph.

    Attributes:
        language: The framework's answers about the graph.
        exact: Whether only rewrites that keep every bit are wanted.
    """

    def __init__(self, editor: Editor, language: Language, exact: bool) -> None:
        self._editor, self.language, self.exact = editor, language, exact

    @property
    def root(self) -> Value:
        """The value that the pattern's result, or its first, has matched."""
        return self._editor.root()

    def value_of(self, node: Any) -> Any:
        """Return an argument of some node, with a Value for each node in it."""
        return self._editor.wrap(node)

    def _call(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        count = kwargs.get("_outputs", 1)
        if not isinstance(count, int):
            count = kwargs["_outputs"] = len(count)
        result = self._editor.emit(name, args, kwargs)
        return result if count == 1 else [result[index] for index in range(count)]
