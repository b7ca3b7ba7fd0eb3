"""An ONNX operator with its attributes: the target of a graph's `call_function` nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fastfx.onnx import fields as F
from fastfx.onnx.kernels import Declined
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.wire import Message, field, integer_field

if TYPE_CHECKING:
    from fastfx.onnx.model import Scope

# AttributeProto's fields, and the values of its `type` field.
_NAME, _F, _I, _S, _FLOATS, _INTS, _STRINGS, _TYPE, _REFERENCE = 1, 2, 3, 4, 7, 8, 9, 20, 21
FLOAT, INT, STRING, TENSOR, FLOATS, INTS, STRINGS, SPARSE = 1, 2, 3, 4, 6, 7, 8, 11


@dataclass(eq=False)
class Sparse:
    """A `SparseTensorProto`. It is carried along, and never evaluated."""

    values: Tensor
    indices: Tensor | None
    rest: bytes

    @property
    def name(self) -> bytes:
        return self.values.name

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (self.indices.nbytes if self.indices else 0)

    def array(self) -> NoReturn:
        raise Declined("sparse tensors are not evaluated")


class Attribute:
    """An `AttributeProto`: its tensors and graphs by field number, and its other fields."""

    def __init__(self, plain: bytes, parts: list[tuple[int, Tensor | Sparse | Scope]]) -> None:
        self.plain, self.parts = plain, parts
        self._message = Message(plain)
        self.name = self._message.string(_NAME).decode(errors="replace")
        self.type = self._message.integer(_TYPE)
        #: The name of the enclosing function's attribute that it stands for, if it does.
        self.reference = self._message.string(_REFERENCE).decode(errors="replace")

    @staticmethod
    def integer(name: str, value: int) -> Attribute:
        """Make an attribute that holds an integer."""
        return Attribute(_heading(name, INT) + integer_field(_I, value), [])

    def renamed(self, name: str) -> Attribute:
        """Return the same value under another name."""
        return Attribute(self._message.without(_NAME) + field(_NAME, name.encode()), self.parts)

    def value(self) -> Any:
        """Return the value as kernels take it, or raise Declined."""
        message = self._message
        if self.reference:
            raise Declined("an attribute comes from the function's caller")
        if self.type == INT:
            return message.integer(_I, 0)
        if self.type == INTS:
            return message.integers(_INTS).tolist()
        if self.type == FLOAT:
            return (_floats(message.floats(_F)) or [0.0])[-1]
        if self.type == FLOATS:
            return _floats(message.floats(_FLOATS))
        if self.type == STRING:
            return _text(message.string(_S))
        if self.type == STRINGS:
            return [_text(item) for item in message.strings(_STRINGS)]
        if self.type == TENSOR and self.parts and isinstance(self.parts[0][1], Tensor):
            return self.parts[0][1].array()
        raise Declined(f"attribute {self.name!r} has a type that is not evaluated")

    def constant(self) -> Tensor | None:
        """Return what a Constant node with this attribute gives, if an initializer can hold it."""
        if self.reference:
            return None
        if self.name == "value" and len(self.parts) == 1 and isinstance(self.parts[0][1], Tensor):
            return self.parts[0][1]
        expected, dtype = _CONSTANT_FORMS.get(self.name, (-1, None))
        if self.type != expected:
            return None
        value = self.value()
        if dtype is object:
            value = _bytes(value) if self.type == STRING else [_bytes(item) for item in value]
        return Tensor.of(np.array(value, dtype))


_CONSTANT_FORMS: dict[str, tuple[int, Any]] = {
    "value_float": (FLOAT, np.float32),
    "value_floats": (FLOATS, np.float32),
    "value_int": (INT, np.int64),
    "value_ints": (INTS, np.int64),
    "value_string": (STRING, object),
    "value_strings": (STRINGS, object),
}


def _heading(name: str, kind: int) -> bytes:
    return field(_NAME, name.encode()) + integer_field(_TYPE, kind)


def _floats(data: bytes) -> list[float]:
    return np.frombuffer(data, np.float32, len(data) // 4).tolist()


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@dataclass(eq=False)
class Operator:
    """What a node does. Equal nodes of one scope share an Operator, so passes may merge them.

    Attributes:
        op_type, domain: As in the file, but the default domain is always "".
        header: The node's fields that hold the type, domain and overload, as they were written.
        opset: The version of the default domain that is in force, if the operator is in it.
        present: For each output, whether the node asks for it.
        function: The model's function that it calls, if it does.
    """

    op_type: str
    domain: str
    header: bytes
    opset: int | None
    present: tuple[bool, ...]
    function: Scope | None = None
    attributes: Sequence[Attribute] = ()

    def __post_init__(self) -> None:
        self.__name__ = self.op_type or "op"
        #: How a report names it.
        self.label = f"{self.domain}::{self.op_type}" if self.domain else self.op_type
        #: Its type if it means what the ONNX standard says, or else "".
        self.standard = "" if self.domain or self.function else self.op_type
        #: Whether it has exactly one output, which is then the node's own value.
        self.single = self.present == (True,)
        self.scopes = [
            part
            for attribute in self.attributes
            for _, part in attribute.parts
            if not isinstance(part, (Tensor, Sparse))
        ]

    @staticmethod
    def new(op_type: str, opset: int | None = None, *attributes: Attribute) -> Operator:
        """Make a standard operator with one output."""
        header = field(F.NODE_OP_TYPE, op_type.encode())
        return Operator(op_type, "", header, opset, (True,), None, attributes)

    @staticmethod
    def constant(tensor: Tensor | Sparse) -> Operator:
        """Make the Constant that stands for a tensor where initializers cannot."""
        if isinstance(tensor, Tensor):
            value = Attribute(_heading("value", TENSOR), [(F.ATTRIBUTE_TENSOR, tensor)])
        else:
            value = Attribute(_heading("sparse_value", SPARSE), [(F.ATTRIBUTE_SPARSE, tensor)])
        return Operator.new("Constant", None, value)

    def __call__(self, *inputs: Any) -> NoReturn:
        raise TypeError(f"{self.label} is an ONNX operator: only the ONNX dialect evaluates it")

    def attribute(self, name: str) -> Attribute | None:
        """Return the attribute of that name, if the node has it."""
        return next((attribute for attribute in self.attributes if attribute.name == name), None)

    def bound(self, given: Mapping[str, Attribute]) -> Operator:
        """Return it as it is in one call of its function, to which some attributes are given."""
        attributes = [
            given[item.reference].renamed(item.name) if item.reference else item
            for item in self.attributes
            if not item.reference or item.reference in given
        ]
        return replace(self, attributes=attributes)

    def constant_value(self) -> Tensor | None:
        """Return what a Constant gives, if an initializer can hold it."""
        if self.standard == "Constant" and self.single and len(self.attributes) == 1:
            return self.attributes[0].constant()
        return None

    def values(self) -> dict[str, Any]:
        """Return the attributes as kernels take them, or raise Declined."""
        return {attribute.name: attribute.value() for attribute in self.attributes}
