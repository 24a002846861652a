"""Arguments, streams and memory."""

import functools
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import schedules
import targets
import te
from targets.cuda import driver
from targets.cuda.context import primary
from tests.helpers import assert_same, build, whole_numbers
from tests.mock_gpu import controls
from tests.mock_gpu.__main__ import cuda_header
from tests.mock_gpu.controls import OnGpu, counting, new_stream, settings
from tests.targets.cuda import common
from tests.targets.cuda.common import FLIPPED, X
from tests.targets.cuda.test_schedules import whole_row_in_shared

flip = functools.cache(common.flip)
COSTLY = "cuEventCreate", "cuEventRecord", "cuStreamSynchronize", "cuMemAlloc_v2", "cuMemFree_v2"


def allocated():
    gc.collect()
    primary(0).free_spare_memory()
    return controls.cuda.mock_allocated()


def test_each_function_has_the_symbol_and_the_parameters_of_the_header():
    header = cuda_header().read_text()
    for symbol, ours in driver.PARAMETERS.items():
        name = symbol.partition("_")[0].removesuffix("WithFlags")
        renamed = re.search(rf"#define {name} +(?:__CUDA_API_\w+\()?(\w+)", header)
        assert symbol == (renamed[1] if renamed else name)
        declared = re.search(rf"CUresult CUDAAPI {name}\((.*?)\);", header, re.S)[1].split(",")
        narrow = r"\s*(unsigned int|unsigned char|int|CUresult|CUdevice|CU\w+_attribute) +\w+\s*"
        assert [x is driver._I for x in ours] == [bool(re.fullmatch(narrow, x)) for x in declared]


def test_numpy_arrays_are_copied_there_and_back():
    kernel, out = flip(), np.zeros(300, "float32")
    assert_same(kernel(X), FLIPPED)
    assert kernel(X[::-1], out) is out and np.array_equal(out, X + 1)
    assert kernel(X[:0]).shape == (0,)


@pytest.mark.parametrize("stream", [lambda: None, lambda: controls.PER_THREAD, new_stream])
def test_a_call_only_launches_and_does_so_on_the_stream_of_its_arrays(stream):
    a, c = OnGpu(0 * X, stream := stream()), OnGpu(0 * X, stream)
    (kernel := flip())(a, c)
    a.set(X)
    with counting("cuLaunchKernel", "bytes transferred", *COSTLY) as counts:
        assert kernel(a, c) is c
    assert counts == [2, 0, 0, 0, 0, 0, 0]
    assert_same(c.get(), FLIPPED)


@pytest.mark.parametrize("streams", [(0, 1), (1, 0), (1, 2)])
def test_arrays_of_two_streams_are_ordered_on_the_gpu(streams):
    (kernel := flip())(X)
    first, second = ([None, new_stream(), new_stream()][n] for n in streams)
    for _ in range(2):
        a, c = OnGpu(X, first), OnGpu(0 * X, second)
        kernel(a, c)
        a.set(0 * X)  # which must not overtake the call
        assert controls.is_busy(first or second), "the call has waited for the GPU"
        a.get()
        assert_same(c.get(), FLIPPED)


def test_calls_on_two_streams_have_intermediates_of_their_own():
    kernel, arenas = common.flip(), set()
    for stream in (new_stream(), new_stream()):
        a, c = OnGpu(X, stream), OnGpu(X, stream)
        with counting("cuEventRecord") as counts:
            kernel(a, c)
        assert counts == [0]
        arenas.add(int(kernel._lanes[primary(0), stream]._arena))
        assert_same(c.get(), FLIPPED)
    assert len(arenas) == 2


def test_other_sizes_do_not_make_a_call_wait():
    stream, kernel = new_stream(), flip()
    pairs = [(OnGpu(X[:n], stream), OnGpu(X[:n], stream)) for n in (300, 7, 120, 0, 7)]
    kernel(*pairs[0])
    with counting(*COSTLY) as counts:
        results = [kernel(*pair) for pair in pairs]
    assert not any(counts)
    for c in results:
        assert_same(c.get(), X[: len(c.like)][::-1] + 1)


