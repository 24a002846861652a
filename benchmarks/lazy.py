"""Modules imported on first use, so that one missing contender does not stop the others."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["F", "cv2", "targets", "te", "torch", "tuner"]


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)  # Timed calls must not pay for the import machinery.
        return value


if TYPE_CHECKING:
    import cv2
    import torch
    import torch.nn.functional as F
    from scipy import sparse

    import targets
    import te
    import tuner
else:
    cv2, torch, F = _Module("cv2"), _Module("torch"), _Module("torch.nn.functional")
    sparse = _Module("scipy.sparse")
    te, targets, tuner = _Module("te"), _Module("targets"), _Module("tuner")
