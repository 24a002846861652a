"""The tensors that result when each operator of a graph is given a tactic and formats.

The graph is declared again, producers first. Each operator becomes its tactic's formula, or an
extern that calls its kernel. Where it wants another format than a tensor has, a copy goes between:

    X (LINEAR)  ->  copy (HWC)  ->  tactic 2  ->  copy (LINEAR)  ->  Y

Such a reformat is an ordinary stage, so a schedule can fuse it like any other.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from te.arith import Index
from te.errors import DeclarationError, OperatorError
from te.lang import ConstantOp, ExternOp, Operation, PlaceholderOp, Tensor, dtypes
from te.lang.declare import checked_shape
from te.lang.dtypes import Array
from te.lang.foreign import is_c_function, keep_returned
from te.lang.formats import LINEAR, checked_format
from te.lang.profiles import checked_profile
from te.lang.shapes import size_variables
from te.lang.tensor import input_placeholders, listed_tensors, operations
from te.lang.traps import declared_again
from te.operator.definition import Application, Definition, blamed
from te.operator.graph import (
    applications,
    constant_tensors,
    copy_of,
    graph_nodes,
    reached_without,
    rewired,
)
from te.operator.negotiation import Formats, Negotiation, Offer

# The extents of each output, and the dtype of each.
Signature = tuple[list[list[Index]], list[str]]


class Decision(NamedTuple):
    """An offer, and the format that each input and output has `outside` the operator.

    Wherever the two differ, a reformat lies between them.
    """

    offer: Offer
    outside: Formats

    @property
    def reformat_count(self) -> int:
        return sum(map(str.__ne__, self.outside, self.offer.formats))

    def spelled(self, num_inputs: int) -> list[str]:
        """Each format, or each reformat in the direction of the data: "LINEAR->HWC"."""
        pairs = enumerate(zip(self.outside, self.offer.formats, strict=True))
        return [
            own if outer == own else f"{outer}->{own}" if pos < num_inputs else f"{own}->{outer}"
            for pos, (outer, own) in pairs
        ]


@dataclass
class Realized:
    """`stored` holds the reformatted tensors of formulas, to which a schedule must give formats."""

    outputs: list[Tensor] = field(default_factory=list)
    stored: dict[Tensor, str] = field(default_factory=dict)


def with_tactics(
    tensors: Tensor | Sequence[Tensor],
    tactics: Sequence[int | tuple[int, Sequence[str]]],
    profile: Mapping[Any, Any] | None = None,
) -> Any:
    """The same tensors, computed by a chosen tactic of each operator.

    Evaluate them, or schedule them by hand. If a tactic won the tuning, `kernel.schedule` begins
    with this call.

    Args:
        tensors: A tensor, or a list of them.
        tactics: An entry for each operator behind them, producers first. It is an id, or an id and
            the format of each input and output, by default `"LINEAR"`. A format such as
            `"LINEAR->HWC"` includes a reformat.
        profile: `(min, opt, max)` for each symbolic size, to configure the operators with.

    Returns:
        A tensor, or a list with one for each that was given.

    Raises:
        DeclarationError: There is not one entry for each operator, or the profile is not valid.
        OperatorError: An operator does not offer that tactic in those formats.

    Examples:
        >>> Y = te.ops.max_pool(np.arange(9).reshape(1, 1, 3, 3), 2)
        >>> separable = te.with_tactics(Y, [2])
        >>> te.evaluate(separable).tolist()
        [[[[4, 5], [7, 8]]]]
    """
    outputs = listed_tensors(tensors, "with_tactics")
    nodes, constants = applications(outputs), constant_tensors(outputs)
    if not isinstance(tactics, list | tuple) or len(tactics) != len(nodes):
        raise DeclarationError(
            f"with_tactics needs a list with a tactic for each of "
            f"{[node.operator.name for node in nodes]}, got {tactics!r}"
        )
    variables = size_variables(operations(tensor.op for tensor in outputs))
    ranges = None if profile is None else checked_profile(profile, variables)
    decisions = {
        node: _looked_up(node, Negotiation(node, constants, ranges), entry)
        for node, entry in zip(nodes, tactics, strict=True)
    }
    results = realize(outputs, decisions).outputs
    return results[0] if isinstance(tensors, Tensor) else results


def realize(outputs: Sequence[Tensor], decisions: Mapping[Application, Decision]) -> Realized:
    """Whatever the decisions leave as it was declared stays the very same tensor."""
    new: dict[Tensor, Tensor] = {}
    realized = Realized()
    for node in graph_nodes(outputs):
        if not isinstance(node, Application):
            pairs = zip(node.outputs, rewired(node, new).outputs, strict=True)
            new |= {old: now for old, now in pairs if not old.operator}
        elif node in decisions:
            inputs = [new.get(tensor, tensor) for tensor in node.inputs]
            results = computed(node, decisions[node], inputs, realized.stored)
            new.update(zip(node.outputs, results, strict=True))
    realized.outputs = [new.get(tensor, tensor) for tensor in outputs]
    return realized


def _check_arity(formula: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
    try:
        inspect.signature(formula).bind(*inputs)
    except TypeError:
        raise DeclarationError(
            f"it was given {len(inputs)} inputs, expected {inspect.signature(formula)}"
        ) from None


def declared(
    operator: Definition, formula: Callable[..., Any], inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The outputs of one of an operator's formulas. Each is a tensor of its own."""
    with blamed(operator.name, "its formula"):
        try:
            returned = formula(*inputs)
        except TypeError:
            _check_arity(formula, inputs)
            raise
        results = listed_tensors(returned, "the result of a formula")
        if not results:
            raise DeclarationError("it has 0 outputs, expected at least 1")
        if strays := input_placeholders(reached_without(results, inputs)):
            raise DeclarationError(f"it reads '{strays[0].name}', which is not one of its inputs")
    outputs: list[Tensor] = []
    for tensor in results:
        is_taken = tensor in inputs or tensor in outputs
        needs_copy = is_taken or isinstance(tensor.op, PlaceholderOp | ConstantOp)
        outputs.append(copy_of(tensor, operator.name) if needs_copy else tensor)
    return tuple(outputs)


