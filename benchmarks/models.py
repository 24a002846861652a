"""Real networks, with inputs for them."""

import math
import os
import tempfile
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

LIGHT = (
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
)
MINILM = "Xenova/all-MiniLM-L6-v2"
_MINILM_FILES = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}
_CALIBRATION_IMAGES = 4


def network(name: str) -> tuple[onnx.ModelProto, dict[str, Any]]:
    random = np.random.default_rng(0)
    if name in _MINILM_FILES:
        from huggingface_hub import hf_hub_download

        tokens = random.integers(1000, 30000, (1, 128))
        others = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        model = onnx.load(hf_hub_download(MINILM, _MINILM_FILES[name]))
        return model, {"input_ids": tokens} | others
    name, _, form = name.partition("-")
    model = _BUILT[name](_Builder(random)) if name in _BUILT else _light(name, random)
    [image] = model.graph.input
    shape = [dimension.dim_value for dimension in image.type.tensor_type.shape.dim]
    feeds = [
        {image.name: random.standard_normal(shape, np.float32)} for _ in range(_CALIBRATION_IMAGES)
    ]
    return _quantized(model, form, feeds) if form else model, feeds[0]


def _quantized(model: onnx.ModelProto, form: str, feeds: list[dict[str, Any]]) -> onnx.ModelProto:
    """Statically, with a scale for each channel.

    The activations have the dtype that ONNX Runtime recommends for the form.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
    from onnxruntime import quantization

    forms = {"qdq": ("QDQ", "QInt8"), "qoperator": ("QOperator", "QUInt8")}
    remaining = iter(feeds)
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            model,
            path := f"{folder}/model.onnx",
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            quantization.QuantFormat[forms[form][0]],
            per_channel=True,
            activation_type=quantization.QuantType[forms[form][1]],
        )
        return onnx.load(path)


class _Builder:
    """A classifier with random weights, as PyTorch exports one: its batch norms are folded."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.channels = {"image": 3}

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.weights)}"
        self.weights.append(onnx.numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def node(self, op_type: str, x: str, *others: str, **attributes: Any) -> str:
        y = f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, [x, *others], [y], y, **attributes))
        self.channels[y] = self.channels[x]
        return y

    def parameters(self, *shape: int) -> tuple[str, str]:
        weights = self.random.standard_normal(shape) * math.sqrt(2 / math.prod(shape[1:]))
        return self.constant(weights), self.constant(self.random.standard_normal(shape[0]) / 10)

    def conv(self, x: str, filters: int, size: int, stride: int = 1, group: int = 1) -> str:
        parameters = self.parameters(filters, self.channels[x] // group, size, size)
        y = self.node(
            "Conv", x, *parameters, pads=[size // 2] * 4, strides=[stride] * 2, group=group
        )
        self.channels[y] = filters
        return y

    def classifier(self, x: str) -> onnx.ModelProto:
        rows = self.node("Flatten", self.node("GlobalAveragePool", x))
        y = self.node("Gemm", rows, *self.parameters(1000, self.channels[x]), transB=1)
        image, scores = (
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in (("image", (1, 3, 224, 224)), (y, (1, 1000)))
        )
        graph = onnx.helper.make_graph(self.nodes, "classifier", [image], [scores], self.weights)
        opsets = [onnx.helper.make_opsetid("", 17)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _resnet18(b: _Builder) -> onnx.ModelProto:
    x = b.node("Relu", b.conv("image", 64, 7, 2))
    x = b.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // b.channels[x]
        y = b.conv(b.node("Relu", b.conv(x, filters, 3, stride)), filters, 3)
        x = b.node("Relu", b.node("Add", y, x if stride == 1 else b.conv(x, filters, 1, stride)))
    return b.classifier(x)


def _mobilenet_v2(b: _Builder) -> onnx.ModelProto:
    def relu6(x: str) -> str:
        return b.node("Clip", x, b.constant(0), b.constant(6))

    x = relu6(b.conv("image", 32, 3, 2))
    # Each stage's expansion, filters, number of blocks and first stride.
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    for expansion, filters, count, stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for n in range(count):
            wide = expansion * b.channels[x]
            y = relu6(b.conv(x, wide, 1)) if expansion > 1 else x
            y = b.conv(relu6(b.conv(y, wide, 3, 1 if n else stride, wide)), filters, 1)
            x = b.node("Add", x, y) if n else y
    return b.classifier(relu6(b.conv(x, 1280, 1)))


_BUILT = {"resnet18": _resnet18, "mobilenet": _mobilenet_v2}


def _light(name: str, random: np.random.Generator) -> onnx.ModelProto:
    """One that ships with onnx. With its uniform weights or its Softmax, any answer would pass."""
    model = onnx.load(str(files("onnx") / f"backend/test/data/light/light_{name}.onnx"))
    graph, nodes = model.graph, []
    given = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    factors = {x.input[n] for x in graph.node if x.op_type == "BatchNormalization" for n in (1, 4)}
    multiplied = {name for x in graph.node if x.op_type == "Mul" for name in x.input}
    factors |= {x.input[0] for x in graph.node if x.output[0] in multiplied}
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape = given.pop(node.input[0]).tolist()
            values = random.standard_normal(shape, np.float32)
            long = [extent for extent in shape if extent > 1]
            values *= math.sqrt(2 / math.prod(long[1:])) if long[1:] else 0.1
            given[node.output[0]] = 1 + values if node.output[0] in factors else values
        elif node.op_type == "Softmax" and node.output[0] == graph.output[0].name:
            nodes.append(onnx.helper.make_node("Identity", node.input, node.output))
        else:
            nodes.append(node)
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    tensors = [onnx.numpy_helper.from_array(array, key) for key, array in given.items()]
    rebuilt = onnx.helper.make_graph(nodes, name, inputs, graph.output, tensors)
    return onnx.helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=7)
