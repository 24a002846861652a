"""Kernels and `tuner.jit` on tensors that pass for PyTorch's on a GPU."""

import pytest
import torch

import te
import tuner
from tests.mock_gpu import controls, pytorch
from tests.mock_gpu.controls import Capture, counting, new_stream
from tests.mock_gpu.pytorch import CudaTensor, on_stream
from tests.targets.cuda.common import flip
from tests.tuner.common import recorded

VALUES = torch.arange(24.0)


@pytest.fixture(autouse=True)
def tensors_on_the_mock(monkeypatch):
    pytorch.install(monkeypatch)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_call_is_on_the_current_stream_and_gives_a_tensor(dtype):
    kernel, values = flip(dtype=dtype), VALUES.to(getattr(torch, dtype))
    for stream in (0, side := new_stream(), side, 0):
        with on_stream(stream):
            kernel(x := CudaTensor(values))
            with counting("cuEventRecord", "cuStreamSynchronize") as counts:
                assert kernel(kernel(x), y := kernel(x)) is y
            assert counts == [0, 0] and isinstance(y, CudaTensor)
            assert torch.equal(y.cpu(), values + 2)


def test_an_unsuitable_tensor_is_refused_also_after_a_good_call():
    (kernel := flip())(CudaTensor(VALUES[:12]))
    negated = CudaTensor(VALUES[:12])
    torch._C._set_neg(negated, True)
    for x, message in [
        (CudaTensor(VALUES)[::2], "'A' is on the GPU and strided"),
        (CudaTensor(VALUES[:12].double()), "'A' is float64"),
        (CudaTensor(VALUES[:12]).requires_grad_(), "requires grad"),
        (negated, "'A' is a negated view"),
    ]:
        with pytest.raises(te.ArgumentError, match=message):
            kernel(x)
    assert torch.equal(kernel(CudaTensor(VALUES)[1:13]).cpu(), VALUES[1:13].flip(0) + 1)


def test_jit_computes_on_the_current_stream_with_gradients_and_is_captured():
    square = tuner.jit(lambda x: te.ops.multiply(x, x))
    with on_stream(new_stream()) as stream:
        x = CudaTensor(VALUES.reshape(4, 6).clone()).requires_grad_()
        y = square(x.T)
        assert controls.is_busy(stream) and y.is_cuda
        (3 * y).sum().backward()
        assert torch.equal(y.cpu(), x.cpu().T ** 2) and torch.equal(x.grad.cpu(), 6 * x.cpu())
        assert {kernel.target for kernel in square.kernels} == {"cuda -device=0"}

        x = CudaTensor(torch.zeros(6, 4))
        with Capture(stream) as graph:
            y = square(x)
        x.fill_(3)
        graph.replay()
        assert torch.equal(y.cpu(), torch.full((6, 4), 9.0))


def test_jit_tunes_on_the_indices_that_are_on_the_gpu(db, monkeypatch):
    tune = tuner.tracing.traced.tune
    monkeypatch.setattr(
        "tuner.tracing.traced.tune", lambda *x, **options: tune(*x[:2], trials=1, **options)
    )
    take = tuner.jit(seconds=1)(lambda x, at: te.compute(at.shape, lambda i: x[at[i]]))
    at = torch.tensor([23, 0, 5])
    assert torch.equal(take(CudaTensor(VALUES), CudaTensor(at)).cpu(), VALUES[at])
    assert [x.status for x in recorded(db)] == ["ok"]
