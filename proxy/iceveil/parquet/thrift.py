"""Reads and writes Thrift structs as dicts, in the compact protocol of Parquet's footers and page headers.

PyArrow can read a footer but cannot write one for chunks that it did not encode itself.
"""

from types import SimpleNamespace
from typing import Any

from thrift.protocol.fastbinary import decode_compact, encode_compact
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

Record = dict[str, Any]

BOOL, I8, I32, I64, BINARY = TType.BOOL, TType.BYTE, TType.I32, TType.I64, TType.STRING


class _Decoded(Record):
    """Thrift passes the fields as keywords to a class whose attributes cannot be set."""

    __slots__ = ()
    __setattr__: Any = None


class ThriftStruct:
    """The fields of a Thrift struct that iceveil knows, as `name=(id, type)`. No other is read or written.

    A type is one of this module's constants, a `ThriftStruct`, or a list that holds one of those.
    """

    def __init__(self, **fields: tuple[int, Any]) -> None:
        typed = {number: (name, *_described(kind)) for name, (number, kind) in fields.items()}
        by_id = {number: (number, wire, name, more, None) for number, (name, wire, more) in typed.items()}
        self.names = fields.keys()
        self.spec = [_Decoded, tuple(map(by_id.get, range(max(by_id, default=0) + 1)))]
        self._class = type("Struct", (SimpleNamespace,), dict.fromkeys(fields))
        inner = {name: kind[0] if isinstance(kind, list) else kind for name, (_, kind) in fields.items()}
        self._nested = [(name, kind.as_object) for name, kind in inner.items() if isinstance(kind, ThriftStruct)]

    def as_object(self, record: Record) -> object:
        """The record with attributes for keys, which is how Thrift's encoder takes it."""
        made = self._class(**record)
        for name, convert in self._nested:
            if (value := record.get(name)) is not None:
                setattr(made, name, convert(value) if isinstance(value, dict) else list(map(convert, value)))
        return made


def _described(kind: Any) -> tuple[int, Any]:
    if isinstance(kind, list):
        return TType.LIST, (*_described(kind[0]), False)
    return (TType.STRUCT, kind.spec) if isinstance(kind, ThriftStruct) else (kind, "BINARY")


def decode(struct: ThriftStruct, data: bytes | memoryview) -> tuple[Record, int]:
    """Read one struct and return it with its length. Raises IndexError if it is cut short, and else ValueError."""
    source = TMemoryBuffer(data)
    protocol = SimpleNamespace(trans=source, string_length_limit=None, container_length_limit=None)
    try:
        return decode_compact(None, protocol, struct.spec), source.cstringio_buf.tell()
    except EOFError:
        raise IndexError("a struct is cut short") from None
    except (TException, TypeError, OverflowError):
        raise ValueError("a struct is malformed") from None


def encode(struct: ThriftStruct, record: Record) -> bytes:
    """Write the fields of `record` that `struct` names and that are not None."""
    return bytes(encode_compact(struct.as_object(record), struct.spec))
