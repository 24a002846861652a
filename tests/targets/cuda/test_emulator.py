"""The emulator finds the faults that it is there for, when they are planted in right code."""

import numpy as np
import pytest

import targets
from targets.cuda import emulation
from tests.helpers import assert_same, whole_numbers
from tests.targets.cuda.common import (
    EMULATED,
    refilled_in_a_loop,
    reversed_through_shared,
    tiled_matmul,
)

BARRIER = "__syncthreads();"


@pytest.fixture
def run_edited(monkeypatch):
    """Run a schedule with the n-th occurrence of some text in its code replaced."""

    def run(scheduled, options, old, new, n=0):
        def edited(source, *others):
            parts = source.split(old)
            assert len(parts) > n + 1, source
            return compile_source(
                old.join(parts[: n + 1]) + new + old.join(parts[n + 1 :]), *others
            )

        monkeypatch.setattr(emulation, "compile_source", edited)
        s, args = scheduled
        kernel = targets.build(s, args, f"{EMULATED} {options}")
        return kernel(*(whole_numbers(*x.shape) for x in args[:-1]))

    compile_source = emulation.compile_source
    return run


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("double_buffer", [False, True])
def test_a_right_kernel_is_clean(sanitizer, double_buffer):
    s, args = tiled_matmul(70, 72, 20, double_buffer)
    a, b = (whole_numbers(*x.shape) for x in args[:2])
    assert_same(targets.build(s, args, f"{EMULATED} -sanitize={sanitizer}")(a, b), a @ b)


@pytest.mark.parametrize("n", [0, 1])
def test_without_either_barrier_there_is_a_race_and_a_wrong_answer(n, run_edited):
    with pytest.raises(targets.DeviceError, match=r"(?s)data race.*kernel\.cpp:\d+"):
        run_edited(refilled_in_a_loop(), "-sanitize=thread", BARRIER, "", n)
    got = run_edited(refilled_in_a_loop(), "", BARRIER, "", n)
    assert not np.array_equal(got, whole_numbers(5, 64).sum(axis=0)[::-1])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("B[32 * bx + tx]", "B[31 * bx + tx]", "byte 124 of a buffer is written, and another"),
        (BARRIER, f"{BARRIER} if (bx && !tx) B[63] = B[0];", "is read, and another block has writ"),
        (
            BARRIER,
            f"{BARRIER} if (!bx && !tx) B[0] = B[40];",
            "written, and another block has read",
        ),
    ],
)
def test_a_race_between_blocks_is_reported(old, new, words, run_edited):
    with pytest.raises(targets.DeviceError, match=rf"between blocks at kernel\.cpp:\d+.*{words}"):
        run_edited(reversed_through_shared(threads=32), "-sanitize=thread", old, new)


def test_a_fetch_that_is_not_waited_for_leaves_poison(run_edited):
    got = run_edited(tiled_matmul(64, 64, 16, True), "", "tw::finish_fetches();", "")
    assert np.isnan(got).all()


@pytest.mark.parametrize(
    ("old", "new", "n"),
    [("finish_groups<1>", "finish_groups<2>", 0), ("tw::commit_fetches();", "", 2)],
)
def test_a_pipeline_that_miscounts_its_groups_reads_poison(old, new, n, run_edited):
    assert np.isfinite(run_edited(tiled_matmul(64, 64, 40, 2), "", old, old, n)).all()
    assert np.isnan(run_edited(tiled_matmul(64, 64, 40, 2), "", old, new, n)).all()


def test_a_pipeline_without_its_barrier_has_a_race(run_edited):
    with pytest.raises(targets.DeviceError, match="race"):
        run_edited(tiled_matmul(64, 64, 40, 2), "-sanitize=thread", BARRIER, "")


def test_a_barrier_that_some_threads_miss_is_reported(run_edited):
    with pytest.raises(targets.DeviceError, match="only 48 of 64 threads reach the barrier"):
        run_edited(reversed_through_shared(), "", BARRIER, f"if (tx < 48) {BARRIER}")


def test_a_shuffle_that_some_lanes_miss_is_reported(run_edited):
    with pytest.raises(targets.DeviceError, match="only 5 lanes of a warp reach a shuffle"):
        run_edited(reversed_through_shared(), "", BARRIER, "if (tx < 5) tw::shuffle(tx, 1);")


@pytest.mark.parametrize("n", [0, 1])
def test_a_missing_guard_is_an_overflow(n, run_edited):
    with pytest.raises(targets.DeviceError, match=r"buffer-overflow|index (48|-1) out of bounds"):
        run_edited(reversed_through_shared(), "-sanitize=address", "tx < 48", "tx < 49", n)


def test_a_misaligned_vector_is_reported(run_edited):
    with pytest.raises(targets.DeviceError, match="an access of 16 bytes is misaligned"):
        run_edited(tiled_matmul(64, 64, 16), "", "&A[", "&A[1 + ")


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no such compiler")
    with pytest.raises(targets.TargetError, match=r"needs a C\+\+ compiler.*'no'.*Install g\+\+"):
        targets.build(*reversed_through_shared(), EMULATED)
