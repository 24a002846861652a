"""pycuda as people use it."""

import copy
import functools
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pycuda.driver
import pytest
from pycuda import gpuarray

from tests.helpers import assert_same, whole_numbers
from tests.mock_gpu import controls
from tests.mock_gpu.controls import OnGpu, counting, new_stream
from tests.targets.cuda import common
from tests.targets.cuda.common import FLIPPED, X

flip = functools.cache(common.flip)


@contextmanager
def own_context():
    """As `pycuda.autoinit` makes one."""
    context = pycuda.driver.Device(0).make_context()
    try:
        yield context
    finally:
        gc.collect()
        context.pop()
        context.detach()


def in_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_a_call_runs_in_the_context_of_its_arrays_with_no_copy_and_no_event():
    engine, reference = common.layers()
    values = whole_numbers(3, 4, 16)
    engine.run([values[0]])
    with own_context() as context:
        x = gpuarray.to_gpu(values[0])
        engine.run([x])
        for value in values:
            x.set(value)
            with counting("cuEventRecord", "cuMemcpyPeerAsync", "cuStreamSynchronize") as counts:
                [y] = engine.run([x])
            assert counts == [0, 0, 0] and controls.current_context() == context.handle
            assert_same(gpuarray.GPUArray.get(y), reference(value))
        assert_same(in_another_thread(lambda x=x: engine.run([x])[0].get()), reference(values[2]))
        del x, y


def test_arrays_of_two_contexts_are_copied_in_order():
    with own_context():
        theirs = gpuarray.to_gpu(X)
        assert_same(flip()(theirs, OnGpu(0 * X, new_stream())).get(), FLIPPED)
        assert_same(flip()(OnGpu(X + 1, new_stream()), theirs).get(), FLIPPED + 1)
        del theirs


def test_a_context_may_be_destroyed_and_its_handle_be_that_of_the_next():
    kernel, handles, results = common.flip(), set(), []
    for n in range(3):
        with own_context() as context:
            handles.add(context.handle)
            results.append(kernel(gpuarray.to_gpu(X + n)))
            assert_same(results[-1].get(), FLIPPED + n)
    assert len(handles) == 1 and len(kernel._executables) == 1


def test_a_result_is_read_in_a_thread_with_no_context():
    y = flip()(OnGpu(X, new_stream()))
    assert isinstance(y, gpuarray.GPUArray) and controls.current_context() is None
    assert_same(y.get(), FLIPPED)
    assert_same(in_another_thread(lambda: y.reshape(3, 100)[1].T.get()), FLIPPED[100:200])
    assert repr(y) == repr(FLIPPED)
    assert_same(flip()(y[4:]).get(), X[:296] + 2)
    y.set(X)
    assert_same(y.get(np.empty_like(X)), X)


def test_a_result_is_freed_once_however_it_is_copied():
    with own_context():
        y = flip()(gpuarray.to_gpu(X))
        copies = [copy.copy(y), copy.deepcopy(y), pickle.loads(pickle.dumps(y)), y.copy()]
        del y
        flip()(gpuarray.to_gpu(0 * X))
        assert all(np.array_equal(x.get(), FLIPPED) for x in copies)
        del copies


SCRIPT = """
import threading, time
{start}
from pycuda import gpuarray
from tests.mock_gpu.controls import OnGpu, cuda, settings
from tests.targets.cuda.common import X, flip

kernel, running = flip(), threading.Barrier(5)
print(kernel(a := {array}(X)).get()[-1] - X[0])
has_primary = cuda.mock_count(b"cuDevicePrimaryCtxRetain") > 0
print(*(x.is_primary for x in kernel._executables), has_primary)
settings.executes = 0
large = kernel({array}(X.repeat(3000)))

def forever(work):
    work()
    running.wait()
    while True:
        work()

calls = lambda: kernel(X), lambda: kernel(a), lambda: kernel.benchmark(X, seconds=0), large.get
for work in calls:
    threading.Thread(target=forever, args=[work], daemon=True).start()
running.wait()
time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("start", "array", "is_primary"),
    [("", "OnGpu", True), ("import pycuda.autoinit", "gpuarray.to_gpu", False)],
)
def test_a_script_ends_cleanly_while_daemon_threads_are_in_calls(start, array, is_primary):
    command = [sys.executable, "-c", SCRIPT.format(start=start, array=array)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (
        0,
        f"1.0\n{is_primary} {is_primary}\n",
        "",
    )
