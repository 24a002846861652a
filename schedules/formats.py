"""Layouts by name: "NCHW->NCHW8c", or a format of a channel-first tensor such as "HWC8"."""

from __future__ import annotations

import re
from collections.abc import Sequence

from schedules.errors import ScheduleError
from te.expr import Axis, Expr

# name: (spatial dimensions, channels per block, whether the channel axis moves last)
_FORMATS = {
    **{f"CHW{width}": (2, width, False) for width in (2, 4, 8, 16, 32)},
    "HWC": (2, 1, True),
    "HWC8": (2, 8, True),
    "HWC16": (2, 16, True),
    "DHWC": (3, 1, True),
    "DHWC8": (3, 8, True),
    "CDHW32": (3, 32, False),
}
_DIMENSION = re.compile(r"([A-Z])|([1-9][0-9]{0,5})([a-z])")


def named_mapping(name: str, axes: Sequence[Axis]) -> list[Expr]:
    if "->" in name:
        source, _, target = name.partition("->")
        return _between(source.strip(), target.strip(), axes)
    if name == "LINEAR":
        return list(axes)
    if name not in _FORMATS:
        raise ScheduleError(
            f"unknown layout {name!r}. Give both ends, as in 'NCHW->NHWC', "
            f"or one of the formats LINEAR, {', '.join(_FORMATS)}."
        )
    spatial, width, channels_last = _FORMATS[name]
    if len(axes) <= spatial:
        raise ScheduleError(
            f"format {name} needs at least {spatial + 1} dimensions, not {len(axes)}"
        )
    batch, (c, *image) = axes[: -spatial - 1], axes[-spatial - 1 :]
    if channels_last:
        return [*batch, *image, c if width == 1 else c // width * width + c % width]
    return [*batch, c // width, *image, c % width]


def _between(source: str, target: str, axes: Sequence[Axis]) -> list[Expr]:
    before, after = _dimensions(source), _dimensions(target)
    if len(before) != len(axes):
        raise ScheduleError(
            f"{source} has {len(before)} dimensions, but the tensor has {len(axes)}"
        )
    if {x for x in before if x.isupper()} != {x for x in after if x.isupper()}:
        raise ScheduleError(f"{source} and {target} do not name the same axes")
    named = dict(zip(before, axes, strict=True))
    whole: dict[str, Expr] = {}
    for letter, axis in named.items():
        if letter.isupper():
            block = named.get(letter.lower())
            whole[letter] = axis if block is None else axis * before[letter.lower()] + block
        elif axis.extent.value != before[letter]:
            raise ScheduleError(
                f"{source} has blocks of {before[letter]}, but that extent is {axis.extent}"
            )
    mapping = []
    for letter, width in after.items():
        index, block_width = whole[letter.upper()], after.get(letter.lower())
        mapping.append(index % width if width else index // block_width if block_width else index)
    return mapping


def _dimensions(layout: str) -> dict[str, int]:
    """Each letter, with its block width if it is lower case and 0 otherwise."""
    parts = _DIMENSION.findall(layout)
    dimensions = {upper or lower: int(width or 0) for upper, width, lower in parts}
    complete = all(letter.upper() in dimensions for letter in dimensions)
    if "".join(map("".join, parts)) != layout or len(dimensions) != len(parts) or not complete:
        raise ScheduleError(
            f"{layout!r} is not a layout: write each axis once in upper case, and a block of it "
            "as a width and the lower case letter, as in NCHW8c"
        )
    return dimensions
