"""Attention, and rotary position embeddings."""

from __future__ import annotations

import math
from typing import Any

from te import lang
from te.lang import Tensor, dtypes
from te.ops.base import Operand, built_in
from te.ops.checks import (
    called,
    expect,
    expect_dtype,
    expect_extent,
    expect_rank,
    expect_shape,
    real,
    same,
)
from te.ops.formulas import (
    broadcast_indices,
    broadcast_shape,
    exact_quotient,
    expect_broadcast,
    tabulate,
    wide,
    widened,
)
from te.ops.normalization import softmax
from te.ops.reductions import reduced


@built_in(inputs=5)
def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    sink: Operand | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Scaled dot-product attention: `softmax(query @ keyᵀ * scale + mask) @ value`.

    Args:
        query: Floats, `(..., heads, queries, depth)`, or just `(queries, depth)`.
        key: `(..., groups, keys, depth)`, of the same rank and dtype. Each `heads / groups`
            neighbouring heads share one group. The axes before that are broadcast.
        value: `(..., groups, keys, width)`, likewise.
        mask: What broadcasts to `(..., heads, queries, keys)`: bools that are true where a query
            sees a key, or floats to add to the scores. A query that sees no key gives NaN.
        sink: For each head, one more score that takes part in the softmax, but has no value.
        causal: With True, query `i` sees only the keys up to `i`, as in PyTorch. With `"end"`, the
            queries are the last positions, and the keys begin with a cache of earlier ones.
        scale: By default `1 / sqrt(depth)`.
        softcap: If given, a scaled score `x` becomes `softcap * tanh(x / softcap)`.

    Returns:
        `(..., heads, queries, width)`, in the dtype of `query`.

    Raises:
        OperatorError: The shapes or the dtypes do not fit.

    Examples:
        >>> zeros, values = np.zeros((3, 4)), np.array([[2.0], [4.0], [9.0]])
        >>> te.evaluate(te.ops.attention(zeros, zeros, values, causal=True)).round(3).tolist()
        [[2.0], [3.0], [5.0]]
    """
    outer = _outer_shape(query, key, value)
    (queries, depth), keys = query.shape[-2:], key.shape[-2]
    expect(causal in (False, True, "end"), "causal", repr(causal), "False, True or 'end'")
    if mask is not None:
        expect_dtype("mask", mask, ["bool", *dtypes.FLOATS])
        expect_broadcast("mask", mask, [*outer, queries, keys])
    if sink is not None:
        expect_dtype("sink", sink)
        expect_shape("sink", sink, outer[-1:])
    expect(softcap is None or real("softcap", softcap) > 0, "softcap", softcap, "a positive number")
    q, k, v = map(widened, (query, key, value))
    factor = _inverse_root(depth, q.dtype) if scale is None else real("scale", scale)
    d, s = lang.reduce_axis((0, depth), name="d"), lang.reduce_axis((0, keys), name="s")

    def read(x: Tensor, head: tuple[Any, ...], *rest: Any) -> Any:
        at = list(broadcast_indices(x.shape[:-2], head))
        if head and not same(x.shape[-3], 1) and not same(x.shape[-3], outer[-1]):
            at[-1] //= exact_quotient("the number of heads", outer[-1], x.shape[-3])
        return x(*at, *rest)

    def score(*at: Any) -> Any:
        return lang.sum(read(q, at[:-2], at[-2], d) * read(k, at[:-2], at[-1], d), axis=d)

    def masked(*at: Any) -> Any:
        logit = scores[at] * factor
        if softcap is not None:
            logit = softcap * lang.tanh(logit * (1 / softcap))
        if mask is not None:
            given = mask[broadcast_indices(mask.shape, at)]
            if mask.dtype == "bool":
                logit = lang.if_then_else(given, logit, -math.inf)
            else:
                logit += given.astype(logit.dtype)
        if causal:
            last = at[-2] + keys - queries if causal == "end" else at[-2]
            logit = lang.if_then_else(at[-1] <= last, logit, -math.inf)
        return logit

    def element(*at: Any) -> Any:
        term = weights(*at[:-1], s) * read(v, at[:-2], s, at[-1])
        return lang.sum(term, axis=s).astype(query.dtype)

    names = [*(f"b{n}" for n in range(len(outer) - 1)), *"h"[: len(outer)], "i", "j"]
    scores = lang.compute([*outer, queries, keys], score, "scores", varargs_names=names)
    logits = lang.compute(scores.shape, masked, "logits", varargs_names=names)
    weights = softmax(logits) if sink is None else _softmax_beside(logits, sink)
    shape = [*outer, queries, value.shape[-1]]
    result: Tensor = lang.compute(shape, element, "attention", varargs_names=names)
    return result


def _softmax_beside(logits: Tensor, sink: Tensor) -> Tensor:
    """The softmax of each row and its head's sink, without the sink's own weight."""
    last = [logits.ndim - 1]
    largest = reduced(logits, last, False, lambda i, r: lang.max(logits[i], r), "largest")
    powers = tabulate(logits.shape, lambda *i: lang.exp(logits[i] - largest[i[:-1]]), "powers")
    total = reduced(powers, last, False, lambda i, r: lang.sum(powers[i], r), "total")

    def inverse(*i: Any) -> Any:
        return 1 / (total[i] + lang.exp(sink[i[-2:-1]].astype(total.dtype) - largest[i]))

    factor = tabulate(total.shape, inverse, "factor")
    return tabulate(logits.shape, lambda *i: powers[i] * factor[i[:-1]], "softmax")


def _outer_shape(query: Tensor, key: Tensor, value: Tensor) -> list[Any]:
    """The batch and the heads of operands that fit."""
    expect_dtype("query", query)
    expect_rank("query", query, 2)
    for role, x in (("key", key), ("value", value)):
        expect_dtype(role, x, [query.dtype])
        expect_rank(role, x, query.ndim, query.ndim)
        if x.ndim > 2 and not same(x.shape[-3], query.shape[-3]):
            subject = f"the number of heads of {called('query', query)}"
            exact_quotient(subject, query.shape[-3], x.shape[-3])
    expect_extent(f"the depth of {called('key', key)}", key.shape[-1], query.shape[-1])
    expect_extent(f"the length of {called('value', value)}", value.shape[-2], key.shape[-2])
    batch = broadcast_shape(*((x.name, x.shape[:-3]) for x in (query, key, value)))
    return [*batch, *query.shape[-3:-2]]


def _inverse_root(extent: Any, dtype: str) -> Any:
    return max(extent, 1) ** -0.5 if isinstance(extent, int) else lang.rsqrt(extent.astype(dtype))


@built_in(inputs=3)
def rotary(x: Operand, cos: Operand, sin: Operand, *, interleaved: bool = False) -> Tensor:
    """Rotary position embedding: each pair `(a, b)` becomes `(a cos - b sin, b cos + a sin)`.

    Args:
        x: Floats, `(..., depth)`.
        cos: The cosine of each pair's angle, `(..., pairs)`. Its other axes broadcast to those of
            `x`. Elements of `x` past the first `2 * pairs` stay as they are.
        sin: The sines, of the same shape.
        interleaved: Whether pair `n` is elements `2 * n` and `2 * n + 1`, as in GPT-J. Otherwise
            it is `n` and `n + pairs`, as in Llama.

    Returns:
        A tensor of the shape and dtype of `x`.

    Raises:
        OperatorError: An operand does not hold floats, or the shapes do not fit.

    Examples:
        >>> x = np.array([1.0, 2.0, 3.0, 4.0, 5.0])
        >>> te.evaluate(te.ops.rotary(x, np.zeros(2), np.ones(2))).tolist()
        [-3.0, -4.0, 1.0, 2.0, 5.0]
    """
    for role, tensor in {"input": x, "cos": cos, "sin": sin}.items():
        expect_dtype(role, tensor)
        expect_rank(role, tensor, 1)
    pairs, depth = cos.shape[-1], x.shape[-1]
    expect_broadcast("cos", cos, [*x.shape[:-1], pairs])
    expect_shape("sin", sin, cos.shape)
    fits = not isinstance(spare := depth - 2 * pairs, int) or spare >= 0
    wanted = f"at most half of the {depth} of {called('input', x)}"
    expect(fits, f"the last extent of {called('cos', cos)}", pairs, wanted)

    def element(*i: Any) -> Any:
        row, d, own = i[:-1], i[-1], wide(x[i])

        def turned(pair: Any, partner: Any) -> Any:
            at = (*broadcast_indices(cos.shape[:-1], row), pair)
            return own * cos[at].astype(own.dtype) + partner * sin[at].astype(own.dtype)

        if interleaved:
            a, b = (wide(x(*row, d // 2 * 2 + n)) for n in (0, 1))
            result = turned(d // 2, lang.if_then_else(d % 2 == 0, -b, a))
        else:
            a, b = wide(x(*row, d - pairs)), wide(x(*row, d + pairs))
            result = lang.if_then_else(d < pairs, turned(d, -b), turned(d - pairs, a))
        if not same(depth, 2 * pairs):
            result = lang.if_then_else(d < 2 * pairs, result, own)
        return result.astype(x.dtype)

    return tabulate(x.shape, element, "rotary")
