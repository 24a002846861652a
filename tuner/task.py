"""A task: a workload, with the caller's options, for one device and one shape profile.

It is what a search tunes, and what a record is kept for. The task asks each operator in the
workload which tactics it offers in which formats, as TensorRT asks a plugin, and combines the
answers into variants.

All combinations would be too many, so operators vary one at a time. Two convolutions with the
tactics a, b and c give (a, a), (b, a), (c, a), (a, b) and (a, c). If (b, a) and (a, c) both beat
(a, a), then `merged` makes (b, c).
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from targets.device import Device
from te.errors import FormatsRefused, OperatorError
from te.lang.formats import LINEAR
from te.lang.profiles import Profile
from te.lang.tensor import Tensor
from te.operator.definition import Application, blamed
from te.operator.graph import applications, constant_tensors
from te.operator.negotiation import Negotiation, Offer, unsuitable_algorithms
from te.operator.realize import Decision
from te.operator.report import attributes_of
from tuner.errors import FailedCheck, TuningError
from tuner.options import Options
from tuner.records.schema import Entry, StoredVariant
from tuner.variants import Variant
from tuner.workload import Workload

_MAX_FORMAT_CHOICES, _MAX_VARIANTS = 100, 1000
# Analysis takes time too. Variants beyond this many stay in the order in which they were offered.
_ESTIMATED_VARIANTS = 9
_NEAREST_TO_ROOFLINE = 1.2  # that the estimate of a default comes

ArgumentFormats = Mapping[Tensor, str]  # a format for each argument
Menu = dict[Hashable, Decision]  # what one operator might do, under the names that `picks` uses


class Task:
    """`workload` is at the profile's opt, and its key covers the options that restrict kernels."""

    def __init__(
        self, workload: Workload, options: Options, device: Device, profile: Profile
    ) -> None:
        self.options, self.device, self.profile = options, device, profile
        workload = workload.at(profile.opt) if profile else workload
        self._args = workload.args
        nodes = [] if options.is_guided else applications(workload.outputs)
        constants = constant_tensors(workload.outputs) if nodes else set()
        callers = {tensor: options.formats_of(tensor) for tensor in self._args}
        self._offers: dict[Application, list[Offer]] = {}
        self._withheld: dict[Application, set[int]] = {}
        for node in nodes:
            negotiation = Negotiation(node, constants, profile or None)
            combinations = negotiation.combinations(callers, options.direct_io)
            offers = [x for formats in combinations for x in negotiation.offers(formats)]
            self._withheld[node] = self._unsuitable(node, offers)
            suitable = [x for x in offers if x.tactic.id not in self._withheld[node]]
            self._offers[node] = self._allowed(node, suitable)
        self._cache_ids = {node: _cache_id(node) for node in nodes if self._has_kernels(node)}
        self._kinds = {node: self._kind(node, constants) for node in nodes}
        self.workload = workload.asked(self._description(workload))
        self.new_variant = partial(Variant, self.workload, device, profile, options.max_workspace)

    @cached_property
    def offered(self) -> list[Variant]:
        """For each choice of formats, every operator's first tactic, and each single departure."""
        variants = itertools.chain.from_iterable(map(self._variants_within, self._format_choices()))
        found = sorted(itertools.islice(variants, _MAX_VARIANTS), key=lambda x: x.reformat_count)
        if not found:
            names = ", ".join(dict.fromkeys(node.operator.name for node in self._offers))
            raise FormatsRefused(
                f"{names}: no choice among the given formats suits all of them, and direct I/O "
                "forbids a reformat"
            )
        return found

    @cached_property
    def variants(self) -> list[Variant]:
        """The most promising first, by analysis. The first is the default."""
        fewest = self.offered[0].reformat_count
        leaders = [x for x in self.offered if x.reformat_count == fewest][:_ESTIMATED_VARIANTS]
        # Nothing is known of an external kernel, but that its operator offered it in this order.
        if len(leaders) == 1 or any(variant.is_external for variant in leaders):
            return self.offered
        hopeful = sorted(leaders, key=lambda x: x.least_seconds)
        seconds = {x: x.rough_seconds for x in leaders if not self._is_hopeless(x, hopeful[0])}
        ranked = sorted(seconds, key=seconds.__getitem__)
        return list(dict.fromkeys([self.merged(seconds), *ranked, *hopeful, *self.offered]))

    def defaults(self, failed: Mapping[Entry, str]) -> Iterator[tuple[Variant, str]]:
        """Each variant with its default trace, but for those that have `failed` their checks."""
        faults = []
        for variant in self.variants:
            _, entry = variant.default
            if fault := failed.get(entry):
                faults.append(fault)
            else:
                yield variant, entry.trace
        if len(faults) == len(self.variants):
            raise FailedCheck(
                f"the default schedule failed its last check: {faults[0]}. Tuning checks it again"
            )

    @property
    def unrecordable(self) -> str | None:
        """Why nothing is recorded, if external kernels compete and have no cache ID."""
        names = (node.operator.name for node, given in self._cache_ids.items() if given is None)
        name = next(names, None) if self._cache_ids and len(self.offered) > 1 else None
        return name and f"{name} has no cache ID"

    def merged(self, seconds: Mapping[Variant, float]) -> Variant:
        """The best of these variants, with whatever else has paid for other operators."""
        best = min(seconds, key=seconds.__getitem__)
        alike = [variant for variant in seconds if variant.formats == best.formats]
        first = min((seconds[variant] for variant in alike if not variant.picks), default=math.inf)
        picks: dict[Hashable, Hashable] = {}
        for variant in sorted(alike, key=seconds.__getitem__, reverse=True):
            picks |= variant.picks if seconds[variant] <= first else {}
        if picks == best.picks:
            return best
        return self._variant(best.formats, self._menus(best.formats), picks)

    def recalled(self, stored: StoredVariant) -> Variant | None:
        """The variant that a record describes, if it is still offered, and is still the same."""
        if not stored.id:
            return next((x for x in self.offered if x.is_plain), None)
        if len(stored.choices) != len(self._offers) or len(stored.formats) != len(self._args):
            return None
        formats, decisions = dict(zip(self._args, stored.formats, strict=True)), {}
        if any(name not in self.options.formats_of(x) for x, name in formats.items()):
            return None
        for node, choice in zip(self._offers, stored.choices, strict=True):
            for decision in self._decisions(node, formats):
                spelled = tuple(decision.spelled(len(node.inputs)))
                if (decision.offer.tactic.id, spelled) == (choice.tactic, choice.formats):
                    decisions[node] = decision
                    break
            else:
                return None
        variant = self.new_variant(formats, decisions)
        return variant if variant.id == stored.id else None

    def withholds(self, stored: StoredVariant) -> bool:
        """Whether it has a tactic that does not suit these constants, though it may suit others."""
        pairs = zip(self._withheld.values(), stored.choices, strict=False)
        return any(choice.tactic in withheld for withheld, choice in pairs)

    def _is_hopeless(self, variant: Variant, rival: Variant) -> bool:
        """By its roofline, if the rival's own has held, and only one operator has a choice."""
        if variant is rival or len({kind for x in self.offered for kind in x.picks}) > 1:
            return False
        bound = _NEAREST_TO_ROOFLINE * variant.least_seconds
        return rival.least_seconds <= rival.rough_seconds < bound

    def _unsuitable(self, node: Application, offers: list[Offer]) -> set[int]:
        """The tactics that were not asked for by name, and are not all that the operator has."""
        if len({offer.tactic.algorithm for offer in offers}) == 1:
            return set()
        avoided = unsuitable_algorithms(node).difference(self.options.algorithms or ())
        return {offer.tactic.id for offer in offers if offer.tactic.algorithm in avoided}

    def _allowed(self, node: Application, offers: list[Offer]) -> list[Offer]:
        """Tactic 0 is all that its operator has, so it belongs to every algorithm."""
        wanted, limit = self.options.algorithms, self.options.max_workspace
        kept = [x for x in offers if not wanted or not x.tactic.id or x.tactic.algorithm in wanted]
        if not kept:
            known = sorted({offer.tactic.algorithm for offer in offers})
            raise TuningError(f"{node.operator.name} has the algorithms {known}, not {wanted}")
        least = min(offer.workspace.high for offer in kept)
        if least > limit:
            raise TuningError(
                f"{node.operator.name} needs {least} bytes of workspace or more, "
                f"and the limit is {limit}"
            )
        return [offer for offer in kept if offer.workspace.high <= limit]

    def _format_choices(self) -> Iterator[ArgumentFormats]:
        """Those in which all the arguments agree come first."""
        allowed = [self.options.formats_of(tensor) for tensor in self._args]
        shared = (
            tuple(name if name in names else names[0] for names in allowed)
            for name in dict.fromkeys(itertools.chain(*allowed))
        )
        others = itertools.islice(itertools.product(*allowed), _MAX_FORMAT_CHOICES)
        for names in dict.fromkeys([*shared, *others]):
            yield dict(zip(self._args, names, strict=True))

    def _variants_within(self, formats: ArgumentFormats) -> Iterator[Variant]:
        menus = self._menus(formats)
        if not all(menus.values()):
            return
        yield self._variant(formats, menus, {})
        departures = {(self._kinds[x], pick): None for x in menus for pick in list(menus[x])[1:]}
        for kind, pick in departures:
            yield self._variant(formats, menus, {kind: pick})

    def _variant(
        self,
        formats: ArgumentFormats,
        menus: Mapping[Application, Menu],
        picks: Mapping[Hashable, Hashable],
    ) -> Variant:
        decisions = {
            node: menu.get(picks.get(self._kinds[node])) or next(iter(menu.values()))
            for node, menu in menus.items()
        }
        fixed = self.options.fixed.to_json() if self.options.fixed else None
        return self.new_variant(formats, decisions, picks, fixed)

    def _menus(self, formats: ArgumentFormats) -> dict[Application, Menu]:
        """What each operator might do, with the fewest reformats first.

        A formula is tried only behind the fewest that it can have: any repacking of its operands
        that would pay is in its search space anyway.
        """
        menus: dict[Application, Menu] = {node: {} for node in self._offers}
        for node, menu in menus.items():
            for decision in sorted(self._decisions(node, formats), key=lambda x: x.reformat_count):
                offer = decision.offer
                menu.setdefault((offer.tactic.id, offer.is_external and offer.formats), decision)
        return menus

    def _decisions(self, node: Application, formats: ArgumentFormats) -> Iterator[Decision]:
        """Between operators a formula's tensors have no format; an external kernel finds LINEAR."""
        tensors = (*node.inputs, *node.outputs)
        for offer in self._offers[node]:
            pairs = list(zip(tensors, offer.formats, strict=True))
            if self.options.direct_io and any(formats.get(x, own) != own for x, own in pairs):
                continue
            yield Decision(
                offer,
                tuple(formats.get(x, LINEAR if offer.is_external else own) for x, own in pairs),
            )

    def _has_kernels(self, node: Application) -> bool:
        return any(offer.is_external for offer in self._offers[node])

    def _kind(self, node: Application, constants: set[Tensor]) -> Hashable:
        """Equal for operators that are worth timing only once."""
        if self._cache_ids.get(node, "") is None:
            return node
        operator, tensors = node.operator, (*node.inputs, *node.outputs)
        attributes = self._cache_ids.get(node) or json.dumps(attributes_of(node))
        kinds = tuple((x.dtype, x.extents, x in constants) for x in tensors)
        return operator.name, operator.version, attributes, kinds, frozenset(self._withheld[node])

    def _description(self, workload: Workload) -> dict[str, Any]:
        """What sets the record apart from the bare formula's. Idle options are left out."""
        options, offers = self.options, [x for own in self._offers.values() for x in own]
        has_tactics = any(offer.tactic.id for offer in offers)
        formats = [sorted(options.formats_of(tensor)) for tensor in self._args]
        kernels = [
            [x.operator.name, str(x.operator.version), y] for x, y in self._cache_ids.items()
        ]
        entries = {
            "formats": formats if options.formats else None,
            "direct_io": options.direct_io and bool(kernels),
            "tactics": has_tactics,
            "algorithms": has_tactics and sorted(options.algorithms or []),
            "workspace_limit": options.max_workspace < math.inf and [options.max_workspace],
            "profile": self.profile and [list(self.profile[x]) for x in workload.size_variables],
            "kernels": kernels,
        }
        return {name: value for name, value in entries.items() if value}


def _cache_id(node: Application) -> str | None:
    with blamed(node.operator.name, "cache_id"):
        given = node.operator.cache_id()
    if not isinstance(given, str | None):
        raise OperatorError(
            f"{node.operator.name}: its cache ID is {given!r}, expected text or None"
        )
    return given
