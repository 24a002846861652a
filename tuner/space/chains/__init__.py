"""Chains: several loop nests that share an outer loop, so that none of them stores a whole tensor.

Attention's scores, or the distances of k-means, are far larger than the inputs and the result. Yet
each row of them serves only one row of the result. So the chain's last stage is cut into blocks of
rows, and the stages before it are attached there:

    S = Q @ K.T                for block in parallel(rows // 64):
    M = max(S)          ->         for ko in range(keys // 128):
    L = sum(exp(S - M))                S, M.rf, powers.rf, L.rf, O.rf: each 64 rows by 128 keys
    O = exp(S - M) @ V / L             merge them into the block's totals

The inner loop is there only if `merge_online` can rewrite the chain. Without it, as for k-means or
an MLP, a block holds its rows whole.

Within a block, each nest is a group like any other, with its own sketch and knobs. It only sees
smaller extents, and one thread. The idea is Halide's `compute_at`, and the choice of a common tile
that of Welder (Shi et al., OSDI 2023).

`finding` says where chains are, `cutting` makes their loops, and `sources` is the analysis of both.
A GPU takes only the chains that are merged, each as one group: see `online`.
"""

from tuner.space.chains.cutting import Cutter, Style
from tuner.space.chains.finding import Chain, always_pays, find_chains, has_shrunk
from tuner.space.chains.online import OnlineGroup, OnlineStyle
from tuner.space.chains.sources import stage_bytes

__all__ = [
    "Chain",
    "Cutter",
    "OnlineGroup",
    "OnlineStyle",
    "Style",
    "always_pays",
    "find_chains",
    "has_shrunk",
    "stage_bytes",
]
