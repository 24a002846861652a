"""Small ONNX models from text, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import pytest

from tests.te.ops.common import assert_close


def model_of(text, opset=19, functions="", **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    tensors = (onnx.numpy_helper.from_array(np.asarray(x), k) for k, x in initializers.items())
    model.graph.initializer.extend(tensors)
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def session_of(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_agrees(engine, model, inputs, tolerance=1e-5):
    expected = session_of(model).run(None, inputs)
    for got, want in zip(engine.run(inputs), expected, strict=True):
        assert_close(got, want, tolerance if want.dtype.kind == "f" else 0)


def small_network(batch="N", scale=1):
    """Two identical layers with other weights, a residual join, and a shape computation."""
    return model_of(
        f"""(float[{batch}, 8, 9, 12] x) => (float[?, ?] y, float[?, ?, ?, ?] pooled) {{
            a = Conv<pads=[1, 1, 1, 1]>(x, w1) b = Relu(a)
            c = Conv<pads=[1, 1, 1, 1]>(b, w2) d = Relu(c)
            e = Conv<pads=[1, 1, 1, 1]>(d, w3) f = Relu(e)
            g = Add(f, x) pooled = MaxPool<kernel_shape=[3, 3], strides=[3, 3]>(g)
            n = Shape<end=1>(pooled) shape = Concat<axis=0>(n, rest)
            flat = Reshape(pooled, shape) y = Gemm<transB=1>(flat, w4)
        }}""",
        **dict(zip(("w1", "w2", "w3"), scale * normal(3, 8, 8, 3, 3) / 6, strict=True)),
        w4=normal(5, 96),
        rest=[-1],
    )
