"""The intrinsics that the CPU target knows by name, and the functions that users supply."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

import te
from schedules.lower import ir
from schedules.state import Graph
from schedules.words.dots import DOTS, FIELDS, WORD
from targets.errors import TargetError
from targets.intrinsics import check_pattern
from targets.llvm.builder import I32, I64, PTR, VOID, Type
from targets.llvm.operations import memory_type
from targets.llvm.values import ValueWriter
from te.lang import dtypes
from te.lang.foreign import call_extern, extern_sizes, is_c_function
from te.lang.formats import stored_shape
from te.lang.intrinsic import FUNCTIONS, TensorIntrin
from te.lang.opcodes import Op
from te.lang.shapes import concrete_shape
from te.lang.tensor import ExternOp


class _Dot(NamedTuple):
    """`c[i] += a · b[i]` in int32, for eight rows of one word: one vector of dots."""

    op: Op
    rows: int = 8

    @property
    def fields(self) -> tuple[str, str]:
        return DOTS[self.op][:2]

    def pattern(self) -> te.Tensor:
        depth = FIELDS[self.fields[0]].per_word
        a = te.placeholder((depth,), self.fields[0], name="a")
        b = te.placeholder((self.rows, depth), self.fields[1], name="b")
        k = te.reduce_axis((0, depth), name="k")

        def dot(i: Any) -> Any:
            return te.sum(a[k].astype("int32") * b[i, k].astype("int32"), axis=k)

        return cast(te.Tensor, te.compute((self.rows,), dot, name="c"))

    def write(self, values: ValueWriter) -> None:
        f = values.function
        a_at, b_at, c_at, stride = f.parameters
        field = memory_type(self.fields[1])
        # With a constant stride, LLVM merges the loads of adjoining rows.
        rows = [f.load(I32, f.offset(b_at, field, stride * n), 1) for n in range(self.rows)]
        a, b, c = map(ir.Value, (WORD, WORD, "int32"))
        values.known |= {a: f.load(I32, a_at, 1), b: f.pack(rows)}
        values.known[c] = f.load(Type("i32", self.rows), c_at)
        [total] = values.values([ir.Apply(Op.ADD, "int32", c, ir.Apply(self.op, "int32", a, b))])
        f.store(total, c_at)
        f.ret()


BUILT_IN = {"dot_int16": _Dot(Op.DOT_S16), "dot_uint8_int8": _Dot(Op.DOT_U8_S8)}

# What a Python extern raised, for the call that is under way on this thread.
raised = threading.local()


def symbol(stage: int) -> str:
    """The name by which code imports the function of a stage."""
    return f"tilewright_function{stage}"


def built_in(intrinsic: TensorIntrin, caller: ValueWriter) -> str | None:
    """The name of a new function that computes an intrinsic, unless the user has one."""
    if intrinsic.name in FUNCTIONS:
        check_pattern(intrinsic, FUNCTIONS[intrinsic.name][0].op.output(0))
        return None
    if intrinsic.name not in BUILT_IN:
        raise TargetError(
            f"there is no intrinsic {intrinsic.name!r}: the CPU target has "
            f"{' and '.join(BUILT_IN)}, and this program has declared no C function so named"
        )
    check_pattern(intrinsic, BUILT_IN[intrinsic.name].pattern())
    function = caller.function.module.define(
        intrinsic.name, VOID, [PTR, PTR, PTR, I64], internal=True, attributes="alwaysinline"
    )
    BUILT_IN[intrinsic.name].write(
        ValueWriter(function, caller.operations, caller.fail, caller.cpu)
    )
    return function.name


def imported_functions(graph: Graph) -> dict[str, Any]:
    """A ctypes function for each symbol that the schedule's code imports."""
    functions = {}
    for stage in graph.stages:
        if isinstance(op := stage.op, ExternOp):
            function = op.function if is_c_function(op.function) else _callback(op)
            functions[symbol(stage.position)] = function
        elif stage.intrinsic and stage.intrinsic[1].name in FUNCTIONS:
            functions[symbol(stage.position)] = FUNCTIONS[stage.intrinsic[1].name][1]
    return functions


def _callback(op: ExternOp) -> Any:
    """A C function that calls a Python one, and gives 1 if that raises."""
    variables, count = extern_sizes(op), len(op.arguments)

    def call(*words: int) -> int:
        try:
            sizes = dict(zip(variables, words[count:], strict=True))
            logical = [concrete_shape(tensor.extents, sizes) for tensor in op.arguments]
            shapes = map(stored_shape, logical, op.formats)
            arrays = list(map(_view, words, shapes, (tensor.dtype for tensor in op.arguments)))
            call_extern(op, arrays[: len(op.inputs)], arrays[len(op.inputs) :], sizes)
        except BaseException as error:  # ctypes would print it and carry on
            vars(raised).setdefault("error", error)
            return 1
        return 0

    signature = [ctypes.c_size_t] * count + [ctypes.c_int64] * len(variables)
    return ctypes.CFUNCTYPE(ctypes.c_int32, *signature)(call)


def _view(address: int, shape: Sequence[int], dtype: str) -> dtypes.Array:
    size = math.prod(shape) * dtypes.size_of(dtype)
    memory: Any = (ctypes.c_char * size).from_address(address) if size else None
    return np.ndarray(shape, dtypes.to_numpy(dtype), memory)
