"""NumPy views of PyTorch's tensors, for the length of one call.

DLPack takes ten times as long as a small kernel, and `.numpy()` forbids resizing the tensor ever
after. A plain tensor needs neither: its view is an array at its address, in a buffer that spans all
memory. Such a view does not keep its tensor alive, so it must not outlive the call.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from te.lang import dtypes
from te.lang.dtypes import Array

# Filled once PyTorch's have been met. A subclass may have no memory, as a fake tensor has none.
PLAIN_TENSORS: set[type] = set()
_DTYPES: dict[Any, np.dtype[Any]] = {}

_FIRST_ADDRESS = 1  # NumPy takes no buffer at 0
_ALL_BYTES = (ctypes.c_char * sys.maxsize).from_address(_FIRST_ADDRESS)
_ALL_MEMORY = np.frombuffer(memoryview(_ALL_BYTES), np.uint8)


def learn_of(value: Any, array: Array) -> None:
    """Given what DLPack has made of some value."""
    torch = sys.modules.get("torch")
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        _DTYPES[value.dtype] = dtypes.to_numpy(array.dtype.name)
        PLAIN_TENSORS.add(type(value))


def borrowed(values: Sequence[Any]) -> list[Array] | None:
    """None unless all are plain tensors, dense, on the host, and with no gradient to track."""
    views = []
    try:
        for x in values:
            if not (type(x) in PLAIN_TENSORS and x.is_cpu and x.is_contiguous()) or x.is_neg():
                return None
            if x.requires_grad and sys.modules["torch"].is_grad_enabled():
                return None
            offset = (x.data_ptr() or _FIRST_ADDRESS * (not x.numel())) - _FIRST_ADDRESS
            views.append(np.ndarray(x.shape, _DTYPES[x.dtype], _ALL_MEMORY, offset))
    except (KeyError, RuntimeError, TypeError, ValueError):  # DLPack will take it, or say why not
        return None
    return views
