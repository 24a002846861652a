"""What a layer costs in each choice of formats: measured, estimated, or merely presumed.

An estimate takes a search space, and most choices lose. So a choice is first given a price that
takes no work, and is estimated only once a plan has taken it. The presumed prices lean towards
hope, so that a choice which may pay is tried:

    a convolution     at first                           once HWC > HWC is estimated at 9
    HWC > HWC         4: its roofline, as it prefers     9
    LINEAR > LINEAR   8: twice that                      8, which a plan may now take
    LINEAR > HWC      5: the first, and half a copy      9: the second, and half a copy

Had the estimate been 5, no plan would take row-major unless that saved a reformat. This is the
lazy search of robots' path planners (Dellin and Srinivasa, ICAPS 2016), with formats for edges.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cached_property

from targets.target import parse_target
from te.errors import FormatsRefused
from te.lang.formats import LINEAR
from tuner.errors import TuningError
from tuner.network.formats import Formats
from tuner.network.guesses import Guess, along_channels
from tuner.network.layers import DeclaredLayer, LayerTask
from tuner.options import Options
from tuner.records.database import Database
from tuner.space.roofline import copy_seconds, least_seconds

# With more choices than this, a layer's inputs share a format, and so do its outputs.
_MOST_CHOICES = 4
# Between two formats of one layer, estimates are often off by this factor. Leaving a format that is
# on record gives up what its search has found, so an estimate must be ahead by more than its error.
_ESTIMATE_ERROR = 1.4
# A layer that takes this many times its roofline may be better off row-major.
_DISAPPOINTING = 2.0
# The part of a reformat's time that a layer is presumed to need, to do that work on its way.
_FUSED_COPY = 0.5
_UNPROVEN = 1.02  # so that what has been estimated wins a tie


class LayerPrices:
    """One distinct layer, with a task for each choice of formats that has needed one."""

    def __init__(self, layer: DeclaredLayer, options: Options) -> None:
        self.layer = layer
        self._options, self._device = options, parse_target(options.target)
        self._tasks: dict[Formats, LayerTask] = {}
        self._refusals: dict[Formats, Exception] = {}
        self._estimated: dict[Formats, LayerTask] = {}
        self._rivals: set[Formats] = set()
        self._for_other_sizes: dict[Formats, list[LayerTask]] = {}

    def seconds(self, allowed: Sequence[Sequence[str]], database: Database) -> dict[Formats, float]:
        """Of the choices that are worth comparing, given each argument's allowed formats."""
        wanted = _choices(allowed, len(self.layer.inputs), self._guess[0])
        # Nothing can be presumed of an operator with rules of its own.
        is_opaque = self.layer.key is self.layer
        for formats in wanted if is_opaque or database.records(self._family) else ():
            if (task := self.task(formats, database)) and (is_opaque or task.lookup.winner):
                self.estimate(formats, database)
        if not (offered := [x for x in wanted if x not in self._refusals]):
            raise self._refusals[wanted[-1]]
        if len(offered) == 1:
            return {offered[0]: 0.0}
        self._rivals.update(offered)
        known = self._known()
        starts = [*self._untried(allowed, known).items(), *known.items()]
        return {x: known[x] if x in known else self._presumed(x, starts) for x in offered}

    def is_presumed(self, formats: Formats) -> bool:
        """Whether an estimate would tell a plan anything new."""
        return formats not in self._estimated and formats in self._rivals

    def task(self, formats: Formats, database: Database) -> LayerTask | None:
        """None if the layer cannot have these formats."""
        if formats not in self._tasks and formats not in self._refusals:
            try:
                self._tasks[formats] = LayerTask(self.layer, formats, self._options, database)
            except (TuningError, FormatsRefused) as error:
                self._refusals[formats] = error
        return None if formats in self._refusals else self._tasks[formats]

    def estimate(self, formats: Formats, database: Database) -> None:
        if task := self.task(formats, database):
            try:
                task.estimate  # noqa: B018
                self._estimated[formats] = task
            except (TuningError, FormatsRefused) as error:
                self._refusals[formats] = error

    def by_size(self, formats: Formats, database: Database) -> list[LayerTask]:
        """A task for each of the layer's buckets."""
        if (task := self.task(formats, database)) is None:
            raise self._refusals[formats]
        if formats not in self._for_other_sizes:
            self._for_other_sizes[formats] = [
                LayerTask(self.layer, formats, self._options, database, bucket)
                for bucket in self.layer.buckets[1:]
            ]
        return [task, *self._for_other_sizes[formats]]

    def _known(self) -> dict[Formats, float]:
        """Measured where on record. Times are scaled so that the defaults meet their estimates.

        Other layers and reformats have only estimates, and the machine may have been busy.
        A trial's first time is in step with its default's, whereas a finalist's came later.
        """
        estimates = {formats: x.estimate for formats, x in self._estimated.items()}
        winners = {x: y.lookup.winner for x, y in self._estimated.items() if y.lookup.winner}
        ratios = [
            default / estimates[formats]
            for formats, winner in winners.items()
            if (default := winner.trials[0].seconds) and estimates[formats]
        ]
        scale, doubt = (statistics.geometric_mean(ratios), _ESTIMATE_ERROR) if ratios else (1, 1)
        measured = {x: y.best.seconds / scale for x, y in winners.items() if y.best.seconds}
        return {x: measured.get(x, estimate * doubt) for x, estimate in estimates.items()}

    def _untried(
        self, allowed: Sequence[Sequence[str]], known: Mapping[Formats, float]
    ) -> dict[Guess, float]:
        """The guesses that no known choice agrees with, and the time that is hoped of each."""
        (channels, is_preferred), disappointing = self._guess, self._roofline * _DISAPPOINTING
        usual = min(known.values(), default=disappointing)
        hopes: list[tuple[Guess, float]] = [
            ((LINEAR,) * len(allowed), min(usual, disappointing)),
            (channels, self._roofline if is_preferred else usual * _UNPROVEN),
        ]
        untried: dict[Guess, float] = {}
        for guess, seconds in hopes:
            guess = tuple(x if x in own else None for x, own in zip(guess, allowed, strict=True))
            if all(self._copies(guess, formats) for formats in known):
                untried[guess] = min(seconds, untried.get(guess, seconds))
        return untried

    def _presumed(self, formats: Formats, starts: Sequence[tuple[Guess, float]]) -> float:
        """The least over what is known or guessed, each with the copies that lie between."""
        return min(y * _UNPROVEN + _FUSED_COPY * self._copies(x, formats) for x, y in starts)

    def _copies(self, guess: Guess, formats: Formats) -> float:
        """The time to reformat the arguments in which the two differ."""
        workload = self.layer.workload
        triples = zip(workload.args, guess, formats, strict=True)
        differing = (tensor for tensor, wanted, name in triples if wanted not in (None, name))
        return sum(copy_seconds(tensor, workload.sizes, self._device) for tensor in differing)

    @cached_property
    def _roofline(self) -> float:
        return least_seconds(self.layer.workload, self._device)

    @cached_property
    def _guess(self) -> tuple[Guess, bool]:
        return along_channels(self.layer.workload)

    @cached_property
    def _family(self) -> str:
        return self.layer.workload.family


def _choices(allowed: Sequence[Sequence[str]], input_count: int, guess: Guess) -> list[Formats]:
    """Row-major comes first, and wins a tie."""
    if math.prod(map(len, allowed)) <= _MOST_CHOICES:
        return list(itertools.product(*allowed))
    names = dict.fromkeys(itertools.chain(*allowed))
    alike = (
        tuple(
            name if (name := pair[n >= input_count]) in own else own[0]
            for n, own in enumerate(allowed)
        )
        for pair in itertools.product(names, repeat=2)
    )
    choices = list(alike)
    # Weights that are inputs need not follow the image.
    plain = {n for n in range(input_count) if guess[n] == LINEAR and LINEAR in allowed[n]}
    choices += [tuple(LINEAR if n in plain else x for n, x in enumerate(y)) for y in choices]
    return list(dict.fromkeys(choices))
