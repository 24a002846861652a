"""Ten pretrained models of `transformers` under `torch.compile`, untuned, against eager mode."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks import method
from benchmarks.report import milliseconds
from tuner import torch_backend

_TOLERANCE = 1e-4  # of the largest output


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1000, 20000, (batch, length))


def _text() -> dict[str, Any]:
    """Two sentences, of which one is padded."""
    mask = torch.arange(64) < torch.tensor([[64], [50]])
    return {"input_ids": _tokens(2, 64), "attention_mask": mask.long()}


def _image() -> dict[str, Any]:
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def _spectrum() -> dict[str, Any]:
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": _tokens(1, 16)}


_MODELS: dict[str, tuple[str, Callable[[], dict[str, Any]]]] = {
    "distilbert/distilbert-base-uncased": ("", _text),
    "FacebookAI/roberta-base": ("", _text),
    "sentence-transformers/all-mpnet-base-v2": ("", _text),
    "distilbert/distilgpt2": ("ForCausalLM", _text),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("ForCausalLM", _text),
    "google-t5/t5-small": ("ForSeq2SeqLM", lambda: _text() | {"decoder_input_ids": _tokens(2, 16)}),
    "google/vit-base-patch16-224": ("ForImageClassification", _image),
    "microsoft/resnet-50": ("ForImageClassification", _image),
    "openai/whisper-tiny": ("ForSpeechSeq2Seq", _spectrum),
    "facebook/wav2vec2-base-960h": ("ForCTC", lambda: {"input_values": torch.randn(1, 32000)}),
}


@torch.no_grad()
def _row(name: str) -> str:
    torch.compiler.reset()
    torch.manual_seed(0)
    task, make_inputs = _MODELS[name]
    model = getattr(transformers, f"AutoModel{task}").from_pretrained(name, dtype=torch.float32)
    inputs, compiled = make_inputs(), torch.compile(model, backend="tilewright")
    calls = {"eager": partial(model, **inputs), "ours": partial(compiled, **inputs)}
    want, got = (call()[0].contiguous().numpy() for call in calls.values())
    error = method.check(name, got, want, "float32", _TOLERANCE)
    left = ", ".join(x for graph in torch_backend.graphs() for x in graph.left) or "nothing"
    eager, ours = map(min, method.race(calls).values())
    times = f"{milliseconds(eager)} | {milliseconds(ours)} | {eager / ours:.2f}"
    return f"| `{name}` | {times} | {error:.0e} | {left} |"


def table() -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_DB"] = f"{folder}/empty.db"
        rows = list(map(_row, _MODELS))
    head = "| Model | Eager | Ours | Speed | Error | Left to PyTorch |"
    return "\n".join([head, "|---|--:|--:|--:|--:|---|", *rows])
