"""An ONNX operator with its attributes: the target of a graph's `call_function` nodes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fastfx.onnx.kernels import Declined
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.proto import fields as F
from fastfx.onnx.proto.pieces import join
from fastfx.onnx.proto.wire import SMALL, Message, field, integer_field

if TYPE_CHECKING:
    from fastfx.onnx.model.model import Scope

# AttributeProto's fields, and the values of its `type` field.
_NAME, _F, _I, _S, _FLOATS, _INTS, _STRINGS, _TYPE, _REFERENCE = 1, 2, 3, 4, 7, 8, 9, 20, 21
FLOAT, INT, STRING, TENSOR, FLOATS, INTS, STRINGS, SPARSE = 1, 2, 3, 4, 6, 7, 8, 11
_FIXED32 = 5  # The wire type of a float.


@dataclass(eq=False)
class Sparse:
    """A `SparseTensorProto`. It is carried along, and never evaluated."""

    values: StoredTensor
    indices: StoredTensor | None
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

    def __init__(
        self, plain: bytes, parts: list[tuple[int, StoredTensor | Sparse | Scope]]
    ) -> None:
        self.plain, self.parts = plain, parts
        self._message = Message(plain)
        self.name = self._message.string(_NAME).decode(errors="replace")
        self.type = self._message.integer(_TYPE)
        #: The name of the enclosing function's attribute that it stands for, if it does.
        self.reference = self._message.string(_REFERENCE).decode(errors="replace")

    @staticmethod
    def of(name: str, value: Any) -> Attribute:
        """Make an attribute from a number, a string, a list of one of those, or an array.

        An empty list holds integers. An Attribute is taken as it is, under this name.
        """
        if isinstance(value, Attribute):
            return value.renamed(name)
        if isinstance(value, np.ndarray):
            value = StoredTensor.of(value)
        if isinstance(value, StoredTensor):
            return Attribute(_heading(name, TENSOR), [(F.ATTRIBUTE_TENSOR, value)])
        if isinstance(value, Sparse):
            return Attribute(_heading(name, SPARSE), [(F.ATTRIBUTE_SPARSE, value)])
        is_list = isinstance(value, list | tuple)
        items = value if is_list else [value]
        if all(isinstance(item, Integral) for item in items):
            kind, number = (INTS, _INTS) if is_list else (INT, _I)
            fields = [integer_field(number, int(item)) for item in items]
        elif all(isinstance(item, Real) for item in items):
            kind, number = (FLOATS, _FLOATS) if is_list else (FLOAT, _F)
            fields = [
                bytes([number << 3 | _FIXED32]) + np.float32(item).tobytes() for item in items
            ]
        elif all(isinstance(item, str) for item in items):
            kind, number = (STRINGS, _STRINGS) if is_list else (STRING, _S)
            fields = [field(number, _bytes(item)) for item in items]
        else:
            raise TypeError(f"attribute {name!r} cannot hold {value!r}")
        return Attribute(_heading(name, kind) + b"".join(fields), [])

    def key(self) -> Hashable | None:
        """Return what equal attributes share, however they were encoded, or None if it is large."""
        content: Hashable = self.plain
        if self.parts:
            tensor = self.parts[0][1]
            if self.type != TENSOR or not isinstance(tensor, StoredTensor) or tensor.nbytes > SMALL:
                return None
            content = join(tensor.encode(b"", None))
        elif self.reference:
            pass
        elif self.type in (FLOAT, FLOATS):  # By their bits: 0.0 is not -0.0.
            content = self._message.floats(_F if self.type == FLOAT else _FLOATS)
        elif self.type in (INT, STRING):
            content = self.value()
        elif self.type in (INTS, STRINGS):
            content = tuple(self.value())
        return self.name, self.type, self.reference, content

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
        if self.type == TENSOR and self.parts and isinstance(self.parts[0][1], StoredTensor):
            return self.parts[0][1].array()
        raise Declined(f"attribute {self.name!r} has a type that is not evaluated")

    def constant(self) -> StoredTensor | None:
        """Return what a Constant node with this attribute gives, if an initializer can hold it."""
        if self.reference:
            return None
        if (
            self.name == "value"
            and len(self.parts) == 1
            and isinstance(self.parts[0][1], StoredTensor)
        ):
            return self.parts[0][1]
        expected, dtype = _CONSTANT_FORMS.get(self.name, (-1, None))
        if self.type != expected:
            return None
        value = self.value()
        if dtype is object:
            value = _bytes(value) if self.type == STRING else [_bytes(item) for item in value]
        return StoredTensor.of(np.array(value, dtype))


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
    """What a node does: its type and its attributes.

    Operators compare by identity. Equal ones of one scope are one object, so that passes may merge
    their nodes, and never those of two scopes: see `Scope.share_operator`.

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
            if not isinstance(part, (StoredTensor, Sparse))
        ]

    @staticmethod
    def new(
        op_type: str,
        opset: int | None = None,
        *attributes: Attribute,
        domain: str = "",
        outputs: int = 1,
    ) -> Operator:
        """Make an operator that calls no function. `Scope.share_operator` finds its equal."""
        header = field(F.NODE_OP_TYPE, op_type.encode())
        if domain:
            header += field(F.NODE_DOMAIN, domain.encode())
        return Operator(op_type, domain, header, opset, (True,) * outputs, None, attributes)

    @staticmethod
    def constant(tensor: StoredTensor | Sparse) -> Operator:
        """Make the Constant that stands for a tensor where initializers cannot."""
        name = "value" if isinstance(tensor, StoredTensor) else "sparse_value"
        return Operator.new("Constant", None, Attribute.of(name, tensor))

    def key(self) -> Hashable | None:
        """Return what equal operators share, or None if it has a subgraph or a large tensor."""
        attributes = frozenset([attribute.key() for attribute in self.attributes])
        if None in attributes:
            return None
        overload = Message(self.header).string(F.NODE_OVERLOAD)
        return self.op_type, self.domain, overload, self.present, attributes

    def __call__(self, *inputs: Any) -> NoReturn:
        raise TypeError(f"{self.label} is an ONNX operator: only the ONNX dialect evaluates it")

    def attribute(self, name: str) -> Attribute | None:
        """Return the attribute of that name, if the node has it."""
        return next((attribute for attribute in self.attributes if attribute.name == name), None)

    def is_named(self, names: Collection[str], rest: bytes, outputs: Sequence[bytes]) -> bool:
        """Tell whether `names` has its type, or a name of a node with these fields and outputs."""
        if not names:
            return False
        own = filter(None, (Message(rest).string(F.NODE_NAME), *outputs))
        labels = (self.op_type, self.label, *(name.decode(errors="replace") for name in own))
        return any(label in names for label in labels)

    def bound(self, given: Mapping[str, Attribute]) -> Operator:
        """Return it as it is in one call of its function, to which some attributes are given."""
        attributes = [
            given[item.reference].renamed(item.name) if item.reference else item
            for item in self.attributes
            if not item.reference or item.reference in given
        ]
        return replace(self, attributes=attributes)

    def constant_value(self) -> StoredTensor | None:
        """Return what a Constant gives, if an initializer can hold it."""
        if self.standard == "Constant" and self.single and len(self.attributes) == 1:
            return self.attributes[0].constant()
        return None

    def values(self) -> dict[str, Any]:
        """Return the attributes as kernels take them, or raise Declined."""
        return {attribute.name: attribute.value() for attribute in self.attributes}
