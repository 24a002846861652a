"""The choice of an instruction for each sum of products of narrow numbers.

Any row of the device's table may do, with either factor on either side, along any reduce axis. Each
way is priced by a count of vector instructions. For int8 × int8 on a CPU whose row takes uint8 ×
int8, where B is a constant:

    A as uint8    a dot for four terms; A's signs are flipped, and B's sums are known at build
    B as uint8    the same, but A's sums are taken at each call
    as int16      a dot for two terms, and A is widened

The cheapest becomes a step of `pack_terms`. The result is a product of 32-bit words, for which the
ordinary sketches serve. If packing saves little, the search also has the formula as it was.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from schedules import Schedule, ScheduleError
from schedules.schedule import graph_of
from schedules.state import StageState
from schedules.words import Packing, Product, product_of
from schedules.words.factors import axes_in
from targets.device import Device
from targets.instruction import Instruction
from te.arith import Index
from te.lang.shapes import Sizes
from tuner.space.analysis import constant_stages, element_count
from tuner.space.rules import is_one_term_of_a_sum, is_untouched

# In multiply-adds of float32: a term as it is declared, and a word that is made and stored.
_TERM_COST, _WORD_COST = 2.5, 6
# A word whose fields are not neighbours takes a load, a shift and an `or` for each.
_SCATTERED_FIELD_COST = 2
# A run of neighbouring fields is copied by whole vectors, however short it is.
_RUN_COST = 128
# Half of a word of bytes that have been widened at build is fetched from memory for nothing.
_WIDENED_WORD_COST = 5
# Packing is tried if it costs at most this part of the declared formula, and alone below this part.
_WORTH_TRYING, _SURELY_BETTER = 1.25, 0.4


class _Way(NamedTuple):
    """`cost` is a part of that of the formula as it is declared."""

    cost: float
    packing: Packing
    fields: tuple[str, str]


class Packed(NamedTuple):
    """Whether any product has been packed, and whether all that were are surely faster for it."""

    any: bool
    is_surely_better: bool


def pack_products(schedule: Schedule, sizes: Sizes, device: Device) -> Packed:
    """Pack each product that no hand schedule has touched, in its cheapest way."""
    graph, costs = graph_of(schedule), []
    constant = constant_stages(graph)
    for stage in graph.in_order():
        product = None if stage in constant else product_of(graph, stage)
        if not (product and is_untouched(stage, but_for_layout=True)):
            continue
        for cost, packing, fields in sorted(
            _ways(stage, product, sizes, device), key=lambda x: x.cost
        ):
            with contextlib.suppress(ScheduleError):
                if cost <= _WORTH_TRYING:
                    schedule.pack_terms(stage.outputs[0], packing.depth, fields)
                    costs.append(cost)
                    if is_one_term_of_a_sum(graph, stage, sizes):
                        schedule.unroll_reduction(stage.outputs[0])
                break
    return Packed(bool(costs), all(cost <= _SURELY_BETTER for cost in costs))


def _ways(stage: StageState, product: Product, sizes: Sizes, device: Device) -> Iterator[_Way]:
    """Of equal ones, that along the last axis comes first."""
    for row, depth in itertools.product(
        device.lane_instructions.values(), reversed(product.depths)
    ):
        for fields in dict.fromkeys([row.fields, row.fields[::-1]]):
            with contextlib.suppress(ScheduleError):
                packing = Packing(stage, product, depth, fields)
                if not _widens_in_vain(packing):
                    yield _Way(_cost(packing, row, stage, sizes), packing, fields)


def _widens_in_vain(packing: Packing) -> bool:
    """Whether its words are single floats that gain nothing.

    Factors that move alike, as in a box filter of squares, can share their products instead. And a
    sum of floats widens a window better in registers: stored wide, most taps straddle two lines.
    """
    if packing.terms_per_step > 1:
        return False
    first, second = packing.product.factors
    moving = (axes_in(x) for operand in packing.operands for x in operand.coordinates.positions)
    is_window = any(packing.depth in axes and len(axes) > 1 for axes in moving)
    return first.axes == second.axes or (is_window and packing.product.reduction.dtype == "float32")


def _cost(packing: Packing, row: Instruction, stage: StageState, sizes: Sizes) -> float:
    op, depth = stage.formula, packing.depth
    others = math.prod(x.extent.at(sizes) for x in op.reduce_axis if x is not depth)
    words = packing.steps.at(sizes) * packing.words_per_step
    cost = element_count(stage, sizes) * others * words * row.cost
    for operand, other in itertools.permutations(packing.operands):
        extents = [x.at(sizes) for x in operand.coordinates.shape(Index.of(words))]
        if operand.is_constant:
            is_widened = operand.bits <= 8 < operand.field.bits
            cost += is_widened * math.prod(extents) * _WIDENED_WORD_COST
            continue
        fields = min(operand.field.per_word, depth.extent.at(sizes))
        is_last = operand.field.per_word > 1
        is_last &= math.prod(extents[operand.coordinates.depth + 1 :]) == 1
        scattering = 0 if is_last else _SCATTERED_FIELD_COST * fields
        if packing.is_padded and words > 1:  # then each field is tested too
            scattering *= 2
        is_stored = packing.is_padded or not (operand.is_view and is_last)
        cost += math.prod(extents) * (scattering + is_stored * _WORD_COST + operand.flips_sign)
        if is_last and not operand.is_view:
            cost += math.prod(extents) / max(words, 1) * _RUN_COST
        if other.offset is not None:
            cost += math.prod(extents) * (row.cost + 1 + scattering)
    for square in packing.product.apart:
        cost += math.prod(x.extent.at(sizes) for x in axes_in(square)) * _TERM_COST
    terms = element_count(stage, sizes) * others * depth.extent.at(sizes)
    return cost / max(terms * _TERM_COST, 1)
