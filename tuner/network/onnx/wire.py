"""Finding the weights in a serialized model, so that protobuf need not copy them.

A message is a run of fields. Each has a tag, with its number and wire type, and then a value; that
of a nested message, or of bytes, starts with its length ("Encoding", in protobuf's programming
guides). So the large ones can be cut out without decoding anything else:

    model { graph { node ...  initializer { dims  name  raw_data: 3 MB }  initializer ... } }
    model { graph { node ...  initializer { dims  name }  initializer ... } }   and   {0: 3 MB}
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of these fields in onnx.proto
_SMALL = 1 << 12  # bytes, which are not worth cutting out
_LONGEST_VARINT = 10


def without_weights(model: memoryview) -> tuple[bytes | memoryview, dict[int, memoryview]]:
    """The rest of the model, and the raw data of its graph's large initializers, by position."""
    weights, positions = dict[int, memoryview](), itertools.count()

    def initializer(tensor: memoryview) -> bytes:
        position = next(positions)

        def take(raw_data: memoryview) -> None:
            weights[position] = raw_data

        return bytes(tensor) if len(tensor) < _SMALL else _edited(tensor, _RAW_DATA, take)

    try:
        return _edited(model, _GRAPH, lambda x: _edited(x, _INITIALIZER, initializer)), weights
    except (IndexError, ValueError):  # protobuf is the judge of what is damaged
        return model, {}


def _edited(message: memoryview, number: int, edit: Callable[[memoryview], bytes | None]) -> bytes:
    """With another value for each sized field of this number. None takes the field out."""
    parts: list[bytes | memoryview] = []
    at = kept = 0
    while at < len(message):
        start = at
        tag, at = _varint_at(message, at)
        if (wire_type := tag & 7) == _VARINT:
            _, at = _varint_at(message, at)
        elif wire_type in (_FIXED32, _FIXED64):
            at += 4 if wire_type == _FIXED32 else 8
        elif wire_type == _SIZED:
            length, at = _varint_at(message, at)
            at += length
        else:
            raise ValueError("a wire type that ONNX does not use")
        if at > len(message):
            raise ValueError("a field that is cut off")
        if tag == number << 3 | _SIZED:
            parts.append(message[kept:start])
            if (value := edit(message[at - length : at])) is not None:
                parts += [_varint(tag), _varint(len(value)), value]
            kept = at
    return b"".join([*parts, message[kept:]])


def _varint_at(data: memoryview, at: int) -> tuple[int, int]:
    """A number, and where it ends. Each byte has 7 bits of it, and says whether more follow."""
    if (number := data[at]) < 0x80:
        return number, at + 1
    number = 0
    for n in range(_LONGEST_VARINT):
        number |= ((byte := data[at + n]) & 0x7F) << 7 * n
        if byte < 0x80:
            return number, at + n + 1
    raise ValueError("a number without end")


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
