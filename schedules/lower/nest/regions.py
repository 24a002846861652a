"""Bounds inference: the region of a producer that one iteration of its attach point reads.

The loops at and outside the attach point are *fixed*, and the others are *running*. Interval
arithmetic removes the running variables from each index, and the region is the union over all the
reads. With `io` fixed, and `ii` running from 0 to 3:

    B[4 * io + ii]       is in   [4 * io, 4 * io + 3]
    B[4 * io + ii + 1]   is in   [4 * io + 1, 4 * io + 4]
    so B's buffer holds          [4 * io, 4 * io + 4]

A region moves with the fixed loops, but its shape does not, so one buffer serves every iteration.

That much is Halide's method. It wastes work on a fused axis, where a strip of 30 elements that
wraps around the end of a row of 100 has a bounding box of two whole rows. So boxes are also tried
in coordinates that are fused likewise, and the smallest is kept:

    B[f // 100, f % 100], f = 30 * fo + fi   gives   100 * i + j in [30 * fo, 30 * fo + 29]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from schedules.lower.ir import depends_on_data
from te.arith import ZERO, Div, Index, Interval, Mod, Var, interval, invert, product, prove, union
from te.lang.expr import Axis

Access = Sequence[Index]


@dataclass(frozen=True)
class Region:
    """A box in some `coordinates` of a tensor's `axes`, which is what its buffer holds.

    The coordinates are the axes themselves, unless a fused axis makes others smaller. The stage's
    loops then run over `bounding_box`, which is on the axes, and `guards` skip what is not inside.

    A buffer may be folded along some dimensions: it has only as many places as `folds` says, and
    takes them in turn. Elements at which one of `conditions` is negative are in the buffer already,
    and are not computed.
    """

    axes: Sequence[Var]
    coordinates: Sequence[Index]
    intervals: Sequence[Interval]
    bounding_box: Sequence[Interval]
    folds: Mapping[int, Index] = field(default_factory=dict)
    conditions: Sequence[Index] = ()

    @staticmethod
    def whole(axes: Sequence[Axis]) -> Region:
        intervals = [Interval(ZERO, axis.extent - 1) for axis in axes]
        return Region([x.var for x in axes], [x.var.index for x in axes], intervals, intervals)

    def __str__(self) -> str:
        pairs = zip(self.coordinates, self.intervals, strict=True)
        ranges = (f"{x} in [{first}, {first + width}]" for x, (first, width) in pairs)
        return ", ".join(ranges) or "one element"

    @property
    def shape(self) -> list[Index]:
        """That of the buffer."""
        return [self.folds.get(n, width + 1) for n, (_, width) in enumerate(self.intervals)]

    def folded(self, dimension: int, places: Index) -> Region:
        """With a buffer in which an element overwrites the one that is `places` before it."""
        return replace(self, folds={**self.folds, dimension: places})

    def local(self, indices: Access) -> list[Index]:
        """Where the buffer holds an element."""
        pairs = zip(_at(self.coordinates, self.axes, indices), self.intervals, strict=True)
        return [
            coordinate % self.folds[n] if n in self.folds else coordinate - first
            for n, (coordinate, (first, _)) in enumerate(pairs)
        ]

    def guards(self, indices: Access) -> list[Index]:
        """Indices of which one is negative if an element of the bounding box is not computed."""
        guards = list(self.conditions)
        if self.intervals is not self.bounding_box:
            for coordinate, (first, width) in zip(self.coordinates, self.intervals, strict=True):
                guards += [coordinate - first, first + width - coordinate]
        return _at(guards, self.axes, indices)

    def any_element(self) -> list[Index]:
        """The indices of an element, over new variables that run through the region."""
        point = [first + Var("w", 0, width).index for first, width in self.intervals]
        if self.intervals is self.bounding_box:
            return point
        indices = invert(self.coordinates, point, self.axes)
        assert indices is not None
        return indices


def infer_region(axes: Sequence[Axis], accesses: Sequence[Access], fixed: Set[Var]) -> Region:
    """A region that holds every access, while the `fixed` loops stay where they are."""
    variables = [axis.var for axis in axes]
    running = {var for access in accesses for x in access for var in x.loop_variables} - fixed
    coordinates = [var.index for var in variables]
    bounding_box = _intervals(coordinates, variables, accesses, running)
    best = Region(variables, coordinates, bounding_box, bounding_box)
    while accesses and (fused := _fuse(coordinates, variables, accesses[0], running)):
        coordinates, intervals = fused, _intervals(fused, variables, accesses, running)
        region = Region(variables, coordinates, intervals, bounding_box)
        if product(region.shape).high < product(best.shape).high:
            best = region
    return best


def _at(coordinates: Sequence[Index], axes: Sequence[Var], indices: Access) -> list[Index]:
    values = dict(zip(axes, indices, strict=True))
    return [coordinate.substitute(values) for coordinate in coordinates]


def _intervals(
    coordinates: Sequence[Index], axes: Sequence[Var], accesses: Sequence[Access], running: Set[Var]
) -> list[Interval]:
    points = [_at(coordinates, axes, access) for access in accesses]
    intervals = []
    for n, coordinate in enumerate(coordinates):
        everything = interval(coordinate, set(axes))
        assert everything is not None
        needed = union([interval(point[n], running) for point in points])
        on_data = depends_on_data(*(point[n] for point in points))
        intervals.append(
            needed if needed and _is_smaller(needed, everything, on_data) else everything
        )
    return intervals


def _is_smaller(needed: Interval, everything: Interval, on_data: bool) -> bool:
    """Whether an interval is worth having in place of the whole axis.

    Where sizes leave that open, one that comes from loops is presumed to be, and one that comes
    from data is not: all that bounds it may be its dtype, which no memory could cover.
    """
    saving = everything.width - needed.width
    return needed.width.low >= 0 and (prove(saving - 1) if on_data else not prove(-saving))


def _fuse(
    coordinates: list[Index], axes: Sequence[Var], access: Access, running: Set[Var]
) -> list[Index] | None:
    """Coordinates in which one pair of digits, `f // n` and `f % n`, has become `f` again."""
    point = _at(coordinates, axes, access)
    for p, q in itertools.permutations(range(len(point)), 2):
        for (_, tall), (low, wide) in itertools.product(_digits(point[p]), _digits(point[q])):
            is_cut = low.variables & running and not low.variables <= running
            if not (isinstance(low, Mod) and is_cut):
                continue
            fused = coordinates[p] // tall * low.operands[1] + coordinates[q] // wide
            within = [coordinates[n] % size for n, size in ((p, tall), (q, wide)) if size > 1]
            others = [x for n, x in enumerate(coordinates) if n not in (p, q)]
            proposal = [*others[: min(p, q)], fused, *within, *others[min(p, q) :]]
            simpler = _count_digits(_at(proposal, axes, access)) < _count_digits(point)
            if simpler and invert(proposal, proposal, axes):
                return proposal
    return None


def _count_digits(point: Access) -> int:
    return sum(isinstance(atom, Div | Mod) for index in point for atom in index.terms)


def _digits(index: Index) -> Iterator[tuple[Div | Mod, int]]:
    return ((atom, k) for atom, k in index.terms.items() if isinstance(atom, Div | Mod) and k > 0)


def split_dimensions(accesses: Sequence[Access], shape: Sequence[Index]) -> list[int]:
    """Each dimension that all accesses cross together with the next, as `A[p // 7, p % 7]` does."""

    def is_divided(index: Index) -> bool:
        return any(isinstance(atom, Div | Mod) for atom in index.terms)

    def is_split(access: Access, n: int) -> bool:
        outer, inner = access[n : n + 2]
        return is_divided(inner) and not is_divided(outer * shape[n + 1] + inner)

    return [n for n in range(len(shape) - 1) if accesses and all(is_split(x, n) for x in accesses)]
