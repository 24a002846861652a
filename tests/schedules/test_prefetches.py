"""Which lines a schedule prefetches, and when."""

import schedules
import te
from schedules.lower import ir

LINE = 16  # float32s


def bursts(s, args, sizes=None):
    """The lines that are asked for between one store and the next."""
    found = [[]]

    def run(stmt, values):
        if isinstance(stmt, ir.For):
            for n in range(stmt.start.at(values), stmt.stop.at(values)):
                run(stmt.body, values | {stmt.var: n})
        elif isinstance(stmt, ir.Prefetch):
            found[-1].append(stmt.element.indices[0].at(values) // LINE)
        elif isinstance(stmt, ir.Assign) and found[-1]:
            found.append([])
        else:
            for child in ir.children(stmt):
                run(child, values)

    run(schedules.lower(s, args, until="spread_prefetches").body, sizes or {})
    return found


def test_a_strip_that_wraps_around_prefetches_its_own_elements_and_not_whole_rows():
    x = te.placeholder((3, 100, LINE), name="x")
    y = te.compute(x.shape, lambda i, j, c: x[i, j, c] + 1, name="y")
    s = schedules.create_schedule(y)
    strip, _ = s[y].split(s[y].fuse(*y.op.axis[:2]), 30)
    s[y].prefetch(x, strip, 1)
    assert [line for burst in bursts(s, [x, y]) for line in burst] == list(range(30, 330))


def test_the_next_panel_is_asked_for_evenly_over_the_steps_that_read_this_one():
    a, b = te.placeholder((4, 40), name="a"), te.placeholder((3, 40, 4 * LINE), name="b")
    k = te.reduce_axis((0, 40))
    c = te.compute((3, 4, 4 * LINE), lambda p, i, j: te.sum(a[i, k] * b[p, k, j], axis=k))
    s, (p, i, j) = schedules.create_schedule(c), c.op.axis
    s[c].reorder(p, i, k, j)
    s[c].vectorize(j)
    s[c].prefetch(b, p, 1)
    assert bursts(s, [a, b, c]) == [*([line] for line in range(160, 640)), []]


def test_the_lines_of_a_short_row_are_asked_for_together_if_finding_it_takes_divisions():
    x = te.placeholder((2, 10, 8 * LINE), name="x")
    y = te.compute((2, 10, 3 * LINE), lambda p, i, j: x[p, i, j] + 1, name="y")
    s = schedules.create_schedule(y)
    s[y].prefetch(x, y.op.axis[0], 1)
    assert bursts(s, [x, y]) == [*([n, n + 1, n + 2] for n in range(80, 240, 8)), []]


def test_pixels_that_share_a_line_share_a_prefetch():
    x = te.placeholder((2, 64, 4), name="x")
    y = te.compute(x.shape, lambda i, j, c: x[i, j, c] + 1, name="y")
    s = schedules.create_schedule(y)
    s[y].prefetch(x, y.op.axis[0], 1)
    assert [line for burst in bursts(s, [x, y]) for line in burst] == list(range(16, 48))


def test_reads_that_wrap_around_do_not_prefetch_the_whole_tensor():
    A = te.placeholder((512, 512), name="A")

    def prefetches(formula):
        B = te.compute((500, 500), formula, name="B")
        s = schedules.create_schedule(B)
        _, tile, _, _ = s[B].tile(*B.op.axis, 4, 16)
        s[B].prefetch(A, tile, 1)
        return "prefetch" in str(schedules.lower(s, [A, B]))

    assert prefetches(lambda i, j: A[i + 1, j] + A[i, j + 1])
    assert not prefetches(lambda i, j: A[(i - 1) % 512, j] + A[i, (j - 1) % 512])


def test_a_panel_is_asked_for_within_the_first_tiles_of_a_symbolic_number():
    batch, rows, k = te.var("batch"), te.var("rows"), te.reduce_axis((0, 96))
    a, b = te.placeholder((batch, rows, 96), name="a"), te.placeholder((2, 96, LINE), name="b")
    c = te.compute((2, batch, rows, LINE), lambda p, n, i, j: te.sum(a[n, i, k] * b[p, k, j], k))
    s, (p, n, i, j) = schedules.create_schedule(c), c.op.axis
    tiles, i = s[c].split(i, 12)
    s[c].reorder(p, n, tiles, k, i, j)
    s[c].unroll(i)
    s[c].vectorize(j)
    s[c].prefetch(b, p, 1)
    found = bursts(s, [a, b, c], {batch.var: 1, rows.var: 48})
    assert {line for burst in found for line in burst} >= set(range(96, 192))
    assert max(map(len, found)) == 1


def test_a_long_reduction_asks_for_no_more_short_rows_than_there_are():
    x, k = te.placeholder((2, 6, 64 * LINE), name="x"), te.reduce_axis((0, 96))
    w = te.placeholder((96,), name="w")
    y = te.compute((2, 6, 4 * LINE), lambda p, i, j: te.sum(x[p, i, j] * w[k], axis=k))
    s, (p, i, j) = schedules.create_schedule(y), y.op.axis
    s[y].reorder(p, k, i, j)
    s[y].unroll(i)
    s[y].vectorize(j)
    s[y].prefetch(x, p, 1)
    rows = [list(range(n, n + 4)) for n in range(6 * 64, 18 * 64, 64)]
    assert bursts(s, [x, w, y]) == [*rows, []]


def test_a_strip_that_is_split_again_prefetches_just_the_next_strip():
    x = te.placeholder((5, 7, LINE), name="x")
    y = te.compute(x.shape, lambda i, j, c: x[i, j, c] + 1, name="y")
    s = schedules.create_schedule(y)
    strip, within = s[y].split(s[y].fuse(*y.op.axis[:2]), 12)
    s[y].split(within, 4)
    s[y].prefetch(x, strip, 1)
    assert [line for burst in bursts(s, [x, y]) for line in burst] == list(range(12, 48))