@declared_again()
def signature(operator: Definition, inputs: Sequence[Tensor]) -> Signature:
    """The extents and the dtype that an operator states for each output."""
    with blamed(operator.name, "output_shapes"):
        shapes = [checked_shape(x, "an output") for x in operator.output_shapes(*inputs)]
    with blamed(operator.name, "output_types"):
        types = list(map(dtypes.canonical, operator.output_types(*inputs)))
        if not shapes or len(shapes) != len(types):
            raise DeclarationError(
                f"it gives {len(shapes)} output shapes and {len(types)} types, expected as many "
                "of each, and at least 1"
            )
    return shapes, types


def check_outputs(
    operator: Definition, source: str, outputs: Sequence[Tensor], wanted: Signature
) -> None:
    given = _signature_of(outputs)
    if given != wanted:
        found, expected = (", ".join(map("{1}{0}".format, *x)) for x in (given, wanted))
        raise OperatorError(f"{operator.name}: {source} gives {found}, expected {expected}")


def _signature_of(tensors: Sequence[Tensor]) -> Signature:
    return [list(x.extents) for x in tensors], [x.dtype for x in tensors]


def computed(
    node: Application, decision: Decision, inputs: Sequence[Tensor], stored: dict[Tensor, str]
) -> list[Tensor]:
    offer, count = decision.offer, len(inputs)
    moved = {pos for pos, name in enumerate(decision.outside) if name != offer.formats[pos]}
    inner = [
        copy_of(tensor, f"{tensor.name}.{offer.formats[pos]}") if pos in moved else tensor
        for pos, tensor in enumerate(inputs)
    ]
    if offer.is_external:
        inner += _external(node, offer, inner)
    elif offer.tactic.id == 0 and tuple(inner) == node.inputs:
        inner += node.outputs
    else:
        assert offer.tactic.formula
        with declared_again():
            inner += declared(offer.operator, offer.tactic.formula, inner)
        source = f"tactic {offer.tactic.id}"
        check_outputs(offer.operator, source, inner[count:], _signature_of(node.outputs))
    if not offer.is_external:
        inner[count:] = _stored_apart(inner[count:], offer.formats[count:])
        stored |= {inner[pos]: offer.formats[pos] for pos in sorted(moved)}
    return [
        copy_of(inner[pos], tensor.name) if pos in moved else inner[pos]
        for pos, tensor in enumerate(node.outputs, count)
    ]


def _stored_apart(outputs: Sequence[Tensor], formats: Formats) -> list[Tensor]:
    """The outputs of one compute share a layout, so one that differs needs a stage of its own."""
    shared: dict[Operation, str] = {}
    return [
        tensor if shared.setdefault(tensor.op, name) == name else copy_of(tensor, tensor.name)
        for tensor, name in zip(outputs, formats, strict=True)
    ]


def _external(node: Application, offer: Offer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The workspace is one more output, which nothing reads."""
    name, kernel = offer.operator.name, offer.tactic.kernel
    assert kernel is not None
    function = kernel if is_c_function(kernel) else ExternalTactic(name, offer.tactic.id, kernel)
    shapes, types = _signature_of(node.outputs)
    shapes, types = [*shapes, [offer.workspace]], [*types, "uint8"]
    op = ExternOp(name, inputs, shapes, types, function, [*offer.formats, LINEAR])
    for result, tensor in zip(op.outputs, node.outputs, strict=False):
        result.name = tensor.name
    return op.outputs[:-1]


@dataclass(frozen=True)
class ExternalTactic:
    """An operator's kernel as the function of an extern."""

    operator: str
    tactic: int
    kernel: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return f"tactic{self.tactic}"

    def __call__(self, inputs: list[Array], outputs: list[Array]) -> None:
        *results, workspace = outputs
        with blamed(self.operator, f"tactic {self.tactic}"):
            keep_returned(self.kernel(inputs, results, workspace), results, self.operator)


def _looked_up(node: Application, negotiation: Negotiation, entry: Any) -> Decision:
    tensors, name = (*node.inputs, *node.outputs), node.operator.name
    match entry:
        case int(wanted):
            spelled = [LINEAR] * len(tensors)
        case [int(wanted), [*spelled]] if len(spelled) == len(tensors):
            pass
        case _:
            raise OperatorError(
                f"{name}: its tactic is {entry!r}, expected an id, or an id and "
                f"{len(tensors)} formats"
            )
    inside, outside = [], []
    for pos, (text, tensor) in enumerate(zip(spelled, tensors, strict=True)):
        ends = [checked_format(part, tensor.ndim) for part in str(text).split("->", 1)]
        ends = ends if pos < len(node.inputs) else ends[::-1]
        outside.append(ends[0])
        inside.append(ends[-1])
    offers = negotiation.offers(tuple(inside)) if negotiation.supports(tuple(inside)) else []
    for offer in offers:
        if offer.tactic.id == wanted:
            return Decision(offer, tuple(outside))
    raise OperatorError(
        f"{name}: in the formats {inside} it offers the tactics "
        f"{[offer.tactic.id for offer in offers]}, not {wanted}"
    )
