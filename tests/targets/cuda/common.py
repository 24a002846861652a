"""Hand schedules and kernels for a GPU that several tests use."""

import numpy as np

import schedules
import te
import tuner
from tests.helpers import build, matmul, whole_numbers

EMULATED = "cuda -emulate"

X = whole_numbers(300)
FLIPPED = X[::-1] + 1


def flip(target="cuda", length=None, dtype="float32"):
    """Two launches, with an intermediate."""
    A = te.placeholder((te.var("n") if length is None else length,), dtype, name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="B")
    return build([A], te.compute(A.shape, lambda i: B[A.shape[0] - 1 - i], "C"), target=target)


def layers(target="cuda", rows=4):
    """An engine of four dense layers, and the same in NumPy."""
    weights = np.clip(whole_numbers(4, 16, 16), -1, 1)
    x = y = te.placeholder((rows, 16), name="x")
    for w in weights:
        y = te.ops.relu(te.ops.matmul(y, w))

    def reference(value):
        for w in weights:
            value = np.maximum(value @ w, 0)
        return value

    return tuner.compile_model([x, y], target), reference


def bind(stage, **loops):
    """`tx=loop` binds to threadIdx.x, `by=` to blockIdx.y, and `v…=` to a virtual thread."""
    for name, loop in loops.items():
        tag = {"t": f"threadIdx.{name[-1]}", "b": f"blockIdx.{name[-1]}", "v": "vthread"}[name[0]]
        stage.bind(loop, te.thread_axis(tag))


def fetch_together(stage, x, y=1, vector=1):
    *outer, last = stage.op.axis
    last, lanes = stage.split(last, vector)
    rest, tx = stage.split(stage.fuse(*outer, last), x)
    bind(stage, tx=tx, ty=stage.split(rest, y)[1])
    stage.vectorize(lanes)


def tiled_matmul(m, n, k, double_buffer=False):
    """64 threads compute 64×64 sums, as 2×2 virtual threads with 4×4 each.

    `double_buffer` may also be the number of iterations to fetch ahead.
    """
    A, B, C = args = matmul(m, n, k)
    s = schedules.create_schedule(C)
    copies = [s.cache_read(x, "shared", [C]) for x in (A, B)]
    by, bx, i, j = s[C].tile(*C.op.axis, 64, 64)
    vy, vx, i, j = s[C].tile(i, j, 32, 32)
    ty, tx, i, j = s[C].tile(i, j, 4, 4)
    ko, ki = s[C].split(C.op.reduce_axis[0], 8)
    s[C].reorder(ko, ki, i, j)
    s[C].vectorize(j)
    bind(s[C], by=by, bx=bx, vy=vy, vx=vx, ty=ty, tx=tx)
    for copy in copies:
        s[copy].compute_at(s[C], ko)
        fetch_together(s[copy], 8, 8, vector=4)
        if double_buffer:
            s[copy].double_buffer(1 + double_buffer)
    return s, list(args)


def reversed_through_shared(length=48, padded=64, threads=64):
    A = te.placeholder((length,), name="A")
    B = te.compute((padded,), lambda i: te.if_then_else(i < length, A[length - 1 - i], 0), "B")
    s = schedules.create_schedule(B)
    S = s.cache_read(A, "shared", [B])
    block, thread = s[B].split(B.op.axis[0], threads)
    bind(s[B], bx=block, tx=thread)
    s[S].compute_at(s[B], thread)
    bind(s[S], tx=s[S].split(S.op.axis[0], threads)[1])
    return s, [A, B]


def refilled_in_a_loop():
    """Each of 64 threads sums a column, and all of them fetch each row, reversed."""
    A, r = te.placeholder((5, 64), name="A"), te.reduce_axis((0, 5), name="r")
    B = te.compute((64,), lambda i: te.sum(A[r, 63 - i], axis=r), name="B")
    s = schedules.create_schedule(B)
    S = s.cache_read(A, "shared", [B])
    bind(s[B], tx=B.op.axis[0])
    s[S].compute_at(s[B], r)
    bind(s[S], tx=S.op.axis[1])
    return s, [A, B]


def gather(target="cuda"):
    """Its indices are checked."""
    A, At = te.placeholder((300,), name="A"), te.placeholder((2,), "int32", name="At")
    return build([A, At], te.compute((2,), lambda i: A[At[i]], name="B"), target=target)
