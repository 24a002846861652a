"""Online merging: sums that depend on a maximum, taken a block at a time along with it.

A softmax needs the maximum of a whole row before its first term, so the row has to be stored:

    M = max(X[k]);   L = sum(exp(X[k] - M));   O = sum(exp(X[k] - M) / L * V[k])

But `exp(x - M) = exp(x - m) * exp(m - M)` for any `m`. So each block `b` of the row can use a
maximum of its own, and its sums are rescaled as they are merged:

    M.rf[b] = max(X[k] in b)                  (m, l, o) = over b, from (-inf, 0, 0):
    P.rf[b] = exp(X[k] - M.rf[b])                 m' = max(m, M.rf[b])
    L.rf[b] = sum(P.rf[b])                        l' = l * exp(m - m') + L.rf[b] * exp(M.rf[b] - m')
    O.rf[b] = sum(P.rf[b] * V[k])                 o' likewise
                                              O = o / l

As with `rfactor`, what is left are ordinary formulas. Attached at `b`, they are FlashAttention (Dao
et al., 2022), and no more than a block of `X` ever exists. Computed side by side, they are its
split for decoding. The rescaling is Milakov and Gimelshein's "Online normalizer calculation for
softmax" (2018).

`masks` finds the terms that do not count, `terms` takes a sum's term apart, `weights` cuts
powers into 16-bit pieces, and `merging` writes the new formulas.
"""

from schedules.online.merging import merge_online, nearest_maximum

__all__ = ["merge_online", "nearest_maximum"]
