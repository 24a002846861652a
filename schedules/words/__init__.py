"""Sums of products of narrow numbers, taken a word at a time.

CPUs have instructions that multiply the four bytes of one 32-bit lane by those of another, and add
all four products to a third. Seen from a lane, that is a multiply-add of *words*. So `pack_terms`
only rewrites the formula, into a product of two tensors of words:

    C[i, j] = Σk (A[i, k] - z) * B[k, j]

    A_words[i, k] = word(A[i, 4 * k], ..., A[i, 4 * k + 3])
    B_words[k, j] = word(B[4 * k, j], ..., B[4 * k + 3, j])
    B_sums[j]     = Σk dot(word(1, 1, 1, 1), B_words[k, j])
    C[i, j]       = Σk dot(A_words[i, k], B_words[k, j]) - z * B_sums[j]

Whatever can tile, pack and vectorize a product of floats can then do the same for this one, along
any axis and with any tails. The rewriting has three steps:

1. `factors` finds the two factors, and splits each into a narrow value and an offset.
2. `coordinates` decides what indexes a factor's words, so that a window's overlap is stored once.
3. `packing` declares the words, and the sums that make up for the offsets.

`dots` lists the operations on words. Expanding the offsets is from Jacob et al., "Quantization and
Training of Neural Networks for Efficient Integer-Arithmetic-Only Inference" (2018).
"""

from schedules.words.dots import DOTS, FIELDS, Dot, Field
from schedules.words.factors import Product, product_of
from schedules.words.packing import Packing, pack_terms

__all__ = ["DOTS", "FIELDS", "Dot", "Field", "Packing", "Product", "pack_terms", "product_of"]
