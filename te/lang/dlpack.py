"""NumPy views of DLPack tensors, bfloat16 included."""

import ctypes
import sys
from typing import Any

import numpy as np

from te.lang import dtypes
from te.lang.dtypes import Array

# From dlpack.h: two type codes, and where a DLTensor keeps its code.
_UNSIGNED, _BFLOAT = 1, 4
_TYPE_CODE_OFFSET = 20

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# A DLManagedTensorVersioned has 32 bytes before its DLTensor.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


class _Relabelled:
    """NumPy refuses bfloat16, so this hands it the same memory as uint16."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.was_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _TYPE_CODE_OFFSET
        code = ctypes.c_uint8.from_address(address)
        if code.value == _BFLOAT:
            code.value, self.was_bfloat = _UNSIGNED, True
        return capsule


def is_foreign_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def from_dlpack(tensor: Any) -> Array:
    if getattr(tensor, "is_neg", bool)():
        # PyTorch exports such a view's memory, and says nothing of the sign.
        raise BufferError("it is a lazily negated view; use tensor.resolve_neg()")
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor) and not torch.is_grad_enabled():
        tensor = tensor.detach()
    source: Any = _Relabelled(tensor)
    array = np.from_dlpack(source)
    return array.view(dtypes.to_numpy("bfloat16")) if source.was_bfloat else array
