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
from te.lang.expr import from_index
from te.lang.formats import LINEAR
from te.lang.profiles import OPEN, Profile, Range
from te.lang.shapes import concrete_shape, size_variables
from te.lang.tensor import ComputeOp, ConstantOp, ExternOp, input_placeholders, operations
from te.operator.graph import applications
from te.ops.base import BuiltIn
from te.text import serialize
from tuner.network.compiler import engine_of
from tuner.network.engine import Engine
from tuner.network.model import Model
from tuner.network.torch.arguments import Argument
from tuner.network.torch.sizes import REMEMBERED_SIZES, Sizes
from tuner.network.torch.tensors import Order
from tuner.options import Options
from tuner.tracing.threads import pytorch_threads

_MOST_HASHED_BYTES = 1 << 20


class Segment:
    """Its function takes the inputs at the positions `used`, and then the nodes `symbols`."""

    def __init__(
        self, inputs: Sequence[Argument], outputs: Sequence[Argument], sizes: Sizes
    ) -> None:
        ops = operations(x.stored.op for x in outputs)
        read, variables = set(input_placeholders(ops)), size_variables(ops)
        self.used = [n for n, x in enumerate(inputs) if x.stored in read]
        self.inputs, self.outputs = [inputs[n] for n in self.used], outputs
        self.formulas = {var: sizes.formulas[var] for var in variables}
        self.symbols = [node for x in self.formulas.values() for node in sizes.sources(x)]
        self._typical = {var: sizes.typical[var] for var in variables}
        # An engine takes its sizes from shapes. For one that no input shows, an array is made up.
        shown = {n.atom for x in self.inputs for n in x.stored.extents}
        self.hidden = [var for var in variables if var not in shown]
        loops = ((*op.axis, *op.reduce_axis) for op in ops if isinstance(op, ComputeOp))
        self.work = 1 + sum(math.prod(x.extent.at(sizes.typical) for x in own) for own in loops)

    def engine(self, options: Options) -> Engine:
        carriers = [te.placeholder([from_index(x.index)], "uint8", x.name) for x in self.hidden]
        inputs = [*(x.stored for x in self.inputs), *carriers]
        formats = [x.formats for x in self.inputs] + [(LINEAR,)] * len(carriers)
        formats += [x.formats for x in self.outputs]
        ranges = {var: Range(0, n, OPEN) for var, n in self._typical.items()}
        outputs = [x.stored for x in self.outputs]
        model = Model(
            inputs, outputs, [x.name for x in outputs], formats, [Profile(ranges)], set(), {}
        )
        return engine_of(_as_bytes(model), [formats, [*ranges.values()]], options, lambda _: model)


class Runner:
    """A segment's function. It does not keep the formulas, which may hold copies of weights."""

    def __init__(self, segment: Segment, engine: Engine, device: torch.device) -> None:
        self.engine, self._device, self._threads = engine, device, pytorch_threads()
        self._count = len(segment.inputs)
        self._formulas, self._hidden = segment.formulas, segment.hidden
        pairs = zip(segment.inputs, engine.inputs, strict=False)
        steps = (_conversion(x, parameter.format or LINEAR, device) for x, parameter in pairs)
        self._conversions = [(n, step) for n, step in enumerate(steps) if step]
        self._extents = [x.value.extents for x in segment.outputs]
        self._allocations = [
            (x.order_in(parameter.format or LINEAR), getattr(torch, parameter.dtype))
            for x, parameter in zip(segment.outputs, engine.outputs, strict=True)
        ]
        self._shapes_at = functools.lru_cache(REMEMBERED_SIZES)(self._shapes)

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
