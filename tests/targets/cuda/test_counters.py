"""The emulator's counts are those that follow, by hand, from the addresses of small kernels."""

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from targets.target import parse_target
from tests.targets.cuda.common import EMULATED, bind, tiled_matmul

N = 256


def spread(*outputs, threads=64, vector=1):
    """A thread for each element of each output, or for each vector of them."""
    s = schedules.create_schedule(list(outputs))
    for x in outputs:
        runs, lanes = s[x].split(s[x].fuse(*x.op.axis), vector)
        s[x].vectorize(lanes)
        bind(s[x], **dict(zip(("bx", "tx"), s[x].split(runs, threads), strict=True)))
    return s


def counts_of(s, args, *arrays, **options):
    launches = targets.build(s, args, "cuda -arch=sm_90").count_accesses(*arrays, **options)
    return {x.name.split("_kernel")[0]: x.counts for x in launches}


def test_sectors_and_lines_follow_the_addresses_of_a_warp():
    X, H = te.placeholder((64 * N,)), te.placeholder((N,), "float16")
    # For one request: lines, sectors, bytes used.
    wanted = {
        te.compute((N,), lambda i: X[i], "adjoining"): (1, 4, 128),
        te.compute((N,), lambda i: X[i + 1], "shifted"): (2, 5, 128),
        te.compute((N,), lambda i: X[2 * i], "alternate"): (2, 8, 128),
        te.compute((N,), lambda i: X[64 * i], "apart"): (32, 32, 128),
        te.compute((N,), lambda i: X[7], "broadcast"): (1, 1, 32),
        te.compute((N,), lambda i: H[i], "halves"): (1, 2, 64),
    }
    found = counts_of(spread(*wanted), [X, H, *wanted])
    for x, each in wanted.items():
        loads = found[x.name].loads
        assert loads[:4] == tuple(N // 32 * n for n in (1, *each)), x.name
    assert found["apart"].stores[:4] == (8, 8, 32, 4 * N)
    assert found["apart"].sector_use == 2 * 128 / (36 * 32)
    assert found["shifted"].loads.distinct_sectors == 4 * 9
    assert found["broadcast"].loads.distinct_bytes == 4 * 4


def test_a_vector_is_one_request():
    X = te.placeholder((N,))
    Y = te.compute((N,), lambda i: X[i] * 2, "Y")
    counts = counts_of(spread(Y, vector=4), [X, Y])["Y"]
    assert counts.loads == counts.stores == (2, 8, 32, 4 * N, 32, 4 * N)


def test_lanes_that_skip_some_terms_stay_in_step_with_the_others():
    X, k = te.placeholder((64, 64)), te.reduce_axis((0, 64))
    Y = te.compute((64,), lambda i: te.sum(X[k, i], axis=k, where=(i + k) % 2 == 0), "Y")
    counts = counts_of(spread(Y), [X, Y])["Y"]
    assert counts.loads[:4] == (128, 128, 512, 64 * 64 * 2)


def test_a_row_for_each_thread_uses_its_sectors_only_through_l1():
    X, k = te.placeholder((64, 2000)), te.reduce_axis((0, 2000))
    Y = te.compute((64,), lambda i: te.max(X[i, k], axis=k), "Y")
    counts = counts_of(spread(Y), [X, Y])["Y"]
    assert counts.loads.sectors == 64 * 2000 and counts.sector_use < 0.13
    assert counts.block_sector_use == 1


@pytest.mark.parametrize(("padding", "conflicts"), [(0, 31), (1, 0), (4, 3)])
def test_the_column_of_a_shared_tile_conflicts_unless_its_rows_are_padded(padding, conflicts):
    X = te.placeholder((32, 32))
    Y = te.compute((32, 32), lambda i, j: X[j, i], "Y")
    s = schedules.create_schedule(Y)
    S = s.cache_read(X, "shared", [Y])
    s[S].compute_at(s[Y], s[Y].split(Y.op.axis[0], nparts=1)[0])
    s[S].storage_align(S.op.axis[0], 32, padding)
    bind(s[Y], tx=Y.op.axis[1])
    bind(s[S], tx=S.op.axis[1])
    counts = counts_of(s, [X, Y])["Y"]
    assert (counts.shared_requests, counts.bank_conflicts) == (64, 32 * conflicts)
    assert counts.shared_wavefronts == 64 + 32 * conflicts and counts.sector_use == 1


def test_idle_threads_and_lanes_are_not_active():
    X = te.placeholder((70,))
    Y = te.compute((70,), lambda i: X[i], "Y")
    counts = counts_of(spread(Y), [X, Y])["Y"]
    assert counts.active_threads == 70 and counts.active_lanes == pytest.approx(70 / 3)


def test_a_sample_of_a_large_launch_is_scaled_up():
    s, args = tiled_matmul(8192, 8192, 1024, double_buffer=True)
    counts = counts_of(s, args)["C"]
    assert counts.sampled < 1e-3 and counts.active_threads == 128 * 128 * 64
    assert counts.loads.used_bytes == 2 * 128 * 8192 * 1024 * 4
    assert counts.stores.used_bytes == 8192 * 8192 * 4


def test_a_gather_is_counted_on_the_arrays_that_are_given():
    n = te.var("n")
    X, Places = te.placeholder((64 * N,)), te.placeholder((n,), "int32")
    Y = te.compute((n,), lambda i: X[Places[i]], "Y")
    kernel, x = targets.build(spread(Y), [X, Places, Y], EMULATED), np.ones(64 * N, "float32")
    assert kernel.launches[0].counts is None
    for step, sectors in [(1, 4), (64, 32)]:
        [launch] = kernel.count_accesses(x, step * np.arange(N, dtype="int32"), sample=False)
        assert launch.counts.loads.sectors == 8 * (4 + sectors) and launch.counts.sampled == 1
    with pytest.raises(te.ArgumentError, match="counting takes its inputs"):
        kernel.count_accesses()
    with pytest.raises(te.ArgumentError, match="float32"):
        kernel.count_accesses(x.astype("float64"), np.zeros(3, "int32"))


def test_the_steps_of_a_scan_add_up():
    X = te.placeholder((50, 64))
    Y = te.ops.cumsum(X, axis=0)
    kernel = targets.build(schedules.create_schedule(Y), [X, Y], EMULATED)
    step = max((x.counts for x in kernel.launches), key=lambda x: x.launches)
    assert (step.launches, step.stores.used_bytes) == (50, 50 * 64 * 4) and step.sampled < 0.1


def test_an_emulated_kernels_launches_have_its_counts_and_what_ptxas_says():
    X = te.placeholder((40, 300))
    args = [X, te.ops.softmax(X)]
    [emulated], [compiled] = (tuner.build(args, x).launches for x in (EMULATED, "cuda -arch=sm_80"))
    assert emulated == compiled and 0 < emulated.occupancy == compiled.occupancy <= 1
    assert emulated.as_data()["counts"]["stores"]["used_bytes"] == 40 * 300 * 4


# As NVIDIA's cuda_occupancy.h, of CUDA 13.0, gives them.
@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared_bytes", "blocks"),
    [
        ("sm_80", 256, 32, 0, 8),
        ("sm_80", 256, 33, 0, 6),
        ("sm_80", 32, 16, 0, 32),
        ("sm_90", 96, 168, 0, 4),
        ("sm_90", 128, 32, 57344, 4),
        ("sm_90", 128, 32, 57345, 3),
        ("sm_86", 1024, 32, 0, 1),
        ("sm_75", 64, 32, 16384, 4),
    ],
)
def test_resident_blocks(arch, threads, registers, shared_bytes, blocks):
    gpu = parse_target(f"cuda -arch={arch}")
    assert gpu.resident_blocks(threads, registers, shared_bytes) == blocks
