"""PyTorch's threads, on which kernels run when PyTorch calls them."""

from __future__ import annotations

import functools

import torch

from targets.llvm.runtime import OpenMpTeam


@functools.cache
def pytorch_threads() -> OpenMpTeam:
    return OpenMpTeam(torch._C.__file__)
