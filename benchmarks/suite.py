"""The named cases: a workload and its sizes."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.workloads import (
    convolutions,
    elementwise,
    images,
    irregular,
    low_precision,
    products,
    scans,
    selections,
    streams,
    transformers,
)
from benchmarks.workloads.base import Workload


@dataclass(frozen=True)
class Case:
    name: str
    workload: Callable[..., Workload]
    sizes: dict[str, int]
    work: str
    """In words, with a `{field}` for each size."""


def _kind(workload: Callable[..., Workload], work: str, **settings: object) -> Callable[..., Case]:
    """A function from a name and sizes to a case."""
    return lambda name, **sizes: Case(name, partial(workload, **settings), sizes, work)


_WINDOW = "{k}×{k}, stride {stride}"
_CONV = "{h}×{w}, {c}→{o}, " + _WINDOW
_DENSE = "{m}×{k} @ constant {k}×{n}, bias"
_ATTENTION = "Causal, {heads} heads × {n} × {d}, "
_UNSHARP = "5-tap blur and sharpening of uint8 {h}×{w}×{c}, "
_BF16 = "bfloat16 {m}×{k} @ {k}×{n}, "
_Q4 = "{m}×{k} @ 4-bit {k}×{n}, a scale for each {block}, "

_matmul = _kind(products.matmul, "{m}×{k} @ {k}×{n}")
_batch_matmul = _kind(products.batch_matmul, "{batch} × ({m}×{k} @ {k}×{n})")
_dense = _kind(products.dense, _DENSE)
_dense_gelu = _kind(products.dense, _DENSE + ", erf GELU", gelu=True)
_pairwise_l1 = _kind(products.pairwise_l1, "L1 distances of {m} to {n} rows of {k}")
_conv = _kind(convolutions.conv, _CONV)
_conv_nchw = _kind(convolutions.conv, _CONV + ", NCHW", nchw=True)
_conv_plain = _kind(convolutions.conv, _CONV + ", as a plain formula", plain=True)
_depthwise = _kind(convolutions.conv, "{h}×{w}×{c}, " + _WINDOW)
_depthwise_u8 = _kind(convolutions.depthwise_u8, "{h}×{w}×{c}, {k}×{k}, uint8, no ReLU")
_max_pool3d = _kind(streams.max_pool3d, "NCDHW {c}×{d}×{h}×{w}, window {k}, stride {stride}")
_trilinear = _kind(streams.trilinear, "NCDHW {c}×{d}×{h}×{w}, enlarged {scale} times")
_depth_to_space = _kind(streams.depth_to_space, "{h}×{w}×{c}, block {block}")
_softmax = _kind(streams.softmax, "{m}×{n}, last axis")
_layer_norm = _kind(streams.layer_norm, "{m}×{n}, scale and bias")
_attention = _kind(transformers.attention, _ATTENTION + "by `where=`")
_attention_softmax = _kind(transformers.attention, _ATTENTION + "by −∞", by_softmax=True)
_decode = _kind(
    transformers.decode, "{heads} heads on {kv_heads}, d={d}, `cache[:, :{n}]` of {capacity}"
)
_swiglu = _kind(transformers.swiglu, "RMSNorm, gated MLP and residual, {m}×{d}×{hidden}")
_k_means = _kind(selections.k_means, "Nearest of {k} centres to {n} points of {d}")
_argmax = _kind(selections.argmax, "Rows of {m}×{n}, by a tuple reducer")
_sin = _kind(elementwise.maths, "{n} floats", name="sin")
_cos = _kind(elementwise.maths, "{n} floats", name="cos")
_pow = _kind(elementwise.maths, "`x ** 1.7`, {n} floats", name="pow", operands=(1.7,))
_sgd = _kind(elementwise.sgd, "`x -= 0.01 * g` in place, {n} floats")
_unsharp = _kind(images.unsharp, _UNSHARP + "in float32")
_unsharp_int = _kind(images.unsharp, _UNSHARP + "in int32", dtype="int32")
_harris = _kind(images.harris, "Corner response of uint8 {h}×{w}")
_cumsum = _kind(scans.cumsum, "{m}×{n}, last axis")
_selective_scan = _kind(scans.selective_scan, "{steps} steps, {d} channels, {n} states")
_matmul_s8 = _kind(low_precision.matmul_s8, "int8 {m}×{k} @ int8 {k}×{n}")
_matmul_u8 = _kind(low_precision.matmul_u8, "uint8 {m}×{k} @ constant int8 {k}×{n}")
_matmul_bf16 = _kind(low_precision.matmul_bf16, _BF16 + "as `A * B`")
_matmul_bf16_casts = _kind(low_precision.matmul_bf16, _BF16 + "cast first", casts_first=True)
_gemv_q4 = _kind(low_precision.gemv_q4, _Q4 + "in float32", level=1)
_gemv_q4_int8 = _kind(low_precision.gemv_q4, _Q4 + "input rounded to int8", level=4)
_histogram = _kind(irregular.histogram, "Of {n} bytes")
_scatter_add = _kind(irregular.scatter_add, "{n}×{d} into {rows} rows")
_spmv = _kind(irregular.spmv, "CSR, {rows} rows of {each} on average")
_top_k = _kind(irregular.top_k, "Indices of the {k} largest in each row of {m}×{n}")

SUITE = [
    _matmul("matmul", m=1024, k=1024, n=1024),
    _matmul("matmul-primes", m=509, k=383, n=1021),
    _batch_matmul("batch-matmul", batch=12, m=128, k=64, n=128),
    _dense_gelu("dense-gelu", m=128, k=768, n=3072),
    _dense("gemv", m=1, k=4096, n=4096),
    _conv("conv-wide-nhwc", h=300, w=1680, c=32, o=32, k=3, stride=1),
    _conv_nchw("conv-wide-nchw", h=300, w=1680, c=32, o=32, k=3, stride=1),
    _conv("conv-3x3", h=56, w=56, c=64, o=64, k=3, stride=1),
    _conv_plain("conv-3x3-plain", h=56, w=56, c=64, o=64, k=3, stride=1),
    _conv("conv-1x1", h=14, w=14, c=1024, o=256, k=1, stride=1),
    _conv("conv-stem", h=224, w=224, c=3, o=64, k=7, stride=2),
    _depthwise("depthwise", h=112, w=112, c=32, k=3, stride=1),
    _depthwise_u8("depthwise-u8", h=56, w=56, c=128, k=3),
    _max_pool3d("max-pool3d", c=64, d=16, h=56, w=56, k=3, stride=2),
    _trilinear("trilinear", c=32, d=16, h=32, w=32, scale=2),
    _depth_to_space("depth-to-space", h=270, w=480, c=48, block=4),
    _softmax("softmax", m=1536, n=512),
    _layer_norm("layer-norm", m=512, n=768),
    _pairwise_l1("pairwise-l1", m=512, n=512, k=512),
]
# Work that no one operator of the library does, each as a user would write it.
FORMULAS = [
    _attention("attention", heads=8, n=2048, d=64),
    _attention_softmax("attention-softmax", heads=8, n=2048, d=64),
    _attention("attention-short", heads=8, n=512, d=64),
    _attention_softmax("attention-short-softmax", heads=8, n=512, d=64),
    _decode("decode", heads=32, kv_heads=8, n=512, capacity=4096, d=128),
    _swiglu("swiglu", m=128, d=768, hidden=2048),
    _k_means("k-means", n=16384, k=256, d=32),
    _argmax("argmax", m=256, n=4096),
    _sin("sin", n=2**18),
    _cos("cos", n=2**18),
    _pow("pow", n=2**18),
    _unsharp("unsharp", h=1080, w=1920, c=3),
    _unsharp_int("unsharp-int", h=1080, w=1920, c=3),
    _harris("harris", h=1080, w=1920),
    _cumsum("cumsum", m=256, n=4096),
    _selective_scan("selective-scan", steps=1024, d=512, n=16),
    _sgd("sgd", n=2**22),
]
LOW_PRECISION = [
    _matmul_s8("matmul-s8", m=512, k=512, n=512),
    _matmul_u8("matmul-u8", m=512, k=512, n=512),
    _matmul_bf16("matmul-bf16", m=512, k=512, n=512),
    _matmul_bf16_casts("matmul-bf16-casts", m=512, k=512, n=512),
    _gemv_q4("gemv-q4", m=1, k=4096, n=4096, block=32),
    _gemv_q4_int8("gemv-q4-int8", m=1, k=4096, n=4096, block=32),
]
IRREGULAR = [
    _histogram("histogram", n=2**20),
    _scatter_add("scatter-add", n=16384, d=64, rows=2048),
    _spmv("spmv", rows=20000, each=16),
    _top_k("top-k", m=64, n=32000, k=8),
]
# Products in float32. With gemv-q4, each is measured at all of these sizes.
WIDENED = [
    _kind(low_precision.gemv_widened, "{m}×{k} @ " + dtype + " {k}×{n}", dtype=dtype)(
        f"gemv-{dtype}", m=1, k=4096, n=4096
    )
    for dtype in ("float32", "float16", "bfloat16", "int8")
]
NARROW_WEIGHTS = [
    f"{name}:{sizes}"
    for sizes in ("m=1", "k=8192,n=12288", "m=128")
    for name in (*(case.name for case in WIDENED), "gemv-q4")
]
CASES = [*SUITE, *FORMULAS, *LOW_PRECISION, *IRREGULAR, *WIDENED]
# The ten that multiply matrices or convolve across channels.
PRODUCTS = [case.name for case in SUITE[:11] if case.name != "conv-3x3-plain"]
# Each kind of kernel at sizes that no rule or constant of the tuner was chosen on.
OTHER_SHAPES = [
    "matmul:m=700,k=900,n=600",
    "batch-matmul:batch=8,m=200,k=48,n=200",
    "dense-gelu:m=77,k=512,n=2048",
    "gemv:k=3000,n=5000",
    "conv-wide-nhwc:h=180,w=640,c=48,o=48",
    "conv-wide-nchw:h=180,w=640,c=48,o=48",
    "conv-3x3:h=38,w=50,c=96,o=80",
    "conv-1x1:h=19,w=19,c=728,o=320",
    "conv-stem:h=260,w=340,o=48,k=5",
    "depthwise:h=75,w=75,c=96",
    "depthwise-u8:h=38,w=38,c=192",
    "max-pool3d:c=48,d=12,h=70,w=90",
    "trilinear:c=24,d=18,h=36,w=56",
    "depth-to-space:h=360,w=640,c=32,block=2",
    "softmax:m=2000,n=300",
    "layer-norm:m=300,n=1280",
    "pairwise-l1:m=700,n=300,k=400",
]
NETWORKS = ("resnet50", "vgg19", "shufflenet", "squeezenet", "minilm")
QUANTIZED_NETWORKS = ("minilm-int8", "resnet18-qdq", "resnet18-qoperator", "mobilenet-qdq")
DECODERS = ("smollm2", "smollm2-q4")
MODELS = ("minilm-any-length", "whisper-encoder", "unet", "lstm", *DECODERS)
MORE_NETWORKS = (
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "zfnet512"),
    *("resnet18", "mobilenet", *QUANTIZED_NETWORKS, "mobilenet-qoperator"),
)


def find(text: str) -> Case:
    """The case that `matmul` or `matmul:m=768,n=640` names."""
    name, _, changes = text.partition(":")
    cases = {case.name: case for case in CASES}
    if name not in cases:
        raise ValueError(f"no workload is named {name!r}; choose from {', '.join(cases)}")
    sizes = dict(cases[name].sizes)
    for change in changes.split(",") if changes else []:
        size, _, value = change.partition("=")
        if size not in sizes:
            raise ValueError(f"{name} has no size {size!r}; choose from {', '.join(sizes)}")
        if not value.isdecimal() or int(value) < 1:
            raise ValueError(f"size {size} of {name} must be a positive integer, not {value!r}")
        sizes[size] = int(value)
    return replace(cases[name], name=text, sizes=sizes)


def sweep(seed: int, count: int = 9) -> list[Case]:
    """So many random shapes each of a dense layer, a convolution in both layouts, and a softmax."""
    generator = random.Random(seed)

    def size(low: int, high: int) -> int:
        """Each doubling is as likely as any other."""
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    def names() -> Iterator[str]:
        for _ in range(count):
            yield f"dense-gelu:m={size(8, 512)},k={size(64, 2048)},n={size(64, 2048)}"
        for name in ["conv-wide-nhwc"] * count + ["conv-wide-nchw"] * count:
            k, stride = generator.choice([3, 3, 5, 7]), generator.choice([1, 1, 2])
            image = f"h={size(32, 256)},w={size(32, 256)}"
            yield f"{name}:{image},c={size(1, 24)},o={size(4, 64)},k={k},stride={stride}"
        for _ in range(count):
            n = size(10, 32768)
            yield f"softmax:m={size(2**16, 2**21) // n},n={n}"

    return list(map(find, names()))
