"""NVIDIA's driver: finding it and its GPUs, and calling it.

pycuda finds the GPUs and holds their primary contexts, which PyTorch and CuPy use too. It can
neither launch on a stream that another library made, nor build a graph. It also keeps a stack of
contexts of its own, and aborts the process if a thread ends with one on it. So the work itself goes
straight to the functions of cuda.h, through ctypes.
"""

from __future__ import annotations

import ctypes
import functools
from types import SimpleNamespace
from typing import Any

from targets import host
from targets.errors import DeviceError, TargetError

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_OLDEST_DRIVER = 13000
_WITHOUT_A_GPU = "Without a GPU, use the target 'cuda -emulate', or compile with 'cuda -arch=sm_90'"

# A pointer, a handle, an address or a size; and an int, an enum or a byte.
_W, _I = ctypes.c_void_p, ctypes.c_int
# By the symbols that cuda.h gives them in CUDA 13.
PARAMETERS: dict[str, list[Any]] = {
    "cuCtxGetDevice": [_W],
    "cuCtxGetId": [_W, _W],
    "cuCtxPopCurrent_v2": [_W],
    "cuCtxPushCurrent_v2": [_W],
    "cuDeviceGetAttribute": [_W, _I, _I],
    "cuDevicePrimaryCtxGetState": [_I, _W, _W],
    "cuEventCreate": [_W, _I],
    "cuEventDestroy_v2": [_W],
    "cuEventElapsedTime_v2": [_W, _W, _W],
    "cuEventRecord": [_W, _W],
    "cuFuncSetAttribute": [_W, _I, _I],
    "cuGetErrorString": [_I, _W],
    "cuGraphAddEventRecordNode": [_W, _W, _W, _W, _W],
    "cuGraphAddKernelNode_v2": [_W, _W, _W, _W, _W],
    "cuGraphCreate": [_W, _I],
    "cuGraphDestroy": [_W],
    "cuGraphExecDestroy": [_W],
    "cuGraphExecKernelNodeSetParams_v2": [_W, _W, _W],
    "cuGraphInstantiateWithFlags": [_W, _W, _W],
    "cuGraphLaunch": [_W, _W],
    "cuGraphUpload": [_W, _W],
    "cuLaunchKernel": [_W, _I, _I, _I, _I, _I, _I, _I, _W, _W, _W],
    "cuMemAllocAsync": [_W, _W, _W],
    "cuMemAlloc_v2": [_W, _W],
    "cuMemFreeAsync": [_W, _W],
    "cuMemFree_v2": [_W],
    "cuMemcpyDtoDAsync_v2": [_W, _W, _W, _W],
    "cuMemcpyDtoHAsync_v2": [_W, _W, _W, _W],
    "cuMemcpyHtoDAsync_v2": [_W, _W, _W, _W],
    "cuMemcpyPeerAsync": [_W, _W, _W, _W, _W, _W],
    "cuMemsetD8Async": [_W, _I, _W, _W],
    "cuModuleGetFunction": [_W, _W, _W],
    "cuModuleLoadDataEx": [_W, _W, _I, _W, _W],
    "cuModuleUnload": [_W],
    "cuPointerGetAttribute": [_W, _I, _W],
    "cuStreamCreate": [_W, _I],
    "cuStreamDestroy_v2": [_W],
    "cuStreamIsCapturing": [_W, _W],
    "cuStreamSynchronize": [_W],
    "cuStreamWaitEvent": [_W, _W, _I],
    "cuThreadExchangeStreamCaptureMode": [_W],
}

# A place for the driver to write a word, which ctypes passes by its address.
Word = ctypes.c_uint64 * 1
# A number as a word to pass.
pointer = ctypes.c_void_p.from_param

# The same functions for the path of each call, once there is a driver. They give a status, and take
# arguments that already have their C types, since converting those takes longer than the call.
raw: Any = SimpleNamespace()
# These never wait for the GPU, so it would be a waste to let another thread have the GIL.
_QUERIES = {
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuPointerGetAttribute",
    "cuCtxGetId",
    "cuStreamIsCapturing",
}


def call(name: str, *arguments: Any) -> None:
    """Raises `DeviceError`, or `MemoryError`."""
    if status := attempt(name, *arguments):
        raise failure(status, name)


def attempt(name: str, *arguments: Any) -> int:
    """Gives the status, which is 0 for success."""
    return int(_function(name)(*arguments))


def result(name: str, *arguments: Any) -> int:
    """What a function leaves in its first parameter: a handle, or a number that is not negative."""
    call(name, word := Word(), *arguments)
    return int(word[0])


def failure(status: int, name: str) -> Exception:
    if status == _OUT_OF_MEMORY:
        return MemoryError(f"the GPU has run out of memory, in {name}")
    attempt("cuGetErrorString", status, ctypes.byref(text := ctypes.c_char_p()))
    cause = text.value.decode() if text.value else f"error {status}"
    return DeviceError(f"CUDA failed: {cause}, in {name}")


@functools.cache
def describe_gpu(ordinal: int) -> tuple[str, str]:
    """Its name and architecture."""
    count = (cuda := _pycuda()).Device.count()
    if ordinal >= count:
        raise TargetError(f"there is no CUDA GPU number {ordinal}; this machine has {count}")
    major, minor = (device := cuda.Device(ordinal)).compute_capability()
    return device.name(), f"sm_{major}{minor}"


def bus_address(ordinal: int) -> str:
    """Unlike its number, this is the same in every process."""
    return str(_pycuda().Device(ordinal).pci_bus_id())


@functools.cache
def primary_context(ordinal: int) -> Any:
    """pycuda's, which is kept for good."""
    cuda = _pycuda()
    try:
        return cuda.Device(ordinal).retain_primary_context()
    except cuda.Error as error:
        kind = MemoryError if isinstance(error, cuda.MemoryError) else DeviceError
        raise kind(f"CUDA failed to start on GPU {ordinal}: {error}") from None


@functools.cache
def _function(name: str) -> Any:
    function = _library()[name]
    function.argtypes = PARAMETERS[name]
    return function


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(host.CUDA_DRIVER)
    except OSError:
        raise TargetError(
            f"there is no NVIDIA driver ({host.CUDA_DRIVER}); install version 580 or later. "
            + _WITHOUT_A_GPU
        ) from None
    if status := library.cuInit(0):
        what = "finds no CUDA GPU" if status == _NO_DEVICE else f"does not start (error {status})"
        raise TargetError(f"the NVIDIA driver {what}. {_WITHOUT_A_GPU}")
    library.cuDriverGetVersion(ctypes.pointer(version := ctypes.c_int()))
    if version.value < _OLDEST_DRIVER:
        raise TargetError(
            f"the NVIDIA driver is for CUDA {version.value // 1000}, and the code for CUDA 13; "
            "install version 580 or later"
        )
    with_gil = ctypes.PyDLL(host.CUDA_DRIVER)
    vars(raw).update({x: (with_gil if x in _QUERIES else library)[x] for x in PARAMETERS})
    return library


@functools.cache
def _pycuda() -> Any:
    """It is imported only once it is clear that there is a GPU for it."""
    _library()
    try:
        import pycuda.driver
    except ImportError as error:
        raise TargetError(
            f"running on a GPU needs pycuda, which cannot be loaded ({error}). Install "
            "Tilewright's extra 'pycuda', which takes a compiler and CUDA's toolkit, or "
            "conda-forge's build, as in: conda install -c conda-forge pycuda"
        ) from None
    pycuda.driver.init()
    return pycuda.driver
