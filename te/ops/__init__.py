"""The operator library. Each operator is one formula, for every rank, layout and format.

An operand is a tensor, or an array that becomes a constant. Results are ordinary tensors, which mix
with formulas and fuse with them. The names in `__all__` are the public interface; the submodules
are private.

Examples:
    >>> X = te.placeholder((1, 8, 14, 14), name="X")
    >>> te.ops.relu(te.ops.conv(X, np.ones((16, 8, 3, 3), "float32"), padding=1)).shape
    (1, 16, 14, 14)
"""

from te.ops.activations import (
    clip,
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    prelu,
    relu,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from te.ops.blocks import batch_to_space, depth_to_space, space_to_batch, space_to_depth
from te.ops.contractions import einsum
from te.ops.convolution import conv
from te.ops.cumulative import cumsum
from te.ops.depthwise import convert_depthwise_weights, depthwise_conv
from te.ops.elementwise import (
    abs,
    add,
    cast,
    divide,
    equal,
    erf,
    exp,
    greater,
    less,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    sqrt,
    subtract,
    where,
)
from te.ops.movement import concat, gather, pad, permute, reshape, slice, transpose
from te.ops.normalization import batch_norm, layer_norm, log_softmax, rms_norm, softmax
from te.ops.pooling import (
    average_pool,
    global_average_pool,
    global_lp_pool,
    global_max_pool,
    lp_pool,
    max_pool,
)
from te.ops.products import batch_matmul, dense, matmul
from te.ops.quantization import Quantization, dequantize, quantize
from te.ops.quantized import QuantizationWarning, quantized_conv
from te.ops.reductions import (
    argmax,
    argmin,
    reduce_l2,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from te.ops.resampling import resize, upsample
from te.ops.sampling import grid_sample
from te.ops.sorting import sort, top_k
from te.ops.transformers import attention, rotary
from te.ops.transposed import conv_transpose

__all__ = [
    "Quantization",
    "QuantizationWarning",
    "abs",
    "add",
    "argmax",
    "argmin",
    "attention",
    "average_pool",
    "batch_matmul",
    "batch_norm",
    "batch_to_space",
    "cast",
    "clip",
    "concat",
    "conv",
    "conv_transpose",
    "convert_depthwise_weights",
    "cumsum",
    "dense",
    "depth_to_space",
    "depthwise_conv",
    "dequantize",
    "divide",
    "einsum",
    "elu",
    "equal",
    "erf",
    "exp",
    "gather",
    "gelu",
    "global_average_pool",
    "global_lp_pool",
    "global_max_pool",
    "greater",
    "grid_sample",
    "hard_sigmoid",
    "hard_swish",
    "layer_norm",
    "leaky_relu",
    "less",
    "log",
    "log_softmax",
    "lp_pool",
    "matmul",
    "max_pool",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "pad",
    "permute",
    "power",
    "prelu",
    "quantize",
    "quantized_conv",
    "reduce_l2",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "relu",
    "reshape",
    "resize",
    "rms_norm",
    "rotary",
    "sigmoid",
    "silu",
    "slice",
    "softmax",
    "softplus",
    "sort",
    "space_to_batch",
    "space_to_depth",
    "sqrt",
    "subtract",
    "tanh",
    "top_k",
    "transpose",
    "upsample",
    "where",
]
