"""An illegal schedule is refused with its cause, and the refused step changes nothing."""

import re
from types import SimpleNamespace

import pytest

import schedules
import targets
import te
from schedules import ScheduleError
from schedules.errors import MAX_LOOP_DEPTH
from schedules.schedule import graph_of

# Each row: legal steps, then the step that is refused, then its message.
AT_THE_CALL = [
    ("", "c.split(i)", "cannot split axis 'i' of 'C': give either factor= or nparts="),
    ("", "c.split(i, 2, 2)", "give either factor= or nparts="),
    ("", "c.split(i, 0)", "factor must be a whole number from 1 to 2**31 - 1, not 0"),
    ("", "c.split(i, nparts=2.0)", "nparts must be a whole number"),
    ("", "c.split(i, te.var('n'))", "factor must be a whole number"),
    ("", "c.split(x, 2)", "axis 'x' of 'C': it is not one of its axes; its loops are [i, j, r]"),
    ("c.split(i, 2)", "c.split(i, 2)", "it was replaced by an earlier step"),
    ("c.unroll(i)", "c.split(i, 2)", "it is already unrolled. Do the split first"),
    ("b.compute_at(c, i)", "c.fuse(i, j)", "'B' is computed at it. Do the fuse first"),
    ("c.prefetch(B, i, 1)", "c.split(i, 2)", "it carries a pragma or a prefetch"),
    ("", "c.tile(i, i, 2, 2)", "cannot tile axis 'i' of 'C': it was given twice"),
    ("", "c.tile(i, j, 2, -1)", "cannot tile axis 'j' of 'C': factor must be"),
    ("", "c.fuse(j, i)", "it does not come right after 'j'; reorder the loops first"),
    ("", "c.fuse(j, r)", "is a reduction and the other is not. Use s.rfactor"),
    ("", "c.reorder(j, i, j)", "cannot reorder axis 'j' of 'C': it was given twice"),
    ("c.vectorize(j)", "c.vectorize(i)", "'j' is vectorized already"),
    ("", "s[P].vectorize(q)", "the result of 'reduce' depends on the order of its terms"),
    ("c.parallel(i)", "c.unroll(i)", "it is already parallel. Split it to do both"),
    ("", "c.parallel(r)", "threads would race on C[i, j]. Use s.rfactor(C, r)"),
    ("", "b.compute_at(C, i)", "is not a stage of this schedule; pass s[T]"),
    ("", "c.compute_at(b, x)", "cannot attach 'C': 'B' does not read it"),
    ("", "c.compute_inline()", "cannot inline 'C': it is a reduction"),
    (
        "s[s.cache_read(A, 'local', B)].compute_at(b, x)",
        "b.compute_inline()",
        "'A.local' is computed inside it",
    ),
    ("", "d.compute_inline()", "it is an output. Use s.cache_write"),
    ("", "s[A].compute_inline()", "it has no formula. Use s.cache_read"),
    ("", "s[A].split(i, 2)", "it has no formula, and so no loops"),
    ("b.compute_inline()", "b.unroll(x)", "it is inlined, so it has no loops"),
    ("", "b.set_scope('warp')", "unknown scope 'warp'; the scopes are global, shared, local"),
    ("", "b.slide()", "cannot slide 'B': it is not attached to a loop. Call compute_at first"),
    ("b.compute_at(c, i); b.double_buffer()", "b.slide()", "or takes turns among several"),
    ("b.compute_at(c, i); b.slide()", "b.double_buffer()", "or takes turns among several"),
    ("", "b.storage_align(i, 2, 1)", "it is not one of its dimensions"),
    ("", "b.storage_align(x, 2, -1)", "offset must be a whole number from 0"),
    ("", "b.prefetch(C, x, 1)", "cannot prefetch at axis 'x' of 'B': it does not read"),
    ("", "b.pragma(x, 'fast')", "'fast' is unknown; the pragmas are"),
    ("", "b.pragma(x, 'auto_unroll_max_step')", "auto_unroll_max_step must be a whole number"),
    ("b.split(x, 2)", "b.transform_layout('HW->WH')", "Change the layout first"),
    ("", "b.transform_layout(lambda x: x)", "the mapping must be a function of 2 indices"),
    ("", "b.transform_layout(lambda x, y: x + y)", "cannot be inverted"),
    ("", "b.transform_layout(lambda x, y: [x, y / 2])", "is not integer arithmetic"),
    ("", "b.transform_layout(lambda x, y: [x, y - 1])", "`y - 1` can be negative"),
    ("", "b.transform_layout(lambda x, y: [x, x * y])", "may only add and subtract"),
    ("", "b.transform_layout('WH')", "Or give both ends, as in 'NCHW->NHWC'"),
    ("", "b.transform_layout('HWC')", "format HWC needs at least 3 dimensions, not 2"),
    ("", "b.transform_layout('CHW->HWC')", "CHW has 3 dimensions, but the tensor has 2"),
    ("", "b.transform_layout('HW->HC')", "HW and HC do not name the same axes"),
    ("", "b.transform_layout('H4h->H')", "H4h has blocks of 4, but that extent is 8"),
    ("", "b.transform_layout('HW->HW8c')", "'HW8c' is not a layout"),
    ("", "s[te.placeholder(1)]", "is not part of the schedule of ['D']"),
    ("", "s.cache_read(A, 'local', [])", "cannot cache 'A': no readers were given"),
    ("", "s.cache_read(B, 'local', C, [2])", "some of the numbers in {0: B[i, r], 1: B[r, j]}"),
    ("", "s.cache_read(C, 'local', D, [1])", "cannot cache reads [1] of 'C' for 'D'"),
    ("", "s.cache_read(B, 'local', [C, P], [0])", "Give one reader, or leave out reads="),
    ("", "s.cache_read(A, 'local', [B, C])", "cannot cache 'A' for 'C'"),
    ("", "s.cache_write([B, C], 'local')", "the tensors of exactly one stage"),
    ("", "s.cache_write(A, 'local')", "cannot cache the writes of 'A': it has no formula"),
    ("c.split(r, 2)", "s.cache_write(C, 'local')", "Call cache_write first"),
    ("", "s.rfactor(C, i)", "that is not one of its reduction loops"),
    ("c.unroll(r)", "s.rfactor(C, r)", "it is already unrolled. Call rfactor first"),
    ("", "s.rfactor(C, r, 3)", "factor_axis must be from -3 to 2, not 3"),
    ("", "schedules.create_schedule(A)", "it is not the result of a formula"),
    ("", "schedules.create_schedule([])", "cannot schedule nothing"),
    ("", "lower(D, [A, D])", "expected a schedule from create_schedule"),
    ("", "lower(s, [A, D], until='end')", "there is no pass 'end'; the passes are"),
    ("", "lower(s, D)", "the arguments must be a list of tensors"),
    ("", "lower(s, [A, A, D])", "argument 'A' is listed twice"),
    ("", "lower(s, [D])", "input 'A' is missing from the arguments"),
    ("", "build(s, [A])", "output 'D' is missing from the arguments"),
    ("", "lower(s, [A, D, te.constant(1)])", "is a constant, which is built into the kernel"),
    ("", "lower(s, [A, D, te.compute((), lambda: 1)])", "is not computed by this schedule"),
    ("s.cache_write(C, 'local')", "lower(s, [A, D, c.op.output(0)])", "a stage's working copy"),
    ("b.compute_inline()", "build(s, [A, B, D])", "so it is never stored whole"),
    ("b.compute_at(c, i)", "build(s, [A, B, D], 'cuda -emulate')", "so it is never stored whole"),
]
WHEN_LOWERED = [
    ("b.compute_at(c, i)", "'P' reads it too, outside that loop"),
    ("b.compute_inline(); c.prefetch(B, i, 1)", "cannot prefetch 'B' in 'C': it is not stored"),
    ("s[P].compute_at(d, D.op.reduce_axis[0])", "it is also read after the reduction"),
    (
        f"[i := c.split(i, 1)[0] for _ in range({MAX_LOOP_DEPTH})]",
        f"the loops of 'C' nest more than {MAX_LOOP_DEPTH} deep",
    ),
]


