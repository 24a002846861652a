"""How a function that declares a formula becomes an operator.

    @built_in(inputs=2)
    def gather(x, indices, axis=0): ...

A call `gather(X, I, axis=1)` then makes a `BuiltIn` with the settings `{"axis": 1}`, and applies it
to `X` and `I`. The result remembers both, so a network's compiler can declare it again on others.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np

from te.lang import ComputeOp, Tensor
from te.lang.dlpack import from_dlpack, is_foreign_tensor
from te.lang.expr import Expr
from te.lang.indexing import as_index
from te.lang.traps import warn_of_traps
from te.operator.definition import Descriptors, Tactic, blamed
from te.operator.operator import Operator, as_tensor
from te.operator.repeats import applied_once, original_of
from te.ops.checks import expect

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
# A tensor, or an array that becomes a constant.
Operand = Any

Alternatives = Callable[["BuiltIn", Descriptors], Sequence[Tactic]]


@dataclass(frozen=True, eq=False, repr=False)
class BuiltIn(Operator):
    """A function, with its attributes bound. `roles` has the parameter that each input is for."""

    function: Callable[..., Any]
    roles: tuple[str, ...]
    settings: Mapping[str, Any]
    alternatives: Alternatives | None = None
    takes_list: bool = False
    is_elementwise: bool = False
    unsuitable: Callable[..., Collection[str]] | None = None

    @functools.cached_property
    def name(self) -> str:
        return self.function.__name__

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.settings

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for operators that mean the same."""
        return self.function, self.roles, hashable(tuple(self.settings.items()))

    @property
    def _ignores_formats(self) -> bool:
        return self.alternatives is None

    def __call__(self, *inputs: Any) -> Any:
        return applied_once(self, inputs, super().__call__)

    def formula(self, *inputs: Tensor) -> Any:
        return self.through(self.function, *inputs)

    def through(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """Call a function that has the same parameters."""
        wanted = f"{len(self.roles)} ({', '.join(self.roles)})"
        names = [tensor.name for tensor in inputs]
        expect(len(inputs) == len(self.roles), f"the number of inputs {names}", len(inputs), wanted)
        if self.takes_list:
            return function(list(inputs), **self.settings)
        return function(**dict(zip(self.roles, inputs, strict=True)), **self.settings)

    def supports_format_combination(self, pos: int, in_out: Descriptors, num_inputs: int) -> bool:
        """A formula reads and writes each of its tensors in whatever format that has."""
        return True

    def tactics(self, inputs: Descriptors, outputs: Descriptors) -> Sequence[Tactic]:
        others = self.alternatives(self, inputs) if self.alternatives else []
        return [Tactic(1, "direct", formula=self.formula), *others] if others else []

    def unsuitable_algorithms(self, *inputs: Tensor) -> Collection[str]:
        return self.unsuitable(*inputs) if self.unsuitable else ()

    def metadata(self) -> str:
        defaults = inspect.signature(self.function).parameters
        given = {k: repr(v) for k, v in self.settings.items()}
        return ", ".join(f"{k}={v}" for k, v in given.items() if v != repr(defaults[k].default))


def built_in(
    inputs: int = 1,
    alternatives: Alternatives | None = None,
    *,
    takes_list: bool = False,
    is_elementwise: bool = False,
    unsuitable: Callable[..., Collection[str]] | None = None,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """The first `inputs` parameters are operands, and the rest are attributes.

    An operand that is left out, or given as a Python number, is an attribute too. An operator
    `is_elementwise` if it treats all elements alike, and so means the same in any order of axes.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)
        operands = list(signature.parameters.values())[:inputs]

        @functools.wraps(function)
        def apply(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = [
                (x.name, bound.arguments[x.name])
                for x in operands
                if not _is_attribute(x, bound.arguments[x.name])
            ]
            settings = {k: _plain(x) for k, x in bound.arguments.items() if k not in dict(given)}
            if takes_list and isinstance(given[0][1], list | tuple):
                given = [(given[0][0], value) for value in given[0][1]]
            roles = tuple(role for role, _ in given)
            operator = BuiltIn(
                function, roles, settings, alternatives, takes_list, is_elementwise, unsuitable
            )
            with blamed(operator.name, "its call"):
                tensors = [as_tensor(value, role) for role, value in given]
            result: Result = operator(*tensors)
            if is_elementwise and isinstance(result, Tensor) and isinstance(result.op, ComputeOp):
                warn_of_traps(result.op.outputs, original_of(result.op).body)
            return result

        return apply

    return decorate


def hashable(value: Any) -> Hashable:
    """Equal for attributes that mean the same."""
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, Tensor):
        return id(value)
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    is_number = isinstance(value, int | float)
    return as_index(value) if isinstance(value, Expr) else repr(value) if is_number else value


def _is_attribute(parameter: inspect.Parameter, value: object) -> bool:
    if value is None:
        return parameter.default is None
    return type(value) in (bool, int, float) and "float" in str(parameter.annotation)


def _plain(value: Any) -> Any:
    """An attribute as Python values that cannot change, however it was given."""
    if is_foreign_tensor(value):
        value = from_dlpack(value)
    if isinstance(value, np.ndarray | np.generic) and np.ndim(value) <= 2 and np.size(value) <= 64:
        return _plain(value.tolist())
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else value
