"""The pycuda arrays that calls allocate. Importing this imports pycuda."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from pycuda.gpuarray import GPUArray, to_gpu

from targets.cuda.context import Context
from targets.cuda.driver import LEGACY_STREAM
from targets.cuda.stream import Stream
from te.lang import dtypes


def _in_its_context(method: Callable[..., Any]) -> Any:
    """What the method gives, such as a view, knows the context too."""

    @functools.wraps(method)
    def wrapper(self: Result, *args: Any, **keywords: Any) -> Any:
        if (context := vars(self).get("context")) is None:  # pycuda has made it, as for `y + 1`
            return method(self, *args, **keywords)
        with context:
            found = method(self, *args, **keywords)
        if type(found) is GPUArray:
            found.__class__, found.context = Result, context
        return found

    return wrapper


class Result(GPUArray):  # type: ignore[misc]
    """Any thread can read it, write it, take views of it and drop it, whatever context it has."""

    context: Context

    @_in_its_context
    def get(self, *args: Any, **keywords: Any) -> Any:
        """A daemon thread that is in pycuda's own copy at exit aborts the process."""
        if args or keywords or not (self.flags.c_contiguous and hasattr(self, "context")):
            return super().get(*args, **keywords)
        array = np.empty(self.shape, self.dtype)
        Stream(self.context, LEGACY_STREAM).download(array, self.gpudata)
        return array

    set = _in_its_context(GPUArray.set)
    reshape = _in_its_context(GPUArray.reshape)
    squeeze = _in_its_context(GPUArray.squeeze)
    transpose = _in_its_context(GPUArray.transpose)
    view = _in_its_context(GPUArray.view)
    __getitem__ = _in_its_context(GPUArray.__getitem__)

    def __reduce__(self) -> Any:
        """As pycuda has it for its own class alone."""
        return to_gpu, (self.get(),)


def maker(shape: tuple[int, ...], dtype: str) -> Callable[[Any, Context], Any]:
    """Like all of pycuda's, its arrays are in turn with the default stream."""
    members: dict[str, Any] = {}

    def make(_: Any, context: Context) -> Any:
        if not members:  # `GPUArray.__init__` takes longer than all the rest of a call
            with context:
                members.update(vars(GPUArray(shape, dtypes.to_numpy(dtype), gpudata=0)))
        memory = context.borrow(LEGACY_STREAM, members["nbytes"])
        made = object.__new__(Result)
        made.__dict__ = {**members, "gpudata": memory, "context": context}
        return made, (None, memory, (context, LEGACY_STREAM))

    return make
