"""The libraries, each set up to be as fast as it can be in true float32 on all cores."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.lazy import cv2, torch
from benchmarks.method import CORES, Array, aligned_empty
from benchmarks.workloads.base import Forms, Workload

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Library:
    name: str
    forms: Callable[[Workload, Shape], Forms]
    """Given the output's shape too. Empty if the library cannot do the job."""
    version: Callable[[], str | None]
    """None if it is not installed."""


def _package(name: str) -> Callable[[], str | None]:
    return lambda: version(name) if find_spec(name) else None


def _numpy(workload: Workload, shape: Shape) -> Forms:
    return workload.numpy(*workload.arrays) if workload.numpy else {}


def _scipy(workload: Workload, shape: Shape) -> Forms:
    return workload.scipy(*workload.arrays) if workload.scipy else {}


def _pytorch(workload: Workload, shape: Shape) -> Forms:
    if not workload.pytorch:
        return {}
    torch.set_num_threads(CORES)
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    return workload.pytorch(*map(_torch_tensor, workload.arrays))


def _torch_tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _opencv(workload: Workload, shape: Shape) -> Forms:
    if not workload.opencv:
        return {}
    cv2.setNumThreads(CORES)
    return workload.opencv(*workload.arrays)


def _gcc(*words: str | Path, source: str = "") -> str:
    command = ["gcc", *words]
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def _c(workload: Workload, shape: Shape) -> Forms:
    """Plain C has one thread."""

    def run(function: Any, out: Array) -> Array:
        function(*(ctypes.c_void_p(array.ctypes.data) for array in (*workload.arrays, out)))
        return out

    if not workload.c:
        return {}
    forms: Forms = {}
    with tempfile.TemporaryDirectory() as folder:
        for level in ("-O3", "-Ofast"):
            code, library = Path(folder, "run.o"), Path(folder, f"run{level}.so")
            _gcc(level, "-march=native", "-fPIC", "-c", "-xc", "-", "-o", code, source=workload.c)
            # Linked with -Ofast, it would turn off denormals for the whole process.
            _gcc("-shared", code, "-lm", "-o", library)
            out = aligned_empty(shape, workload.dtype)
            forms[level] = partial(run, ctypes.CDLL(library).run, out)
    return forms


def _session(model: bytes) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = CORES, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _onnx_runtime(workload: Workload, shape: Shape) -> Forms:
    def run(session: Any) -> Any:
        return session.run(["y"], workload.inputs)[0]

    def run_bound(session: Any, binding: Any, out: Array) -> Array:
        session.run_with_iobinding(binding)
        return out

    forms: Forms = {}
    for graph, nodes in workload.onnx.items():
        session = _session(_model(workload, nodes, shape))
        binding, out = session.io_binding(), aligned_empty(shape, workload.dtype)
        for name, array in workload.inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y", "cpu", 0, out.dtype, shape, out.ctypes.data)
        forms[graph] = partial(run, session)
        forms[f"{graph}, bound"] = partial(run_bound, session, binding, out)
    return forms


def _requests(model: bytes, inputs: dict[str, Array]) -> dict[str, Any]:
    """OpenVINO's, with the inputs bound: one whose threads are pinned, and one whose are not."""
    # Importing the model converter sends a telemetry event. OpenVINO runs without it.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    core, requests = ov.Core(), {}
    config = {
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 where the CPU has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": CORES,
        "ENABLE_HYPER_THREADING": True,
    }
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    for suffix, pin in {"": False, ", pinned": True}.items():
        compiled = core.compile_model(graph, "CPU", config | {"ENABLE_CPU_PINNING": pin})
        requests[suffix] = compiled.create_infer_request()
        for name, array in inputs.items():
            requests[suffix].set_tensor(name, ov.Tensor(array, shared_memory=True))
    return requests


def _infer(request: Any) -> Any:
    return request.infer(share_outputs=True)[0]


def _openvino(workload: Workload, shape: Shape) -> Forms:
    def run(request: Any, out: Array) -> Array:
        request.infer(share_outputs=True)
        return out

    forms: Forms = {}
    for graph, nodes in workload.onnx.items():
        if graph in workload.not_for_openvino:
            continue
        for suffix, request in _requests(_model(workload, nodes, shape), workload.inputs).items():
            out = aligned_empty(shape, workload.dtype)
            request.set_tensor("y", sys.modules["openvino"].Tensor(out, shared_memory=True))
            forms[graph + suffix] = partial(run, request, out)
    return forms


def network_forms(model: bytes, inputs: dict[str, Array]) -> Forms:
    """Each gives the first output. OpenVINO cannot read ONNX Runtime's own quantized operators."""
    session = _session(model)
    forms: Forms = {"ONNX Runtime": lambda: session.run(None, inputs)[0]}
    try:
        requests = _requests(model, inputs) if find_spec("openvino") else {}
    except RuntimeError as error:
        if "No conversion rule found" not in str(error):
            raise
        requests = {}
    return forms | {f"OpenVINO{suffix}": partial(_infer, x) for suffix, x in requests.items()}


def _model(workload: Workload, nodes: str, shape: Shape) -> bytes:
    """A serialized ONNX model with static shapes, whose constants a library is free to repack."""
    import onnx

    def typed(name: str, dtype: object, shape: Shape) -> str:
        return f"{str(dtype).replace('float32', 'float')}{list(shape)} {name}"

    inputs = ", ".join(typed(name, a.dtype, a.shape) for name, a in workload.inputs.items())
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 20, "com.microsoft": 1]>
            workload ({inputs}) => ({typed("y", workload.dtype, shape)}) {{ {nodes} }}"""
    )
    for name, array in workload.constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return bytes(model.SerializeToString())


LIBRARIES = [
    Library("NumPy", _numpy, _package("numpy")),
    Library("SciPy", _scipy, _package("scipy")),
    Library("PyTorch", _pytorch, _package("torch")),
    Library("ONNX Runtime", _onnx_runtime, _package("onnxruntime")),
    Library("OpenVINO", _openvino, _package("openvino")),
    Library("OpenCV", _opencv, lambda: cv2.__version__ if find_spec("cv2") else None),
    Library("gcc", _c, lambda: _gcc("-dumpfullversion").strip() if shutil.which("gcc") else None),
]
