"""The converter of each ONNX operator. Its signature says what it takes, and so what is supported.

Inputs come by position and attributes by name, so one parameter serves an `axes` that was an
attribute in old opsets and is an input in new ones. Annotations have a meaning:

    Static          an input whose value decides shapes; it arrives as numbers, or a tuple of them
    Literal[...]    an attribute, of which only these values are supported
    Dtype           an attribute that is an ONNX element type; it arrives as the name of a dtype
    Seed            an attribute without which each import draws other numbers
    Context         filled in by the importer

The onnx package has no schemas for ONNX Runtime's own operators, so there the signature is the
schema too; see `schemas.declared`.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from te.lang.expr import as_expr
from te.lang.indexing import as_extent
from tuner.network.onnx.relations import Relations
from tuner.network.onnx.static import SizeArithmetic
from tuner.network.onnx.surroundings import Surroundings

Static = Annotated[Any, "static"]
Dtype = Annotated[Any, "dtype"]
Seed = Annotated[float | None, "seed"]
Function = TypeVar("Function", bound=Callable[..., Any])


class Interface(NamedTuple):
    """The shapes that a model states for its outputs, and whether it is compiled with `state=`."""

    shapes: Mapping[str, Sequence[Any]]
    has_state: bool = False


class Context(NamedTuple):
    """`outputs` has the names that the node declares, whether or not anything reads them."""

    opset: int
    input_dtypes: list[str]
    outputs: Sequence[str]
    relations: Relations
    interface: Interface
    around: Surroundings

    def assume_at_most(self, a: Any, b: Any) -> None:
        """Inputs at which the first extent is the greater are refused."""
        self.relations.assume(as_extent(b, "an extent") - as_extent(a, "an extent"))

    def decide(self, condition: Any) -> bool:
        """A condition on sizes that they leave open is assumed to be as at their typical values."""
        return SizeArithmetic(self.relations).decide(as_expr(condition))

    def extent(self, formula: Any) -> Any:
        """The plainest form of a whole number that follows from sizes, perhaps through floats."""
        return SizeArithmetic(self.relations).extent(as_expr(formula))


class Converter:
    def __init__(self, function: Callable[..., Any], types: str = "") -> None:
        self.function = function
        self.types = types

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The annotation of each, by name."""
        signature = inspect.signature(self.function, eval_str=True)
        return {name: parameter.annotation for name, parameter in signature.parameters.items()}

    def is_static(self, position: int) -> bool:
        return Static in list(self.parameters.values())[position : position + 1]

    def choices(self, attribute: str) -> tuple[Any, ...]:
        """The values that are supported, or none if all are."""
        annotation = self.parameters[attribute]
        return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()


CONVERTERS: dict[str, Converter] = {}
# Those that take over where a `Static` input depends on data, or on sizes in too intricate a way.
FROM_DATA: dict[str, Converter] = {}


def converts(op_type: str, types: str = "") -> Callable[[Function], Function]:
    """An operator outside the standard is named with its domain, and gives its `types`.

    Those have a word for each input and each output, as in "T S T? -> T". Equal words are equal
    dtypes, `?` marks an input that may be left out, and `...` stands for any further ones.
    """

    def register(function: Function) -> Function:
        CONVERTERS[op_type] = Converter(function, types)
        return function

    return register


def converts_data(op_type: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FROM_DATA[op_type] = Converter(function)
        return function

    return register
