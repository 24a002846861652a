"""What is said when something is missing; and other libraries' arrays on a real GPU.

What is asked of the driver is tested in tests/mock_gpu.
"""

import ctypes
import re
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest

import targets
import te
import tuner
from targets.cuda import driver, nvrtc
from tests.helpers import assert_same, whole_numbers
from tests.targets.cuda.common import FLIPPED, X, flip, layers
from tuner.cli import main


class Libcuda(defaultdict):
    def __init__(self, status=0, version=13000):
        super().__init__(lambda: None)
        self.cuInit = lambda _: status
        self.cuDriverGetVersion = lambda place: place.__setitem__(0, version)


def set_libcuda(patch, load):
    patch.setattr(driver, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load, "PyDLL": load}))


@pytest.fixture
def fake(monkeypatch):
    """A machine that seems to have a GPU of sm_90, as long as nothing runs on it."""
    device = SimpleNamespace(name=lambda: "Fake", compute_capability=lambda: (9, 0))
    devices = type("Device", (), {"__new__": lambda *_: device, "count": lambda: 1})
    module = SimpleNamespace(init=lambda: None, Device=devices)
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=module))
    monkeypatch.setitem(sys.modules, "pycuda.driver", module)
    monkeypatch.setattr(driver, "raw", SimpleNamespace())
    set_libcuda(monkeypatch, lambda _: Libcuda())
    found = driver._library, driver._pycuda, driver.describe_gpu
    yield [function.cache_clear() for function in found]
    for function in found:
        function.cache_clear()


def test_the_emulator_refuses_an_array_on_a_gpu():
    interface = {"shape": X.shape, "typestr": "<f4", "data": (1 << 20, False)}
    (kernel := flip("cuda -emulate"))(X)
    with pytest.raises(te.ArgumentError, match="'A' is on a GPU, and the emulator takes"):
        kernel(SimpleNamespace(__cuda_array_interface__=interface))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cuda -arch=sm_80", "code for sm_80 cannot run on this Fake, which is sm_90"),
        ("cuda -device=1", "no CUDA GPU number 1; this machine has 1"),
        ("cuda -arch=sm_35", "'sm_35' is not supported; the architectures are sm_75"),
        ("cuda -sanitize=thread", "-sanitize goes with -emulate"),
        ("cuda -device=first", "-device must be the number of a GPU"),
        ("cuda -emulate=1", "'-emulate=1' is not one of -arch=..."),
    ],
)
def test_a_target_that_does_not_fit_says_why(target, message, fake):
    with pytest.raises(targets.TargetError, match=re.escape(message)):
        flip(target)(X)


def without_driver(patch):
    set_libcuda(patch, lambda name: ctypes.CDLL(f"/nowhere/{name}"))


def without_gpu(patch):
    set_libcuda(patch, lambda _: Libcuda(status=100))


def with_an_old_driver(patch):
    set_libcuda(patch, lambda _: Libcuda(version=12040))


def without_pycuda(patch):
    patch.setitem(sys.modules, "pycuda", None)
    patch.setitem(sys.modules, "pycuda.driver", None)


def without_nvrtc(patch):
    patch.setitem(sys.modules, "cuda.bindings", None)
    nvrtc.compile_source.cache_clear()


MISSING = {
    without_driver: "there is no NVIDIA driver (libcuda.so.1); install version 580",
    without_gpu: "the NVIDIA driver finds no CUDA GPU. Without a GPU, use",
    with_an_old_driver: "is for CUDA 12, and the code for CUDA 13; install version 580",
    without_pycuda: "Install Tilewright's extra 'pycuda'",
    without_nvrtc: "Install Tilewright's extra 'cuda'",
}


@pytest.mark.parametrize("remove", MISSING)
def test_what_is_missing_is_named_in_one_message(remove, fake, monkeypatch, capsys, db):
    remove(monkeypatch)
    monkeypatch.setattr(sys, "argv", ["tune", "run", "relu", "--target", "cuda"])
    with pytest.raises(SystemExit) as exit_:
        main()
    out, err = capsys.readouterr()
    assert (exit_.value.code, out, err.count("\n")) == (2, "", 1) and MISSING[remove] in err
    assert not db.exists()
    with pytest.raises(targets.TargetError) as error:
        flip()
    assert MISSING[remove] in str(error.value)


def test_building_for_an_architecture_needs_no_driver_but_calling_does(fake, monkeypatch):
    without_driver(monkeypatch)
    kernel = flip("cuda -arch=sm_90")
    assert ".target sm_90" in kernel.source("ptx") and kernel.launches[0].registers
    with pytest.raises(targets.TargetError, match="there is no NVIDIA driver"):
        kernel(X)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_tensors_are_used_in_place_and_on_the_current_stream(dtype, card):
    torch, kernel = pytest.importorskip("torch"), flip(card, dtype=dtype)
    assert torch.cuda.is_available(), f"PyTorch {torch.__version__} has no CUDA"
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # so that a kernel which does not wait reads too early
        x = torch.arange(100, device="cuda").to(getattr(torch, dtype))
        y = kernel(x)
        assert y.is_cuda and torch.equal(y, x.flip(0) + 1)
        assert kernel(x + 1, y) is y and torch.equal(y, x.flip(0) + 2)


def test_a_kernel_and_an_engine_are_captured_in_pytorchs_graph(card):
    torch, kernel, (engine, reference) = pytest.importorskip("torch"), flip(card), layers(card)
    x = torch.zeros(4, 16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kernel(engine.run([x])[0].reshape(-1))
    for value in whole_numbers(3, 4, 16):
        x.copy_(torch.from_numpy(value))
        graph.replay()
        assert_same(y.cpu().numpy(), reference(value).reshape(-1)[::-1] + 1)


def test_an_engines_own_graph_follows_its_arrays(card):
    torch, (engine, reference) = pytest.importorskip("torch"), layers(card)
    values = whole_numbers(6, 4, 16)
    results = [engine.run([torch.from_numpy(x).cuda()])[0] for x in values]
    assert_same(torch.stack(results).cpu().numpy(), reference(values))
    assert all(1e-7 < x < 1e-3 for x in engine.layer_seconds())


def test_jit_computes_on_the_current_stream_with_gradients(card):
    torch, square = pytest.importorskip("torch"), tuner.jit(lambda x: te.ops.multiply(x, x))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x = torch.arange(100.0, device="cuda", requires_grad=True)
        (y := square(x)).sum().backward()
        assert torch.equal(y, x * x) and torch.equal(x.grad, 2 * x)


def test_cupy_arrays_are_used_in_place_and_on_the_current_stream(card):
    cupy = pytest.importorskip("cupy", reason="needs hardware, and CuPy for it")
    with cupy.cuda.Stream(non_blocking=True):
        assert_same(flip(card)(cupy.asarray(X)).get(), FLIPPED)


@pytest.mark.parametrize("way", ["make_context", "retain_primary_context"])
def test_pycuda_arrays_are_used_in_place(way, card):
    import pycuda.driver
    import pycuda.gpuarray

    kernel = flip(card)
    context = getattr(pycuda.driver.Device(0), way)()
    if way != "make_context":
        context.push()
    try:
        assert_same(kernel(pycuda.gpuarray.to_gpu(X)).get(), FLIPPED)
    finally:
        context.pop()
