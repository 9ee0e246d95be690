"""Protobuf messages built from tables of field numbers, so that no generated code is needed."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tracegraph.parsers.io.wire import Buffer

_Field = descriptor_pb2.FieldDescriptorProto
# Text is declared as bytes, so that bad UTF-8 cannot fail a message.
_SCALARS = {
    "int": _Field.TYPE_INT64,
    "uint": _Field.TYPE_UINT64,
    "fixed": _Field.TYPE_FIXED64,
    "double": _Field.TYPE_DOUBLE,
    "bool": _Field.TYPE_BOOL,
    "bytes": _Field.TYPE_BYTES,
}


class Schema:
    """`table` gives each message's fields, as "number name type", separated by commas.

    A type that ends in * is repeated. The types that end in | are alternatives, and
    `WhichOneof("value")` names the one that is set.
    """

    def __init__(self, table: Mapping[str, str]) -> None:
        lists = {f"{name}List": f"1 items {name}*" for name in table}
        file = descriptor_pb2.FileDescriptorProto(name="schema.proto")
        for name, declared in {**table, **lists, "BytesList": "1 items bytes*"}.items():
            message = file.message_type.add(name=name)
            for entry in declared.split(","):
                _add_field(message, *entry.split())
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        self._classes: dict[str, Any] = {
            message.name: message_factory.GetMessageClass(pool.FindMessageTypeByName(message.name))
            for message in file.message_type
        }

    def parse(self, name: str, data: Buffer) -> Any:
        """The message, or None if it is damaged."""
        try:
            return self._classes[name].FromString(data)
        except (DecodeError, RecursionError):
            return None

    def parse_list(self, name: str, framed: Buffer) -> Any:
        """The message whose `items` are a run of fields numbered 1, or None if one is damaged."""
        return self.parse(f"{name}List", framed)

    def parse_each(self, name: str, pieces: Sequence[bytes]) -> list[Any]:
        """A message for each piece, or None where it is damaged."""
        # One parse of many messages is much faster than many.
        framed = self._classes["BytesList"](items=pieces).SerializeToString()
        if (whole := self.parse_list(name, framed)) is not None:
            return list(whole.items)
        return [self.parse(name, piece) for piece in pieces]


def _add_field(message: Any, number: str, name: str, declared: str) -> None:
    type_name = declared.rstrip("*|")
    label = _Field.LABEL_REPEATED if declared.endswith("*") else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=int(number), label=label)
    if type_name in _SCALARS:
        field.type = _SCALARS[type_name]
    else:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{type_name}"
    if declared.endswith("|"):
        if not message.oneof_decl:
            message.oneof_decl.add(name="value")
        field.oneof_index = 0


def has_unknown_fields(message: Any) -> bool:
    """Of its own, not of the messages inside it."""
    return len(UnknownFieldSet(message)) > 0


def text(data: Buffer) -> str:
    return str(data, "utf-8", "replace")
