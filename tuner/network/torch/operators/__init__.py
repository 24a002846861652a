"""Importing this registers every converter."""

from tuner.network.torch.operators import (
    attention,
    elementwise,
    indexing,
    movement,
    normalization,
    products,
    random,
    reductions,
    windows,
)

__all__ = [
    "attention",
    "elementwise",
    "indexing",
    "movement",
    "normalization",
    "products",
    "random",
    "reductions",
    "windows",
]
