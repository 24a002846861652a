"""Layouts by name: a spelling such as "NCHW8c", or a format of a channel-first tensor, "HWC8".

Either is an index map, from an element's logical indices to where it is stored:

    "HWC"             [n, c, h, w]  ->  [n, h, w, c]
    "CHW8"            [n, c, h, w]  ->  [n, c // 8, h, w, c % 8]
    "NCHW->NCHW8c"    the same

The formats are named as in TensorRT, and the spellings as in TVM.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from te.errors import DeclarationError
from te.lang.dtypes import Array
from te.lang.expr import Axis, Expr

LINEAR = "LINEAR"

_DIMENSION = re.compile(r"([A-Z])|([1-9][0-9]{0,5})([a-z])")


class _Blocking(NamedTuple):
    """The channel axis comes before the last `spatial` ones, and is padded to whole blocks."""

    spatial: int
    width: int
    channels_last: bool

    def arranged(self, items: Sequence[Any], blocks: Any, within: Any, whole: Any) -> list[Any]:
        """Something for each stored axis, given that for each logical one and for the channels."""
        batch, image = items[: -self.spatial - 1], items[-self.spatial :]
        return [*batch, *image, whole] if self.channels_last else [*batch, blocks, *image, within]


_FORMATS = {
    "HWC": _Blocking(2, 1, True),
    "DHWC": _Blocking(3, 1, True),
    **{f"CHW{width}": _Blocking(2, width, False) for width in (2, 4, 8, 16, 32)},
    "HWC8": _Blocking(2, 8, True),
    "HWC16": _Blocking(2, 16, True),
    "DHWC8": _Blocking(3, 8, True),
    "CDHW32": _Blocking(3, 32, False),
}


def formats_of_rank(rank: int) -> list[str]:
    return [LINEAR, *(name for name, known in _FORMATS.items() if known.spatial < rank)]


def checked_format(name: object, rank: int) -> str:
    if not isinstance(name, str) or name not in (LINEAR, *_FORMATS):
        raise DeclarationError(
            f"unknown format {name!r}; the formats are {', '.join([LINEAR, *_FORMATS])}"
        )
    if name not in formats_of_rank(rank):
        raise DeclarationError(
            f"format {name} needs at least {_FORMATS[name].spatial + 1} dimensions, not {rank}"
        )
    return name


def padded_axis(name: str, rank: int) -> int | None:
    known = _FORMATS.get(name)
    return rank - known.spatial - 1 if known and known.width > 1 else None


def axis_order(name: str, rank: int) -> list[int] | None:
    """The logical axes from the outermost in memory; None for a format that has blocks."""
    if name == LINEAR:
        return list(range(rank))
    known = _FORMATS[name]
    channels = rank - known.spatial - 1
    return known.arranged(range(rank), None, None, channels) if known.width == 1 else None


def stored_shape(shape: Sequence[Any], name: str) -> tuple[Any, ...]:
    if name == LINEAR:
        return tuple(shape)
    known = _FORMATS[name]
    blocks = (shape[-known.spatial - 1] + known.width - 1) // known.width
    return tuple(known.arranged(shape, blocks, known.width, blocks * known.width))


def to_format(array: Array, name: str) -> Array:
    stored = np.zeros(stored_shape(array.shape, name), array.dtype)
    stored[_places(array.shape, name)] = array
    return stored


def from_format(stored: Array, name: str, shape: Sequence[int]) -> Array:
    return np.asarray(stored[_places(shape, name)])


def named_mapping(name: str, axes: Sequence[Axis]) -> list[Expr]:
    """Where a format, or a change of spelling such as "NCHW->NHWC", puts each element."""
    if "->" in name:
        source, _, target = name.partition("->")
        return _between(source.strip(), target.strip(), axes)
    try:
        return _mapping(checked_format(name, len(axes)), axes)
    except DeclarationError as error:
        hint = "" if name in _FORMATS else ". Or give both ends, as in 'NCHW->NHWC'"
        raise DeclarationError(f"{error}{hint}") from None


def spelled_dimensions(layout: str) -> dict[str, int]:
    """Each letter, with its block width if it is lower case and 0 otherwise."""
    parts = _DIMENSION.findall(layout)
    dimensions = {upper or lower: int(width or 0) for upper, width, lower in parts}
    complete = all(letter.upper() in dimensions for letter in dimensions)
    if "".join(map("".join, parts)) != layout or len(dimensions) != len(parts) or not complete:
        raise DeclarationError(
            f"{layout!r} is not a layout: write each axis once in upper case, and a block of it "
            "as a width and the lower case letter, as in NCHW8c"
        )
    return dimensions


def split_into(dimensions: dict[str, int], whole: dict[str, Any]) -> list[Any]:
    """The stored indices of the element whose index along each upper-case axis is given."""
    stored = []
    for letter, width in dimensions.items():
        index, block_width = whole[letter.upper()], dimensions.get(letter.lower())
        stored.append(index % width if width else index // block_width if block_width else index)
    return stored


def joined_from(dimensions: dict[str, int], stored: Sequence[Any]) -> dict[str, Any]:
    """The inverse of `split_into`."""
    named = dict(zip(dimensions, stored, strict=True))
    return {
        letter: index * dimensions[block] + named[block] if block in named else index
        for letter, index in named.items()
        if (block := letter.lower()) != letter
    }


def _mapping(name: str, indices: Sequence[Any]) -> list[Any]:
    if name == LINEAR:
        return list(indices)
    known = _FORMATS[name]
    c, width = indices[-known.spatial - 1], known.width
    # Written with its blocks, the index tells a layout how far the padding reaches.
    padded = c if width == 1 else c // width * width + c % width
    return known.arranged(indices, c // width, c % width, padded)


def _places(shape: Sequence[int], name: str) -> Any:
    return ... if name == LINEAR else tuple(_mapping(name, np.ix_(*map(np.arange, shape))))


def _between(source: str, target: str, axes: Sequence[Axis]) -> list[Expr]:
    before, after = spelled_dimensions(source), spelled_dimensions(target)
    if len(before) != len(axes):
        raise DeclarationError(
            f"{source} has {len(before)} dimensions, but the tensor has {len(axes)}"
        )
    if {x for x in before if x.isupper()} != {x for x in after if x.isupper()}:
        raise DeclarationError(f"{source} and {target} do not name the same axes")
    for width, axis in zip(before.values(), axes, strict=True):
        if width and axis.extent.value != width:
            raise DeclarationError(
                f"{source} has blocks of {width}, but that extent is {axis.extent}"
            )
    return split_into(after, joined_from(before, axes))
