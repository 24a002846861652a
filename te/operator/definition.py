"""What the author of an operator writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from te.errors import DeclarationError, OperatorError
from te.lang import Tensor
from te.lang.dtypes import Array
from te.lang.formats import formats_of_rank
from te.lang.tensor import listed_tensors

DIRECT = "direct"


@dataclass(frozen=True)
class Descriptor:
    """An input or an output of an operator, in one format, as its methods are told of it.

    Attributes:
        name: The tensor's name.
        dtype: Its elements' type.
        format: How it is stored, such as `"LINEAR"` or `"HWC"`. A constant is always `"LINEAR"`.
        shape: Its logical shape, with -1 for each symbolic extent.
        min: Its least shape in the profile. Without a profile, this and the next two hold the
            symbolic extents themselves.
        opt: The shape that is tuned for.
        max: Its greatest shape in the profile.
        is_constant: Whether it is known at build. If all inputs are, none counts as constant.

    Examples:
        >>> class Negate(te.Operator):
        ...     def formula(self, x):
        ...         return te.compute(x.shape, lambda i: -x[i])
        ...
        ...     def configure(self, inputs, outputs):
        ...         print(inputs[0].name, inputs[0].format, inputs[0].shape, inputs[0].max)
        >>> n = te.var("n")
        >>> _ = te.with_tactics(Negate()(te.placeholder((n,), name="X")), [0], {n: (1, 8, 64)})
        X LINEAR (-1,) (64,)
    """

    name: str
    dtype: str
    format: str
    shape: tuple[int, ...]
    min: tuple[Any, ...]
    opt: tuple[Any, ...]
    max: tuple[Any, ...]
    is_constant: bool


@dataclass(frozen=True)
class Tactic:
    """One way to compute an operator: a formula to be scheduled, or an external kernel.

    Attributes:
        id: A number that no other tactic of the operator has. 0 is reserved for the default.
        name: Its name in reports.
        formula: A function like `Operator.formula`, whose schedule the tuner searches for.
        kernel: In place of that, a function like `Operator.run`, or a `ctypes` function that gets
            the address of each input, each output and the workspace, then the symbolic sizes.
        algorithm: A name by which users can turn it off, as when it treats NaN in another way.

    Examples:
        >>> def by_adding(x):
        ...     return te.compute(x.shape, lambda i: x[i] + x[i])
        >>> te.Tactic(1, "adding", formula=by_adding).algorithm
        'direct'
    """

    id: int
    name: str = ""
    _: KW_ONLY
    formula: Callable[..., Any] | None = None
    kernel: Callable[..., Any] | None = None
    algorithm: str = DIRECT


Descriptors = Sequence[Descriptor]


class Definition:
    """The members of `te.Operator` that a subclass may override, and that a build asks."""

    version: str = "1"
    format_combination_limit: int = 100

    @property
    def _ignores_formats(self) -> bool:
        """Whether it is known to take any, and to be the same one formula in all."""
        return False

    @cached_property
    def name(self) -> str:
        """Its name in messages and records. By default that of its class."""
        return type(self).__name__

    @property
    def attributes(self) -> Mapping[str, Any]:
        """What it was created with, for records. By default the instance's public attributes."""
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "name"}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.attributes.items())})"

    def formula(self, *inputs: Any) -> Any:
        """What the operator means, which is also its tactic 0.

        Args:
            *inputs: A tensor for each input, on logical axes whatever its format.

        Returns:
            The output tensor, or a list of them. They may read no placeholder but the inputs.

        Examples:
            >>> class Twice(te.Operator):
            ...     def formula(self, x):
            ...         return te.compute(x.shape, lambda *i: 2 * x[i])
        """
        raise DeclarationError("it needs a formula, or else output_shapes and output_types")

    def output_shapes(self, *inputs: Any) -> Sequence[Sequence[Any]]:
        """The shape of each output. By default it comes from the formula.

        Args:
            *inputs: A tensor for each input.

        Returns:
            A list of shapes, which may be arithmetic on the inputs' extents.

        Examples:
            >>> class RowMedians(te.Operator):
            ...     def output_shapes(self, x):
            ...         return [x.shape[:-1]]
        """
        return [tensor.shape for tensor in listed_tensors(self.formula(*inputs), "formula")]

    def output_types(self, *inputs: Any) -> Sequence[str]:
        """The dtype of each output. By default it comes from the formula.

        Args:
            *inputs: A tensor for each input.

        Returns:
            A list of dtypes.

        Examples:
            >>> class ArgSort(te.Operator):
            ...     def output_types(self, x):
            ...         return ["int64"]
        """
        return [tensor.dtype for tensor in listed_tensors(self.formula(*inputs), "formula")]

    def gradient(self, inputs: Any, outputs: Any, heads: Any) -> Sequence[Tensor | None]:
        """Its own gradient, for `te.gradient`. By default that of its formula is taken.

        Args:
            inputs: A tensor for each input.
            outputs: The tensors that it returned for those.
            heads: The gradient of each output. It is zeros for one that nothing uses.

        Returns:
            For each input, a tensor of its shape and dtype; or None, which stands for zeros.

        Examples:
            >>> class Round(te.Operator):
            ...     def formula(self, x):
            ...         return te.compute(x.shape, lambda *i: te.round(x[i]))
            ...
            ...     def gradient(self, inputs, outputs, heads):  # straight through
            ...         return heads
        """
        raise DeclarationError("it has no gradient of its own")

    def supports_format_combination(self, pos: int, in_out: Descriptors, num_inputs: int) -> bool:
        """Whether one tensor may have a format, given the formats of those before it.

        By default all share one format, but for constants and tensors of under 3 dimensions.

        Args:
            pos: The tensor in question. Inputs are numbered first, then outputs.
            in_out: The tensors from 0 to `pos`. The earlier ones have been accepted.
            num_inputs: The number of inputs, and so the position of the first output.

        Returns:
            Whether `in_out[pos]` is accepted.

        Examples:
            >>> class ChannelsLast(te.Operator):
            ...     def supports_format_combination(self, pos, in_out, num_inputs):
            ...         return in_out[pos].format == "HWC"
        """
        choosers = (x for x in in_out if not x.is_constant and formats_of_rank(len(x.shape))[1:])
        return len({x.format for x in choosers}) <= 1

    def configure(self, inputs: Descriptors, outputs: Descriptors) -> None:
        """Prepare for one combination of formats and one profile.

        Each gets its own shallow copy of the operator, which is then asked for its tactics and
        runs them. So this may set attributes for the other methods.

        Args:
            inputs: A descriptor for each input.
            outputs: One for each output.

        Examples:
            >>> class ChannelMedians(te.Operator):
            ...     def configure(self, inputs, outputs):
            ...         self._axis = -1 if inputs[0].format == "HWC" else 1
        """

    def tactics(self, inputs: Descriptors, outputs: Descriptors) -> Sequence[Tactic]:
        """The ways to compute the operator as it is configured. The tuner times them.

        Args:
            inputs: A descriptor for each input.
            outputs: One for each output.

        Returns:
            A list of `te.Tactic`. Only if it is empty, as by default, is tactic 0 used.

        Examples:
            >>> class Blur(te.Operator):
            ...     def tactics(self, inputs, outputs):
            ...         square = te.Tactic(1, "square", formula=self.formula)
            ...         return [square, te.Tactic(2, "separable", formula=self.separable)]
        """
        return []

    def unsuitable_algorithms(self, *inputs: Any) -> Collection[str]:
        """The algorithms to use on these tensors only if the caller names them in `algorithms=`.

        Args:
            *inputs: A tensor for each input. A constant's values can be examined.

        Returns:
            Names that its tactics have as their `algorithm`. By default none.

        Examples:
            >>> class Filter(te.Operator):
            ...     def unsuitable_algorithms(self, x, taps):
            ...         return ["fft"] if x.dtype == "float16" else []
        """
        return ()

    def workspace_size(self, inputs: Descriptors, outputs: Descriptors, tactic: int) -> Any:
        """The scratch memory that a tactic's kernel needs.

        Args:
            inputs: A descriptor for each input.
            outputs: One for each output.
            tactic: The tactic's id.

        Returns:
            Enough bytes for the shapes in `max` and all smaller ones. By default 0.

        Examples:
            >>> class Sort(te.Operator):
            ...     def workspace_size(self, inputs, outputs, tactic):
            ...         return 4 * inputs[0].max[-1]
        """
        return 0

    def run(self, inputs: list[Array], outputs: list[Array], workspace: Array) -> Any:
        """The kernel of tactic 0, for an operator that has no formula.

        Args:
            inputs: A read-only array for each input, in its format.
            outputs: An array to fill for each output, padding included.
            workspace: The bytes that `workspace_size` asked for, as uint8.

        Returns:
            None if it has filled `outputs`, or else their values.

        Examples:
            >>> class Sort(te.Operator):
            ...     def run(self, inputs, outputs, workspace):
            ...         return np.sort(inputs[0])
        """
        raise DeclarationError("it needs a formula, a tactic or a run method")

    def cache_id(self) -> str | None:
        """The text under which the timings of its external kernels are recorded.

        Returns:
            Text that is equal exactly for equal attributes. With None, the default, nothing is
            recorded, and competing kernels are timed at every build.

        Examples:
            >>> class TopK(te.Operator):
            ...     def cache_id(self):
            ...         return f"k={self.k}"
        """
        return None

    def metadata(self) -> str | None:
        """A description of its attributes, for reports. It is no part of any key.

        Returns:
            Text, or by default None.

        Examples:
            >>> class TopK(te.Operator):
            ...     def metadata(self):
            ...         return f"the {self.k} largest"
        """
        return None


@dataclass(frozen=True, eq=False)
class Application:
    """One call of an operator: a node of the graph that tensors form."""

    operator: Definition
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    inner: tuple[Application | None, ...] = ()  # the call in its formula that gave each output

    def inside(self, output: Tensor) -> Application | None:
        return dict(zip(self.outputs, self.inner, strict=False)).get(output)


def overrides(operator: Definition, method: str) -> bool:
    return getattr(getattr(operator, method), "__func__", None) is not getattr(Definition, method)


@contextmanager
def blamed(operator: str, place: str) -> Iterator[None]:
    """Whatever the operator's own code raises gets the operator's name."""
    try:
        yield
    except DeclarationError as error:
        cause = error.__cause__ if isinstance(error, OperatorError) else error
        raise OperatorError(f"{operator}: {error}") from cause
    except Exception as error:
        raise OperatorError(
            f"{operator}: {place} raised {type(error).__name__}: {error}"
        ) from error