def after(steps):
    A = te.placeholder((8, 8), name="A")
    B = te.compute((8, 8), lambda x, y: A[x, y] + 1, name="B")
    r, q, t = (te.reduce_axis((0, 8), name) for name in "rqt")
    C = te.compute((8, 8), lambda i, j: te.sum(B[i, r] * B[r, j], r), name="C")
    horner = te.comm_reducer(lambda a, b: 2 * a + b, lambda _: 0)
    P = te.compute((8,), lambda i: horner(B[i, q], q), name="P")
    D = te.compute((8,), lambda i: te.sum(C[i, t] * P[t], t) + P[i], name="D")
    s = schedules.create_schedule(D)
    scope = {"te": te, "schedules": schedules, "lower": schedules.lower, "s": s, "r": r, "q": q}
    scope |= {x.name: x for x in (*s.tensors, *B.op.axis, *C.op.axis)}
    scope |= {"b": s[B], "c": s[C], "d": s[D], "build": targets.build}
    exec(steps, scope)
    return SimpleNamespace(**scope)


def snapshot(s):
    return s.to_json(), [
        {name: repr(value) for name, value in vars(stage).items()} for stage in graph_of(s).stages
    ]


@pytest.mark.parametrize(("steps", "refused", "message"), AT_THE_CALL)
def test_a_refused_call_names_its_cause_and_changes_nothing(steps, refused, message):
    scope = after(steps)
    before = snapshot(scope.s)
    with pytest.raises(ScheduleError, match=re.escape(message)):
        exec(refused, vars(scope))
    assert snapshot(scope.s) == before


@pytest.mark.parametrize(("steps", "message"), WHEN_LOWERED)
def test_lowering_refuses_what_only_the_whole_schedule_shows(steps, message):
    scope = after(steps)
    with pytest.raises(ScheduleError, match=re.escape(message)):
        schedules.lower(scope.s, [scope.A, scope.D])


def test_rfactor_may_leave_a_producer_attached_where_it_is_not_read():
    scope = after("T = s.cache_read(B, 'local', C); s[T].compute_at(c, i)")
    s = scope.s
    partial = s.rfactor(scope.C, scope.r)
    with pytest.raises(ScheduleError, match=f"'{partial.name}' reads it too, outside that loop"):
        schedules.lower(s, [scope.A, scope.D])


@pytest.mark.parametrize(
    ("extent", "message"),
    [
        (te.var("n"), "its extent, n, is not a constant"),
        (10**6, "that makes 1,000,000 statements, and the limit is 8,192"),
    ],
)
def test_unrolling_without_end_is_refused(extent, message):
    B = te.compute((extent,), lambda i: i)
    s = schedules.create_schedule(B)
    s[B].unroll(B.op.axis[0])
    with pytest.raises(ScheduleError, match=message):
        schedules.lower(s, [B])
