"""The mock's settings and logs, and what another library would do with the driver."""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

import numpy as np

cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)
cuda.mock_refusals.restype = cuda.mock_launches.restype = ctypes.c_char_p
cuda.mock_count.restype = cuda.mock_allocated.restype = cuda.mock_pending.restype = ctypes.c_long

PER_THREAD = 2


class Settings(ctypes.Structure):
    _fields_ = (
        ("launch_ms", ctypes.c_double),
        ("block_ms", ctypes.c_double),
        ("capacity", c_size_t),
        ("executes", ctypes.c_int),
        ("is_idle", ctypes.c_int),
        ("fault", ctypes.c_int),
    )


settings = Settings.in_dll(cuda, "mock_settings")


def refusals():
    """Since the last look."""
    return cuda.mock_refusals().decode().splitlines()


def launches():
    """The names of the kernels that have run since the last look."""
    return cuda.mock_launches().decode().split()


@contextmanager
def counting(*names):
    """Gives a list, which afterwards has how often each function was called meanwhile."""
    counts = [cuda.mock_count(x.encode()) for x in names]
    yield counts
    counts[:] = [cuda.mock_count(x.encode()) - n for x, n in zip(names, counts, strict=True)]


def call(name, *arguments):
    """Numbers are passed as words."""
    status = cuda[name](*(c_void_p(x) if isinstance(x, int) else x for x in arguments))
    assert not status, f"{name} gave {status}: {refusals()}"


def result(name, *arguments):
    call(name, byref(word := c_void_p()), *arguments)
    return word.value


def current_context():
    return result("cuCtxGetCurrent")


@contextmanager
def primary(device=0):
    call("cuCtxPushCurrent_v2", result("cuDevicePrimaryCtxRetain", device))
    try:
        yield
    finally:
        result("cuCtxPopCurrent_v2")


def new_stream():
    """One that is not in turn with the default stream, like PyTorch's and CuPy's."""
    with primary():
        return result("cuStreamCreate", 1)


def is_busy(stream):
    return cuda.mock_pending(c_void_p(stream)) > 0


def synchronize(stream):
    with primary():
        call("cuStreamSynchronize", stream)


class Capture:
    """As `torch.cuda.graph` does it, in the mode that forbids most."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        with primary():
            call("cuStreamBeginCapture_v2", self.stream, 0)
        return self

    def __exit__(self, *_):
        with primary():
            call("cuStreamEndCapture", self.stream, byref(graph := c_void_p()))
            self.executable = result("cuGraphInstantiateWithFlags", graph, 0)

    def replay(self, stream=None):
        with primary():
            call("cuGraphLaunch", self.executable, stream or self.stream)


class OnGpu:
    """Another library's array. Its values arrive, and are read back, on that library's stream."""

    def __init__(self, array, stream=None, offset=0, device=0, **interface):
        self.like, self.stream, self.device = array, stream, device
        with primary(device):
            self.address = result("cuMemAlloc_v2", array.nbytes + offset + 1) + offset
        self.set(array)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.address if array.size else 0, False),
            "stream": stream,
        } | interface

    def set(self, array):
        array = np.array(array, self.like.dtype, order="C")
        with primary(self.device):
            call("cuMemcpyHtoDAsync_v2", self.address, array.ctypes.data, array.nbytes, self.stream)

    def get(self):
        array = np.empty(self.like.shape, self.like.dtype)
        with primary(self.device):
            call("cuMemcpyDtoHAsync_v2", array.ctypes.data, self.address, array.nbytes, self.stream)
            call("cuStreamSynchronize", self.stream)
        return array
