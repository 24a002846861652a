"""Each converter gives what eager PyTorch gives, with its gradient, and leaves nothing to it."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.tuner.network.torch.common import check, tracked

SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, 7.0, math.inf, -math.inf, math.nan]
UNARY = (
    "abs acos asinh atan ceil cos erf exp exp2 expm1 floor isinf isnan log log1p log2 logical_not "
    "neg reciprocal relu round rsqrt sigmoid sign signbit sin sqrt tanh trunc"
)
BINARY = "add copysign div eq fmax fmod ge lt maximum mul ne pow remainder sub logical_xor"


def all_of(names):
    functions = [getattr(torch, name) for name in names.split()]
    return lambda *x: torch.stack([function(*x).double() for function in functions]).float()


def test_functions_of_one_operand_agree_at_special_values():
    check(all_of(UNARY), torch.tensor(SPECIAL))


def test_functions_of_two_operands_agree_at_special_values():
    check(all_of(BINARY), torch.tensor(SPECIAL)[:, None], torch.tensor(SPECIAL))


def test_integers_round_and_wrap_as_in_pytorch():
    def arithmetic(a, b):
        divided = [torch.div(a, b, rounding_mode=x) for x in ("floor", "trunc")]
        return torch.stack([*divided, a % b, a.fmod(b), a * 100, a << 1, a >> 1, a ^ b, ~a]), a / b

    check(arithmetic, *torch.tensor([[7, -7, 7, -7, 0], [2, 2, -2, -2, 3]], dtype=torch.int8))


def test_dtypes_promote_as_in_pytorch():
    def mixed(half, small, scalar, flags):
        compared = half == 0.1, small > 1.5, half < scalar
        return *compared, half * scalar, small + 0.5, small * half, flags + flags, flags.sum()

    half, small = torch.tensor([0.1, 0.3], dtype=torch.float16), torch.tensor([1, 2]).byte()
    check(mixed, half, small, torch.tensor(0.3, dtype=torch.float64), small > 1)


INDICES = torch.tensor([[2, 0, 2], [1, 3, 0]])
CASES = {
    "activations": (
        lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") * F.silu(x) - F.elu(x),
        [5, 7],
    ),
    "clamps": (lambda x: x.clamp(-0.5, 0.4) + F.relu6(x) + F.leaky_relu(x), [5, 7]),
    "views": (lambda x: x[1:, ::2, -3:].transpose(0, 2).reshape(3, -1)[-1] * 2, [3, 5, 4]),
    "pieces": (lambda x: torch.cat([y * n for n, y in enumerate(x.split(2, 1))][::-1], 1), [3, 5]),
    "repeats": (lambda x: x.flip(0).repeat(2, 1, 2) + x[:, :1].expand(3, 8), [3, 4]),
    "windows": (lambda x: x.unfold(1, 3, 2).sum(-1) + x.diagonal(1)[:, None], [3, 7]),
    "padding": (lambda x: F.pad(F.pad(x, (1, 2), "replicate"), (2, -1, 1, 0), value=3), [2, 3, 5]),
    "sums": (
        lambda x: x.sum(1) * x.mean((0, 1)) + x.amax(1) - x.prod(1) + x.cumsum(0)[:, 0],
        [3, 4, 5],
    ),
    "extremes": (lambda x: (*x.max(1), *x.min(0), x.argmax(), x.topk(2), x.sort(0)), [3, 6]),
    "variances": (lambda x: x.var(1) + x.std(1, correction=0), [4, 9]),
    "softmaxes": (lambda x: x.softmax(0) + x.log_softmax(1), [4, 9]),
    "cross entropy": (lambda x: F.cross_entropy(x, INDICES[0], ignore_index=0), [3, 4]),
    "subscripts": (
        lambda x: x[:, INDICES, :, INDICES[0] - 3] + x[0, 0, INDICES, 0, None, None],
        [2, 4, 4, 4],
    ),
    "embedding": (lambda x: F.embedding(INDICES, x) + x.gather(0, INDICES)[..., None], [4, 5]),
    "scatters": (
        lambda x: x.scatter_add(1, INDICES, x[:, 1:]).index_add(1, INDICES[0], x[:, :3]),
        [2, 4],
    ),
    "layer norm": (lambda x, a, b: F.layer_norm(x, (3, 5), a, b), [4, 3, 5], [3, 5], [3, 5]),
    "group norm": (lambda x, a: F.group_norm(x, 2, a), [2, 4, 5], [4]),
    "products": (lambda x, w, b: F.linear(x, w, b) @ x, [2, 5, 4], [5, 4], [5]),
    "distances": (lambda a, b: torch.cdist(a, b, 1) + torch.cdist(a, b), [2, 5, 3], [4, 3]),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 1, 1), [2, 3, 6, 5], [4, 3, 3, 3], [4]),
    "strides": (lambda x, w: F.conv2d(x, w, None, (2, 3), 1, 2, 2), [2, 4, 10, 9], [6, 2, 3, 2]),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, None, 2, 1, 1), [2, 3, 5], [3, 4, 3]),
    "max pool": (
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        [2, 3, 8, 7],
    ),
    "averages": (lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(x, 3, 1, 1), (3, 2)), [2, 7, 5]),
    "sampling": (
        lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1).tanh(), align_corners=False),
        [1, 2, 4, 5],
    ),
    "resizing": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), [1, 2, 4, 6]),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_those_of_eager_mode(name):
    function, *shapes = CASES[name]
    check(function, *(tracked(*shape) for shape in shapes))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_other_floats_keep_their_dtype(dtype):
    def layer(x, weights):
        return F.layer_norm(F.gelu(x @ weights), (6,))

    check(layer, tracked(3, 4, dtype=dtype), tracked(4, 6, dtype=dtype))


@pytest.mark.parametrize("kind", ["causal", "masked", "grouped"])
def test_attention_has_the_gradients_of_eager_mode(kind):
    mask = torch.rand(6, 6) > 0.3
    mask[2] = False  # a query that sees nothing gives zeros
    settings = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}

    def attention(*operands):
        return F.scaled_dot_product_attention(
            *operands, mask if kind == "masked" else None, **settings
        )

    groups = 2 if kind == "grouped" else 4
    check(attention, tracked(2, 4, 6, 8), tracked(2, groups, 6, 8), tracked(2, groups, 6, 8))


@pytest.mark.parametrize("normalizes_first", [False, True])
@torch.no_grad()
def test_the_fused_layers_of_inference_are_opened(normalizes_first):
    settings = {"activation": "gelu", "batch_first": True, "norm_first": normalizes_first}
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, **settings).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.4)
    padding, future = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).bool().triu(1)

    def layers(x):
        x = layer(x, future if normalizes_first else None, padding)
        return layer.self_attn(x, x, x, padding, average_attn_weights=normalizes_first)

    check(layers, torch.randn(2, 5, 8))


def test_writes_into_a_copy_are_followed():
    def written(x, values):
        y = x.clone()
        y[1:, ::2] = values
        y[INDICES[0], 1] += 1
        y[y > 1] = 0
        return y.as_strided((2, 2), (1, 5), 3) + torch.arange(2) * torch.ones(2, 1), y

    check(written, torch.randn(3, 5), torch.randn(3))


def test_an_index_out_of_range_is_an_error():
    function = torch.compile(F.embedding, backend="tilewright")
    for index in (-1, 4):
        with pytest.raises(IndexError):
            function(torch.tensor([0, index]), torch.ones(4, 2))
