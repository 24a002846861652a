"""`tuner.jit`, and the functions that it makes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, overload

from targets import Kernel
from targets.llvm.executable import aligned_empty
from te.lang import Tensor, dtypes
from te.lang.shapes import as_array
from tuner.options import Algorithms, Options
from tuner.records.database import Location
from tuner.search.budget import Budget
from tuner.tracing.overloads import Overloads, sorted_arguments
from tuner.tracing.traced import Spec


class JitFunction:
    """A function of arrays, which `tuner.jit` has made of one of tensors.

    It can be pickled if the function can, and is then compiled again where it is called.

    Examples:
        >>> twice = tuner.jit(lambda X: te.ops.multiply(X, 2))
        >>> twice(np.arange(3)), len(twice.kernels)
        (array([0, 2, 4]), 1)
    """

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._overloads = Overloads(function, options)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        arrays, rest = sorted_arguments(args, keywords)
        torch = sys.modules.get("torch")
        if torch is not None and any(isinstance(x, torch.Tensor) for x in arrays):
            from tuner.tracing import pytorch

            return pytorch.apply(self._overloads.name, args, keywords)
        if any(isinstance(x, Tensor) for x in arrays):
            return self._overloads.function(*args, **keywords)
        function, arrays = (
            self._overloads.find(rest),
            [as_array(x, "an argument", "") for x in arrays],
        )
        specs = tuple([Spec(x.shape, _dtype_name(x.dtype)) for x in arrays])
        kernel, used, shapes = function.ready(specs, arrays, self._overloads.options.target)
        outputs = [aligned_empty(*x) for x in shapes]
        kernel(*[arrays[n] for n in used], *outputs)
        return outputs[0] if function.returns_one else tuple(outputs)

    @property
    def kernels(self) -> list[Kernel]:
        """Those that it has compiled so far, with those of its gradients.

        Examples:
            >>> tuner.jit(te.ops.relu).kernels
            []
        """
        return [x.kernel for function in self._overloads.everything() for x in function.compiled]

    def explain(self) -> str:
        """Describe what has been compiled.

        Returns:
            For each kernel, its parameters, where its schedule came from, and that schedule.

        Examples:
            >>> relu = tuner.jit(te.ops.relu)
            >>> _ = relu(np.ones(4))
            >>> relu.explain().splitlines()[0]
            'relu(x: float64[4]) -> float64[4]'
        """
        parts = []
        for function in self._overloads.everything():
            for (inputs, outputs), _, kernel in function.compiled:
                given = ", ".join(f"{x.name}: {x.dtype}{list(x.shape)}" for x in inputs)
                results = ", ".join(f"{x.dtype}{list(x.shape)}" for x in outputs)
                signature = f"{function.options.name}({given}) -> {results}"
                parts.append(f"{signature}\n# {kernel.origin}\n{kernel.schedule}")
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"tuner.jit({self._overloads.options.name})"

    def __reduce__(self) -> Any:
        """One that has taken its function's name is found by that, as a function is."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return JitFunction, (self._overloads.function, self._overloads.options)


@overload
def jit(function: Callable[..., Any], /) -> JitFunction: ...


@overload
def jit(
    *,
    seconds: float = 0,
    target: str = "llvm",
    db: Location = None,
    algorithms: Algorithms | None = None,
) -> Callable[[Callable[..., Any]], JitFunction]: ...


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    seconds: float = 0,
    target: str = "llvm",
    db: Location = None,
    algorithms: Algorithms | None = None,
) -> Any:
    """A decorator that turns a function of tensors into a function of arrays.

    It is compiled when it is first called, for the arrays' shapes and dtypes and the values of its
    other arguments. NumPy's arrays give NumPy's. PyTorch's tensors give PyTorch's, with gradients.

    Args:
        function: It takes `te` tensors in place of arrays, and returns one or several.
        seconds: How long to tune each kernel that is not on record. With 0 it takes the default.
        target: For arrays on the host. PyTorch's tensors on a GPU are computed there.
        db: The database. By default `$TUNE_DB`, else one in your data folder.
        algorithms: Those that operators' tactics may belong to, such as `"direct"`.

    Returns:
        A `tuner.JitFunction`; or without `function`, a decorator that gives one.

    Examples:
        >>> @tuner.jit
        ... def norms(X):
        ...     k = te.reduce_axis((0, X.shape[1]))
        ...     return te.compute(X.shape[:1], lambda i: te.sqrt(te.sum(X[i, k] ** 2, axis=k)))
        >>> norms(np.array([[3.0, 4.0]]))
        array([5.])
    """
    options = Options(target, db, algorithms=algorithms, seconds=Budget.of(seconds, None).seconds)

    def decorate(function: Callable[..., Any]) -> JitFunction:
        name = getattr(function, "__name__", type(function).__name__)
        return JitFunction(function, replace(options, name=name))

    return decorate if function is None else decorate(function)


_dtype_name = functools.cache(dtypes.canonical)
