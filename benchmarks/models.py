"""Real networks, with inputs for them."""

import math
from importlib.resources import files
from typing import Any

import numpy as np
import onnx

LIGHT = (
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
)
MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"


def network(name: str) -> tuple[onnx.ModelProto, dict[str, Any]]:
    random = np.random.default_rng(0)
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        tokens = random.integers(1000, 30000, (1, 128))
        others = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        return onnx.load(hf_hub_download(*MINILM)), {"input_ids": tokens} | others
    model = _light(name, random)
    [image] = model.graph.input
    shape = [dimension.dim_value for dimension in image.type.tensor_type.shape.dim]
    return model, {image.name: random.standard_normal(shape, np.float32)}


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
