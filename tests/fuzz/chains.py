"""Cases of chained reductions: scores, perhaps a masked softmax, and a reduction of that."""

import math

import te
from tests.fuzz import programs, steps
from tests.fuzz.runner import Case

MASKS = (
    lambda i, k: k <= i,
    lambda i, k: ~(k >= i - 2),
    lambda i, k: te.abs(2 * i - k) <= 3,
    lambda i, k: k // 4 == i // 3,
    lambda i, k: (k > i) & (k % 3 != 0),
    lambda i, k: (k < 2) | (k == i),
)
WEIGHTS = (None, None, "float32", "bfloat16")


def draw_program(rng, may_call_python=True):
    draft = programs.Draft(rng, may_call_python)
    dtype, depth = rng.choice(("float32", "float32", "float64")), rng.randint(1, 5)
    rows, keys = (*draft.sizes, draft.extent(), draft.extent())[:2]
    rows, keys = rng.sample([rows, keys], 2)
    heads, d = rng.randint(1, 3), te.reduce_axis((0, depth), "d")
    Q, K = te.placeholder((heads, rows, depth), dtype, "Q"), draft.input((keys, depth), dtype)
    S = draft.compute(
        (heads, rows, keys), lambda h, i, j: te.sum(Q[h, i, d] * K[j, d], d) / 8, rounds=True
    )
    draft.tensors.append(Q)
    if rng.random() < 0.25:
        result = programs.reduction(draft, S)
    else:
        result = _weighted(draft, S, _mask(draft, keys))
    follower = rng.choice([None, None, programs.transpose, programs.reduction])
    later = follower(draft, result) if follower and isinstance(result, te.Tensor) else None
    last = later or result
    draft.tensors += [last] if isinstance(last, te.Tensor) else last
    return programs.finished(draft)


def _mask(draft, keys):
    if draft.rng.random() < 0.2:
        Keep = draft.input((keys,), "bool")
        return lambda i, k: Keep[k] & (k <= i + 5)
    return draft.rng.choice([*MASKS, lambda i, k: te.const(True)])


def _weighted(draft, S, mask):
    """A softmax's mean or its logarithm, with the mask in any of its spellings at each place."""
    rng, (heads, rows, keys) = draft.rng, S.shape
    k, scale = te.reduce_axis((0, keys), "k"), rng.choice((1, 1, 0.5))

    def score(h, i, is_masked):
        return te.if_then_else(mask(i, k), S[h, i, k], -math.inf) if is_masked else S[h, i, k]

    def largest(h, i):
        is_selected = rng.random() < 0.5
        return te.max(score(h, i, is_selected), k, where=None if is_selected else mask(i, k))

    def total(h, i, factor):
        spelling = rng.choice(("where", "inner zero", "outer zero", "infinity"))
        term = te.exp((score(h, i, spelling == "infinity") - M[h, i]) * scale)
        term = factor(te.if_then_else(mask(i, k), term, 0) if spelling == "inner zero" else term)
        term = te.if_then_else(mask(i, k), term, 0) if spelling == "outer zero" else term
        return te.sum(term, k, where=mask(i, k) if spelling == "where" else None)

    M = draft.compute((heads, rows), largest)
    L = draft.compute((heads, rows), lambda h, i: total(h, i, lambda x: x))
    if rng.random() < 0.2:
        return draft.compute(M.shape, lambda h, i: te.log(L[h, i]) + M[h, i])
    V = draft.input((keys, width := rng.randint(1, 9)), S.dtype)

    def mean(h, i, e):
        if rng.random() < 0.5:
            return total(h, i, lambda x: x * V[k, e]) / L[h, i]
        return total(h, i, lambda x: V[k, e] * (x / L[h, i]))

    return draft.compute((heads, rows, width), mean)


def merge_online(pick):
    state, _ = pick.stage(lambda x: x.op.input_tensors)
    partials = pick.s.merge_online(state.outputs[0], pick.factor(), pick.rng.choice(WEIGHTS))
    merged = pick.s[state.op]
    for tensor in reversed(partials) if pick.rng.random() < 0.7 else ():
        yield
        pick.s[tensor].compute_at(merged, merged.op.reduce_axis[0])


class ChainCase(Case):
    draw_program = staticmethod(draw_program)

    def steps(self):
        usual = {x: y for x, y in super().steps().items() if x is not steps.tensorize}
        return usual | {merge_online: (120, 5)}

    def takes_the_tuners(self):
        # Under a limit, even these small chains are cut.
        self.workspace_limit = self.rng.choice((0, 500, 2000, 6000))
        return self.rng.random() < 0.4
