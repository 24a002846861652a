"""Tensors that pass for PyTorch's CUDA tensors, with a build of PyTorch that has no CUDA.

To Python they are on a GPU, and their memory is the mock's. PyTorch's own operators wait for the
current stream, and then compute on the CPU. So they see what has been put on that stream, and
nothing that is on another. PyTorch's allocator and its capture are not exercised.
"""

import functools
from contextlib import contextmanager

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._pytree import tree_map_only

from tests.mock_gpu import controls

GPU = torch.device("cuda", 0)
_streams, _storages = [0], {}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, device = True, GPU

    def __new__(cls, values):
        storage = values.untyped_storage()
        if _storages.setdefault(storage.data_ptr(), storage) is storage and storage.nbytes():
            controls.call("mock_adopt", storage.data_ptr(), storage.nbytes(), GPU.index)
        layout = values.shape, values.stride(), values.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype)
        self.values_ = values
        return self

    def get_device(self):
        return GPU.index

    def data_ptr(self):
        return self.values_.data_ptr()

    def cpu(self):
        controls.synchronize(_streams[-1])
        return self.values_.clone()

    def __dlpack__(self, **_):
        raise BufferError("the tensor is on a GPU")

    def __repr__(self):
        return f"CudaTensor({self.values_})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace != "aten":
            return OPDEFS[operator.name()]._init_fn(*args, **kwargs or {})
        if not (operator.is_view or operator is torch.ops.aten.new_empty.default):
            controls.synchronize(_streams[-1])
        args, kwargs = tree_map_only(cls, lambda x: x.values_, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))


def install(patch):
    def make(plain, *arguments, device=None, **options):
        if device == GPU:
            return CudaTensor(plain(*arguments, **options))
        return plain(*arguments, device=device, **options)

    for name in ("empty", "randn", "randint"):
        patch.setattr(torch, name, functools.partial(make, getattr(torch, name)))
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: _streams[-1], raising=False)


@contextmanager
def on_stream(stream):
    _streams.append(stream)
    try:
        yield stream
    finally:
        _streams.pop()
