"""The converters. What `te.ops` lacks is declared beside them, as operators of the same kind."""

from tuner.network.onnx.operators import (  # noqa: F401
    arithmetic,
    attention,
    blocked,
    constants,
    fused,
    indexing,
    movement,
    normalization,
    qlinear,
    quantization,
    random,
    recurrent,
    reductions,
    sampling,
    scattering,
    signals,
    windows,
)
