"""Einstein summation, as a chain of products of two operands each.

One sum over all the letters of `"ij,jk,k->i"` would take `i * j * k` steps. Taking `jk,k->j` first
and then `ij,j->i` takes `j * k + i * j`. The pair that costs least goes first, as in the greedy
path of `np.einsum_path`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from te import lang
from te.lang import Tensor, dtypes
from te.operator.definition import blamed
from te.operator.operator import as_tensor
from te.ops.base import Operand, built_in
from te.ops.checks import expect, expect_dtype, expect_equal, same
from te.ops.formulas import widened

# The axes that an ellipsis stands for, from the right.
_SPARE_LETTERS = "αβγδεζηθικλμνξοπρστυφχψω"
# What a symbolic extent counts as, in choosing the order.
_TYPICAL_EXTENT = 128


def einsum(equation: str, *operands: Operand) -> Tensor:
    """A sum of products over named axes, as in NumPy.

    Args:
        equation: A letter for each axis of each operand, and after `->` for the result. A letter
            that the result lacks is summed over, and one that an operand repeats takes its
            diagonal. `...` stands for the other axes. Without `->`, the result has those, and
            then the letters that appear once, in alphabetical order.
        *operands: Tensors or arrays of one dtype. An extent of 1 is broadcast.

    Returns:
        A tensor of that dtype.

    Raises:
        OperatorError: The equation is malformed, or does not fit the operands' shapes.

    Examples:
        >>> a = np.array([[1, 2], [3, 4]])
        >>> te.evaluate(te.ops.einsum("ij,jk,kk->i", a, a, a)).tolist()
        [47, 103]
    """
    with blamed("einsum", "its call"):
        tensors = [as_tensor(x, f"operand{n}") for n, x in enumerate(operands)]
        terms, result = _parsed(equation, tensors)
        extents = _extents(tensors, terms)
        for tensor in tensors:
            expect_dtype("operand", tensor, [tensors[0].dtype])
    dtype = tensors[0].dtype
    while len(tensors) > 2:
        first, second = _cheapest_pair(terms, extents)
        pair, letters = [tensors[first], tensors.pop(second)], [terms[first], terms.pop(second)]
        later = "".join([*terms[:first], *terms[first + 1 :], result])
        terms[first] = "".join(x for x in dict.fromkeys("".join(letters)) if x in later)
        tensors[first] = contract(pair, letters, terms[first], dtypes.accumulator(dtype))
    return contract(tensors, terms, result, dtype)


@built_in(takes_list=True)
def contract(operands: list[Operand], terms: Sequence[str], result: str, dtype: str) -> Tensor:
    """One sum over all the letters of `terms` that `result` lacks."""
    extents = _extents(operands, terms)
    summed = {x: lang.reduce_axis((0, n), name=x) for x, n in extents.items() if x not in result}
    operands = [widened(x) for x in operands]

    def element(*i: Any) -> Any:
        at = dict(zip(result, i, strict=True)) | summed
        factors = [
            x(*(0 if same(n, 1) else at[k] for k, n in zip(term, x.shape, strict=True)))
            for x, term in zip(operands, terms, strict=True)
        ]
        value = functools.reduce(operator.mul, factors)
        return (lang.sum(value, list(summed.values())) if summed else value).astype(dtype)

    shape = [extents[letter] for letter in result]
    product: Tensor = lang.compute(shape, element, "einsum", varargs_names=list(result))
    return product


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of each ellipsis."""
    expect(isinstance(equation, str), "equation", repr(equation), "a string such as 'ij,jk->ik'")
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, given = left.split(","), repr(equation)
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", x) for x in (*terms, right))
    expect(is_valid, "equation", given, "letters, and at most one '...' in each term")
    wanted = f"a term for each of {len(operands)} operands"
    expect(len(terms) == len(operands), "equation", given, wanted)
    hidden = [
        max(x.ndim - len(term) + 3, 0) if "..." in term else 0
        for term, x in zip(terms, operands, strict=True)
    ]
    spelled = [
        x.replace("...", _SPARE_LETTERS[:n][::-1]) for x, n in zip(terms, hidden, strict=True)
    ]
    for term, letters, x in zip(terms, spelled, operands, strict=True):
        wanted = f"a letter for each of its {x.ndim} axes"
        expect(len(letters) == x.ndim, f"the term of '{x.name}'", repr(term), wanted)
    once = "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result = _without_ellipsis(right if arrow else f"...{once}", max(hidden))
    fits = len(set(result)) == len(result) and set(result) <= set("".join(spelled))
    expect(fits, "the result's term", repr(right), "letters of the operands, each at most once")
    return spelled, result


def _without_ellipsis(term: str, count: int) -> str:
    return term.replace("...", _SPARE_LETTERS[:count][::-1])


def _extents(operands: Sequence[Tensor], terms: Sequence[str]) -> dict[str, Any]:
    extents: dict[str, Any] = {}
    for x, term in zip(operands, terms, strict=True):
        for letter, extent in zip(term, x.shape, strict=True):
            known = extents.get(letter, 1)
            name = "..." if letter in _SPARE_LETTERS else letter
            subject = f"the extent of '{name}' in '{x.name}' {x.shape}"
            if not (same(extent, 1) or same(known, 1)):
                expect_equal(extent, known, subject, extent, f"{known} as before, or 1")
            extents[letter] = known if same(extent, 1) else extent
    return extents


def _cheapest_pair(terms: Sequence[str], extents: dict[str, Any]) -> tuple[int, int]:
    """Two operands with no letter in common come last: their product sums nothing away."""

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = (set(terms[n]) for n in pair)
        sizes = (extents[letter] for letter in left | right)
        steps = math.prod(n if isinstance(n, int) else _TYPICAL_EXTENT for n in sizes)
        return left.isdisjoint(right), steps

    return min(itertools.combinations(range(len(terms)), 2), key=cost)
