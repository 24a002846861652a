"""The dtypes and the data of ONNX's tensors, which may lie in a message or in a file."""

from __future__ import annotations

import math
import mmap
import os
from pathlib import Path

import numpy as np

from targets import host
from te.errors import ModelError, UnsupportedError
from te.lang import dtypes
from te.lang.dtypes import Array
from tuner.network.onnx.messages import TensorProto, ValueInfoProto

# Dtypes that the language lacks, with their bits; see `few_bits`.
FEW_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
_FLOATS = {"FLOAT": "float32", "DOUBLE": "float64"}
_DTYPES = {
    number: dtype
    for name, number in TensorProto.DataType.items()
    if (dtype := _FLOATS.get(name, name.lower())) in (*dtypes.ALL, *FEW_BITS)
}
# The field with the elements of a tensor that has no raw data. Others have their bits in an int32.
_FIELDS = {
    "float32": ("float_data", "float32"),
    "float64": ("double_data", "float64"),
    "int64": ("int64_data", "int64"),
    "uint32": ("uint64_data", "uint64"),
    "uint64": ("uint64_data", "uint64"),
}
# Each holds a descriptor, and a model may have a file for every tensor. The rest are copied.
_MOST_MAPS = 64


def dtype_of(element_type: int) -> str:
    if element_type not in _DTYPES:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise UnsupportedError(f"the dtype {names.get(element_type, element_type)}")
    return _DTYPES[element_type]


def held_in(dtype: str) -> str:
    """The dtype of the language that holds one of a model's."""
    return f"{dtype[:-1]}8" if dtype in FEW_BITS else dtype


def as_held(array: Array) -> Array:
    return array.astype(held_in(array.dtype.name)) if array.dtype.name in FEW_BITS else array


def as_declared(array: Array, declared: ValueInfoProto) -> Array:
    """The inverse of `as_held`."""
    dtype = _DTYPES.get(declared.type.tensor_type.elem_type, "")
    return array.astype(_few_bits(dtype)) if dtype in FEW_BITS else array


def contents(file: Path) -> memoryview:
    """Mapped, where the file allows that."""
    with file.open("rb") as stream:
        try:
            return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # a pipe, or an empty file
            return memoryview(stream.read())


class Data:
    """Reads the tensors of one model. `path` is its file, beside which its external data is."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._files: dict[Path, memoryview] = {}

    def array(
        self, tensor: TensorProto, raw_data: memoryview | None = None, borrows: bool = False
    ) -> Array:
        """`raw_data` is the tensor's own, if that has been cut out of it.

        If it `borrows`, the array may be a view of a file, and need not be aligned.
        """
        dtype, entries = dtype_of(tensor.data_type), {x.key: x.value for x in tensor.external_data}
        is_external = tensor.data_location == TensorProto.EXTERNAL
        location = entries.get("location")
        if is_external and self._path is None:
            raise ModelError(
                f"'{tensor.name}' has its data in the file {location!r}; pass the model's path "
                "instead"
            )
        try:
            shape = tuple(tensor.dims)
            if tensor.HasField("segment") or min(shape, default=0) < 0:
                raise ValueError("it is a segment, or has a negative extent")
            if is_external:
                raw_data = self._external(entries, _bytes(dtype, shape))
            if raw_data is None:
                return _decoded(_own_bytes(tensor, dtype), dtype, shape)
            is_lent = borrows and len(self._files) < _MOST_MAPS
            return _decoded(raw_data if is_lent else np.array(raw_data), dtype, shape)
        except (OSError, ValueError) as error:
            where = f" from the external file {location!r}" if is_external else ""
            raise ModelError(f"cannot read the data of '{tensor.name}'{where}: {error}") from None

    def _external(self, entries: dict[str, str], wanted: int) -> memoryview:
        """ONNX's own reader refuses every link, and caches of downloads are made of them."""
        assert self._path
        if (file := _external_file(entries.get("location", ""), self._path)) not in self._files:
            if len(self._files) == _MOST_MAPS:
                self._files.popitem()
            self._files[file] = contents(file)
        start, size = int(entries.get("offset", 0)), len(self._files[file])
        length = int(entries.get("length", size - start))
        if length != wanted or not 0 <= start <= size - length:
            raise ValueError(
                f"its shape takes {wanted} bytes, but it is given {max(length, 0)} from offset "
                f"{start} of a file of {size}"
            )
        return self._files[file][start : start + length]


def _own_bytes(tensor: TensorProto, dtype: str) -> bytes:
    if tensor.HasField("raw_data"):
        return tensor.raw_data
    field, stored = _FIELDS.get(dtype, ("int32_data", "int32"))
    values = np.array(getattr(tensor, field), stored)
    if stored not in dtypes.FLOATS:
        values = values.astype(f"u{_bytes(dtype, ())}")
    return values.tobytes()


def _bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * (FEW_BITS.get(dtype) or 8 * dtypes.size_of(dtype)) // 8)


def _decoded(data: bytes | memoryview | Array, dtype: str, shape: tuple[int, ...]) -> Array:
    wanted = _bytes(dtype, shape)
    if len(data) < wanted or (len(data) > wanted and dtype not in FEW_BITS):
        raise ValueError(f"its shape takes {wanted} bytes, but it has {len(data)}")
    if dtype not in FEW_BITS:
        return np.frombuffer(data, dtypes.to_numpy(dtype)).reshape(shape)
    bits, packed = FEW_BITS[dtype], np.frombuffer(data, "uint8", wanted)
    fields = np.empty((wanted, 8 // bits), "uint8")
    for n in range(8 // bits):
        fields[:, n] = packed >> n * bits & (1 << bits) - 1
    return fields.reshape(-1)[: math.prod(shape)].reshape(shape).view(_few_bits(dtype))


def _few_bits(dtype: str) -> np.dtype[np.generic]:
    with host.importing:
        import ml_dtypes

    found: np.dtype[np.generic] = np.dtype(getattr(ml_dtypes, dtype))
    return found


def _external_file(location: str, model_path: Path) -> Path:
    """A model from elsewhere must not get to read whatever files its user can."""
    if os.path.isabs(location):
        raise ValueError("its location must be relative to the model's folder")
    file = Path(os.path.realpath(model_path.parent / location, strict=True))
    folders = dict.fromkeys([model_path.parent.resolve(), model_path.resolve().parent])
    if not any(map(file.is_relative_to, folders)):
        raise ValueError(
            f"that is {file}, which is outside {' and '.join(map(str, folders))}; copy or move it "
            "into the model's folder, and refer to it there"
        )
    if not file.is_file():
        raise ValueError(f"{file} is not a regular file")
    return file