def test_arrays_on_the_gpu_may_be_unaligned_or_both_input_and_output():
    A = te.placeholder((300,), name="A")
    kernel = build([A], te.compute((300,), lambda i: A[299 - i] + 1), target="cuda", lanes=4)
    assert_same(kernel(OnGpu(X), OnGpu(X)).get(), FLIPPED)
    assert_same(kernel(OnGpu(X, offset=4), OnGpu(X, offset=8)).get(), FLIPPED)
    assert_same(kernel(OnGpu(X, offset=4)).get(), FLIPPED)
    assert_same(kernel(both := OnGpu(X), both).get(), FLIPPED)
    assert_same(kernel(X, OnGpu(X)).get(), FLIPPED)
    assert_same(kernel(OnGpu(X), 0 * X), FLIPPED)
    for shift in (16, -16):  # the output starts within the input, and the other way round
        whole = OnGpu(np.concatenate([X[:4], X, X[:4]]))
        a, c = (OnGpu(X, data=(whole.address + 16 + n, False)) for n in (0, shift))
        kernel(a, c)
        assert_same(whole.get()[4 + shift // 4 :][:300], FLIPPED)


def test_outputs_may_come_first_and_must_not_overlap():
    A = te.placeholder((300,), name="A")
    B, C = te.compute((300,), lambda i: A[i] + 1, "B"), te.compute((300,), lambda i: -A[i], "C")
    kernel, a = targets.build(schedules.create_schedule([B, C]), [B, A, C], "cuda"), OnGpu(X)
    for _ in range(2):
        for b, c in (kernel(a), kernel(OnGpu(X), a, OnGpu(X))):
            assert np.array_equal(b.get(), X + 1) and np.array_equal(c.get(), -X)
    with pytest.raises(te.ArgumentError, match="outputs 'B' and 'C' overlap"):
        kernel(both := OnGpu(X), a, both)


@pytest.mark.parametrize(
    ("position", "options", "message"),
    [
        (0, {"typestr": "<f8"}, "'A' is float64, expected float32"),
        (0, {"typestr": ">f4"}, "'A' is >f4, expected float32"),
        (0, {"strides": (8,)}, "'A' is on the GPU and strided"),
        (0, {"device": 1}, "'A' is on another GPU"),
        (1, {"data": (1 << 20, False)}, "'C' has an address that is not in a GPU's memory"),
        (1, {"shape": (299,)}, r"'C' has shape \(299,\), expected \(300,\)"),
        (1, {"data": (1 << 20, True)}, "'C' is read-only"),
        (1, {"data": None}, "'C' cannot be read as an array on the GPU"),
    ],
)
def test_an_unsuitable_array_is_refused_also_after_a_good_call(position, options, message):
    flip()(OnGpu(X), OnGpu(X))
    arrays = [OnGpu(X, **(options if n == position else {})) for n in range(2)]
    with pytest.raises(te.ArgumentError, match=message):
        flip()(*arrays)


def test_another_gpu_is_chosen_by_the_target():
    kernel = flip("cuda -device=1")
    assert_same(kernel(OnGpu(X, device=1)).get(), FLIPPED)
    assert_same(kernel(X), FLIPPED)
    with pytest.raises(te.ArgumentError, match="'A' is on another GPU"):
        kernel(OnGpu(X))


def test_large_shared_memory_is_asked_for():
    a = whole_numbers(2, 15000)
    assert_same(targets.build(*whole_row_in_shared(15000), "cuda")(a), a.sum(axis=1))


def test_a_failed_check_is_raised_by_its_own_call_alone():
    kernel, a = common.gather(), OnGpu(X)
    good, bad = OnGpu(np.int32([5, 0])), OnGpu(np.int32([5, 300]))
    for _ in range(2):
        assert_same(kernel(a, good).get(), X[[5, 0]])
        with pytest.raises(te.OutOfBoundsError, match="'A'"):
            kernel(a, bad)


def test_any_thread_may_call_a_kernel_or_drop_it_and_its_memory_is_freed():
    before, kernels = allocated(), [common.flip()]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda n: kernels[0](X[:n]), range(1, 7)))
        assert all(np.array_equal(y, X[: len(y)][::-1] + 1) for y in results)
        assert allocated() > before
        threads.submit(lambda: (kernels.clear(), gc.collect())).result()
    assert allocated() == before


def test_threads_that_share_a_stream_take_turns():
    kernel, barrier = flip(), threading.Barrier(4)

    def work(n):
        a = OnGpu(X + n)
        barrier.wait()
        return [kernel(a) for _ in range(4)]

    with ThreadPoolExecutor(4) as threads:
        for n, results in enumerate(threads.map(work, range(4))):
            assert all(np.array_equal(y.get(), FLIPPED + n) for y in results)


def test_the_memory_of_results_is_used_again_and_is_given_up_when_there_is_no_other():
    kernel, a = flip(), OnGpu(X)
    kept = kernel(a)
    kernel(a)
    with counting(*COSTLY) as counts:
        for _ in range(3):
            assert int(kernel(a).gpudata) != int(kept.gpudata)
    assert not any(counts)
    short = OnGpu(X[:299])
    settings.capacity = controls.cuda.mock_allocated()
    assert_same(kernel(short).get(), FLIPPED[1:])


def test_the_drivers_errors_become_ours():
    kernel, settings.capacity = common.flip(), allocated() + 1000
    with pytest.raises(MemoryError, match="the GPU has run out of memory"):
        kernel(X)
    settings.capacity = 1 << 30
    assert_same(kernel(X), FLIPPED)
    settings.fault = 700
    with pytest.raises(targets.DeviceError, match="CUDA failed: an illegal memory access"):
        kernel(X)
