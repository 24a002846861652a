"""What a word can hold, and the operations on two of them.

`word(a, b, c, d)` is the uint32 with these fields, the first in its lowest bits. `dot(x, y)` is the
sum of the products of their fields. Each means the same on every device, and is written out with
shifts where there is no instruction for it.
"""

from __future__ import annotations

from typing import NamedTuple

from te.lang import dtypes
from te.lang.opcodes import Op
from te.lang.ranges import Range

WORD = "uint32"


class Field(NamedTuple):
    """One part of a word. `values` is None for a float."""

    dtype: str
    values: Range | None = None

    @property
    def bits(self) -> int:
        return 8 * dtypes.size_of(self.dtype)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def in_each(self, number: int) -> int:
        """The word that has this number in every field."""
        return sum(number << shift for shift in range(0, 32, self.bits))


FIELDS = {
    "uint8": Field("uint8", Range(0, 255)),
    "uint7": Field("uint8", Range(0, 127)),  # two products of which fit 16 bits
    "int8": Field("int8", Range(-128, 127)),
    "int16": Field("int16", Range(-32768, 32767)),
    "bfloat16": Field("bfloat16"),
    "float32": Field("float32"),  # a word of one field, for 16-bit floats that are widened once
}


class Dot(NamedTuple):
    """The fields of its two words, by name, and the dtype of its result. Integers wrap around."""

    left: str
    right: str
    dtype: str = "int32"


DOTS = {
    Op.DOT_U8_S8: Dot("uint8", "int8"),
    Op.DOT_U7_S8: Dot("uint7", "int8"),
    Op.DOT_S8: Dot("int8", "int8"),
    Op.DOT_U8: Dot("uint8", "uint8"),
    Op.DOT_S16: Dot("int16", "int16"),
    Op.DOT_BF16: Dot("bfloat16", "bfloat16", "float32"),
    Op.MUL: Dot("float32", "float32", "float32"),
}
