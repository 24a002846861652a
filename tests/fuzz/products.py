"""Cases of narrow products: any dtypes, zero points and padding, with data at their extremes."""

import numpy as np

import te
from schedules import ScheduleError
from schedules.words import DOTS
from targets.target import parse_target
from te.lang import dtypes
from tests.fuzz import aarch64, programs, steps
from tests.fuzz.runner import Case

INTEGERS = ("uint8", "uint8", "int8", "int8", "int16", "bool", "nibble", "signed nibble", "clipped")
DEPTHS = (1, 2, 3, 4, 5, 8, 8, 9, 16, 16, 23, 32, 64, 70)
_X86 = "x86-64", "haswell", "alderlake", "x86-64-v4", "cascadelake"
NATIVE_TARGETS = ["llvm", "llvm", "llvm -threads=3"]
if parse_target("llvm").architecture == "x86_64":
    NATIVE_TARGETS += [x for name in _X86 if parse_target(x := f"llvm -mcpu={name}").runs_here]


class Draft(programs.Draft):
    def array(self, shape, dtype, limits=None):
        if limits or dtype not in dtypes.INTEGERS:
            return super().array(shape, dtype, limits)
        ends = dtypes.integer_range(dtype)
        anywhere = self.data.integers(*ends, shape, endpoint=True)
        is_extreme = self.data.random(shape) < self.rng.choice((0, 0.5, 1))
        return np.where(is_extreme, self.rng.choice(ends), anywhere).astype(dtype)

    def narrow(self, shape, kind):
        """A function from indices to the elements of a new input, or of a constant."""
        if kind == "clipped":
            X = self.input(shape, "float32")
            return lambda *i: te.clip(te.round(X[i] * 64), -127, 127).astype("int32")
        is_constant = all(isinstance(x, int) for x in shape) and self.rng.random() < 0.4
        dtype = "uint8" if "nibble" in kind else kind
        if "nibble" in kind and isinstance(shape[-1], int):
            shape = (*shape[:-1], (shape[-1] + 1) // 2)
        X = te.constant(self.array(shape, dtype)) if is_constant else self.input(shape, dtype)
        if "nibble" not in kind:
            return X

        def nibble(*i):
            bits = X(*i[:-1], i[-1] // 2) >> (i[-1] % 2 * 4).astype("uint8") & 15
            return bits if kind == "nibble" else (bits ^ 8).astype("int8") - 8

        return nibble

    def factor(self, shape, kind, wide, channel):
        """The same, widened, perhaps less a zero point, and perhaps as a stage."""
        rng, narrow = self.rng, self.narrow(shape, kind)
        zero = rng.choice(("none", "none", "literal", "scalar", "channel"))
        if kind in dtypes.FLOATS:
            zero = "none"
        zero_dtype = rng.choice((kind if kind in dtypes.ALL else "uint8", "uint8", "int32"))
        Z = self.input([shape[channel]] if zero == "channel" else [], zero_dtype)
        number = rng.choice((1, 8, 128, 255, -3))

        def element(*i):
            value = narrow(*i).astype(wide)
            if zero == "none":
                return value
            offset = number if zero == "literal" else Z(*[i[channel]][: Z.ndim]).astype(wide)
            return value - offset if is_subtracted else offset + value

        is_subtracted = rng.random() < 0.8
        return self.compute(shape, element) if rng.random() < 0.4 else element


def draw_program(rng, may_call_python=True):
    draft = Draft(rng, may_call_python)
    kinds, wide = (
        rng.choices(INTEGERS, k=2),
        rng.choice(("int32",) * 8 + ("int64", "int16", "float32")),
    )
    if rng.random() < 0.25:
        kinds = [rng.choice(("bfloat16", "bfloat16", "float16"))] * 2
        wide = rng.choice(("float32", kinds[0]))
    sizes = rng.sample((*draft.sizes, draft.extent(), draft.extent(), draft.extent())[:3], 3)
    result = rng.choice((_matrix, _matrix, _convolution, _blocks))(draft, kinds, wide, sizes)
    draft.inexact.add(result.op)
    follower = rng.choice([None, None, programs.transpose, programs.reduction])
    later = follower(draft, result) if follower else None
    draft.tensors += [None, *([later or result] if not isinstance(later, tuple | list) else later)]
    return programs.finished(draft)


def _matrix(draft, kinds, wide, sizes):
    rng, (m, n, depth) = draft.rng, sizes
    depth = rng.choice(DEPTHS) if isinstance(depth, int) else depth
    flips, start = rng.choices((1, -1), k=2), rng.choice((0, 0, 0, 1))
    a, b = (
        draft.factor((size, depth + start)[::flip], kind, wide, flip < 0)
        for size, kind, flip in zip((m, n), kinds, flips, strict=True)
    )
    k = te.reduce_axis((start, depth + start), "k")
    mask = rng.choice([lambda i, j: None] * 5 + [lambda i, j: k <= i, lambda i, j: j <= i])
    is_scaled = rng.random() < 0.2 and kinds[0] not in dtypes.FLOATS
    is_distance = rng.random() < 0.2 and kinds[0] not in dtypes.FLOATS

    def element(i, j):
        x, y = a(*(i, k)[:: flips[0]]), b(*(j, k)[:: flips[1]])
        term = (x - y) * (x - y) if is_distance else x * y
        return te.sum(term * -3 if is_scaled else term, k, where=mask(i, j))

    return draft.compute((m, n), element)


def _convolution(draft, kinds, wide, sizes):
    rng, length = draft.rng, sizes[0] + 4
    groups, channels, filters = (rng.choice(x) for x in ((1, 1, 3), (1, 3, 4, 8), (1, 2, 16)))
    taps, stride, dilation, pad = (rng.choice(x) for x in ((1, 2, 3), (1, 1, 2), (1, 2), (0, 1)))
    flip, spelling = rng.choice((1, -1)), rng.choice(("stage", "select", "where"))
    x = draft.factor((length, groups * channels)[::flip], kinds[0], wide, flip > 0)
    w = draft.factor((groups * filters, taps, channels), kinds[1], wide, 0)
    r, c = te.reduce_axis((0, taps), "r"), te.reduce_axis((0, channels), "c")

    def padded(p, q):
        return te.if_then_else((p >= pad) & (p < length + pad), x(*(p - pad, q)[::flip]), 0)

    if spelling == "stage":
        padded = draft.compute((length + 2 * pad, groups * channels), padded)

    def element(y, f):
        p, q = y * stride + r * dilation, f // filters * channels + c
        if spelling != "where":
            return te.sum(padded(p, q) * w(f, r, c), [r, c])
        term = x(*(p - pad, q)[::flip]) * w(f, r, c)
        return te.sum(term, [r, c], where=(p >= pad) & (p < length + pad))

    count = (length + 2 * pad - (taps - 1) * dilation - 1) // stride + 1
    return draft.compute((count, groups * filters), element)


def _blocks(draft, kinds, wide, sizes):
    """A scale for each block of terms."""
    (m, n, _), count, size = sizes, draft.rng.randint(1, 3), draft.rng.choice((4, 6, 16))
    a, b = (draft.factor((x, count, size), y, wide, 1) for x, y in zip((m, n), kinds, strict=True))
    k, block = te.reduce_axis((0, size), "k"), te.reduce_axis((0, count), "block")
    P = draft.compute((m, n, count), lambda i, j, z: te.sum(a(i, z, k) * b(j, z, k), k))
    S = draft.input((n, count), "float32")

    def element(i, j):
        return te.sum(P[i, j, block].astype("float32") * S[j, block], block)

    return draft.compute((m, n), element)


def pack_terms(pick):
    state, _ = pick.stage(lambda x: x.op.reduce_axis)
    axis, pairs = pick.one(state.op.reduce_axis), [list(x[:2]) for x in DOTS.values()]
    pairs += [x[::-1] for x in pairs]
    pick.rng.shuffle(pairs)
    for fields in pairs[:-1]:
        try:
            pick.s.pack_terms(state.outputs[0], axis, fields)
        except ScheduleError:
            continue
        return
    pick.s.pack_terms(state.outputs[0], axis, pairs[-1])


def unroll_reduction(pick):
    state, _ = pick.stage(lambda x: x.op.reduce_axis)
    pick.s.unroll_reduction(state.outputs[0])


class ProductCase(Case):
    draw_program = staticmethod(draw_program)

    def __init__(self, seed, target=None):
        super().__init__(seed, target)
        native = self.rng.choice(NATIVE_TARGETS)
        if not target and not aarch64.is_emulated(self.target):
            self.target = self.outcome.target = native

    def steps(self):
        usual = {x: y for x, y in super().steps().items() if x is not steps.tensorize}
        return usual | {pack_terms: (300, 2), unroll_reduction: (2, 3)}

    def points_of(self, space):
        # Few random points have a tile that one instruction can multiply.
        return space.promising[:40] if self.rng.random() < 0.5 else super().points_of(space)

    def takes_the_tuners(self):
        return not self.on_gpu and self.rng.random() < 0.5
