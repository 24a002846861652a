"""One segment of a graph as an engine, and as a function of PyTorch's tensors."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import te
from te.lang.formats import LINEAR
from te.lang.profiles import OPEN
from te.lang.shapes import concrete_shape, size_variables
from te.lang.tensor import ComputeOp, ConstantOp, ExternOp, input_placeholders, operations
from te.operator.graph import applications
from te.ops.base import BuiltIn
from te.text import serialize
from tuner.network.compiler import engine_of
from tuner.network.model import Model, model_of
from tuner.network.torch.arguments import Argument
from tuner.network.torch.sizes import REMEMBERED_SIZES, Sizes
from tuner.network.torch.tensors import Order
from tuner.options import Options
from tuner.tracing.threads import pytorch_threads

_MOST_HASHED_BYTES = 1 << 20


class Segment:
    """It is called with the inputs at the positions `used`, and then the nodes `symbols`."""

    def __init__(
        self, inputs: Sequence[Argument], outputs: Sequence[Argument], sizes: Sizes
    ) -> None:
        ops = operations(x.stored.op for x in outputs)
        read, variables = set(input_placeholders(ops)), size_variables(ops)
        self.used = [n for n, x in enumerate(inputs) if x.stored in read]
        self._inputs, self._outputs = [inputs[n] for n in self.used], outputs
        self._formulas = {var: sizes.formulas[var] for var in variables}
        self.symbols = [node for x in self._formulas.values() for node in sizes.sources(x)]
        self._profile = {var.size: (0, sizes.typical[var], OPEN) for var in variables}  # type: ignore[attr-defined]
        # An engine takes its sizes from shapes. For one that no input shows, an array is made up.
        shown = {n.atom for x in self._inputs for n in x.stored.extents}
        self._hidden = [var for var in variables if var not in shown]
        loops = ((*op.axis, *op.reduce_axis) for op in ops if isinstance(op, ComputeOp))
        self.work = 1 + sum(math.prod(x.extent.at(sizes.typical) for x in own) for own in loops)
        self._shapes_at = functools.lru_cache(REMEMBERED_SIZES)(self._shapes)

    def compile(self, options: Options, device: torch.device) -> None:
        carriers = [te.placeholder((x.size,), "uint8", f"{x.name}.length") for x in self._hidden]  # type: ignore[attr-defined]
        inputs = [*(x.stored for x in self._inputs), *carriers]
        formats = [x.formats for x in self._inputs] + [(LINEAR,)] * len(carriers)
        formats += [x.formats for x in self._outputs]
        model = model_of(inputs, [x.stored for x in self._outputs], formats, self._profile)
        asked = [formats, *(profile.values() for profile in model.profiles)]
        self.engine = engine = engine_of(_as_bytes(model), [repr(asked)], options, lambda _: model)
        self._device, self._threads = device, pytorch_threads()
        pairs = zip(self._inputs, engine.inputs, strict=False)
        steps = (_conversion(x, parameter.format or LINEAR, device) for x, parameter in pairs)
        self._conversions = [(n, step) for n, step in enumerate(steps) if step]
        self._allocations = [
            (x.order_in(parameter.format or LINEAR), getattr(torch, parameter.dtype))
            for x, parameter in zip(self._outputs, engine.outputs, strict=True)
        ]
        self._extents = [x.value.extents for x in self._outputs]
        self._count = len(self._inputs)
        del self._inputs, self._outputs  # whose formulas hold copies of weights

    def run(self, *values: Any) -> list[torch.Tensor]:
        arrays, device = list(values[: self._count]), self._device
        lengths, shapes = self._shapes_at(*values[self._count :])
        for n, convert in self._conversions:
            arrays[n] = convert(arrays[n])
        arrays += [torch.empty(n, dtype=torch.uint8, device=device) for n in lengths]
        results, places = [], []
        for shape, (order, dtype) in zip(shapes, self._allocations, strict=True):
            results.append(x := torch.empty_permuted(shape, order, dtype=dtype, device=device))
            places.append(x if _is_plain(order) else x.permute(order))
        with self._threads:
            self.engine.run(arrays, places)
        return results

    def _shapes(self, *symbols: int) -> tuple[list[int], list[tuple[int, ...]]]:
        numbers = iter(symbols)
        sizes = {
            var: formula.at(*itertools.islice(numbers, len(formula.symbols)))
            for var, formula in self._formulas.items()
        }
        return [sizes[x] for x in self._hidden], [concrete_shape(x, sizes) for x in self._extents]


def _as_bytes(model: Model) -> bytes | None:
    """For the compile cache. None if it holds weights, or operators that the user may edit."""
    ops = operations(x.op for x in (*model.inputs, *model.outputs))
    constants = [op.value for op in ops if isinstance(op, ConstantOp)]
    is_own = any(not isinstance(x.operator, BuiltIn) for x in applications(model.outputs))
    is_own |= any(isinstance(op, ExternOp) for op in ops)
    if is_own or sum(x.nbytes for x in constants) > _MOST_HASHED_BYTES:
        return None
    formulas = json.dumps([len(model.inputs), serialize.dump([*model.inputs, *model.outputs])])
    return b"".join([formulas.encode(), *(x.tobytes() for x in constants)])


def _conversion(x: Argument, format_name: str, device: torch.device) -> Callable[..., Any] | None:
    if x.is_number:
        dtype = getattr(torch, x.stored.dtype)
        return functools.partial(torch.tensor, dtype=dtype, device=device)
    order = x.order_in(format_name)
    if x.has_gaps:
        return lambda tensor: tensor.permute(order).contiguous()
    return None if _is_plain(order) else functools.partial(torch.permute, dims=order)


@functools.cache
def _is_plain(order: Order) -> bool:
    return order == tuple(range(len(order)))
