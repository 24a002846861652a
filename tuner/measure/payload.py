"""Getting workloads and users' functions to a worker, and those functions' exceptions back."""

from __future__ import annotations

import contextlib
import ctypes
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from te.errors import OperatorError
from te.lang.dtypes import Array
from te.lang.foreign import exported_as, is_c_function
from te.lang.intrinsic import FUNCTIONS, checked_intrinsic
from te.lang.profiles import Profile, Range
from te.lang.tensor import ExternOp
from te.text import serialize
from tuner.errors import TuningError
from tuner.workload import Workload

OPERATOR_RAISED = "operator"


class PackedWorkload(NamedTuple):
    """A variant's workload. `inputs` has each of its inputs' position among those declared."""

    description: Mapping[str, Any]
    target: str
    functions: bytes
    inputs: list[int]
    ranges: list[Range] | None
    is_as_declared: bool
    other_bytes: int


class Payload(NamedTuple):
    """Only a worker that runs kernels needs the constants."""

    packed: PackedWorkload
    constants: list[Array]


class Packer(NamedTuple):
    """`intrinsics` names those of the user's that a candidate may call.

    If the workload is a layer, the rest of its network uses `other_bytes` between its calls.
    """

    declared: Workload
    target: str
    intrinsics: Sequence[str] = ()
    profile: Profile | None = None
    other_bytes: int = 0

    def pack(self, workload: Workload | None = None, is_as_declared: bool = True) -> Payload:
        """The declared workload, or a variant's, whose inputs are among the declared ones."""
        workload, profile = workload or self.declared, self.profile
        packed = PackedWorkload(
            workload.description,
            self.target,
            pack_functions(workload, self.intrinsics),
            list(map(self.declared.inputs.index, workload.inputs)),
            [profile[var] for var in workload.size_variables] if profile else None,
            is_as_declared,
            self.other_bytes,
        )
        return Payload(packed, workload.constant_values)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A C function travels as the path of its library and its name there."""

    def reducer_override(self, value: Any) -> Any:
        if not is_c_function(value):
            return super().reducer_override(value)
        if not (place := exported_as(value)):
            raise pickle.PicklingError("a C function must be one that a shared library exports")
        return _find, place


def _find(library: str, name: str) -> Any:
    return ctypes.CDLL(library)[name]


def pack_functions(workload: Workload, intrinsics: Sequence[str]) -> bytes:
    externs = [op.function for op in workload.operations if isinstance(op, ExternOp)]
    declared = [FUNCTIONS[name] for name in intrinsics if name in FUNCTIONS]
    described = [(x.name, serialize.dump(x.op.outputs), function) for x, function in declared]
    return pickled((externs, described), "sent to the tuner's workers")


def pickled(functions: Any, fate: str) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump(functions)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise TuningError(f"an extern or an intrinsic cannot be {fate}: {error}") from None
    return stream.getvalue()


def unpack_functions(packed: bytes) -> list[Any]:
    """Declare the intrinsics in this process, and return the externs' functions."""
    externs, described = pickle.loads(packed)
    for name, pattern, function in described:
        FUNCTIONS[name] = checked_intrinsic(name, serialize.load(pattern)[0].op), function
    return list(externs)


def pack_error(error: OperatorError) -> tuple[str, bytes | None]:
    """The message names the cause too, so nothing is lost if that cannot travel."""
    with contextlib.suppress(Exception):
        pickle.loads(cause := cloudpickle.dumps(error.__cause__))
        return str(error), cause
    return str(error), None


def raise_packed(packed: tuple[str, bytes | None]) -> NoReturn:
    message, cause = packed
    raise OperatorError(message) from (pickle.loads(cause) if cause else None)
