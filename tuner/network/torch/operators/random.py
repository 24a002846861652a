"""The masks of dropout, from a hash of each element's position and a seed that PyTorch draws.

A generator that is a function of a counter needs no state, so it runs in vectors and on any thread
(Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", SC 2011). The hash is two rounds of
`lowbias32`, from Chris Wellons's search for integer hashes, each keyed by a word of the seed.
"""

from __future__ import annotations

from typing import Any

import te
from te.lang import Tensor
from te.ops.base import Operand, built_in
from te.ops.formulas import flat, tabulate
from tuner.network.torch.registry import Result, converts, require

_BITS = 24  # of a probability


def _mixed(x: Any) -> Any:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@built_in()
def bernoulli(seed: Operand, shape: Any, p: float) -> Tensor:
    def element(*i: Any) -> Any:
        first, second = (seed[n].astype("uint32") for n in (0, 1))
        position = te.const(0, "int64") + flat(i, shape)
        word = _mixed(_mixed(position.astype("uint32") + first) ^ second)
        return word >> (32 - _BITS) < round(p * 2**_BITS)

    return tabulate(shape, element, "bernoulli")


@converts("bernoulli.p")
def _bernoulli(out: Result, _: Tensor, p: float, generator: None) -> Tensor:
    require(generator is None and isinstance(p, int | float) and 0 <= p <= 1, "these arguments")
    return bernoulli(out.seed(), out.shape, p)
