"""Lowering for a CPU: from the loops that a schedule describes to straight-line vector code.

LLVM's own vectorizer and unroller are off, so what the last pass leaves is what runs.
"""

from collections.abc import Mapping

from schedules.lower import data_bounds, passes, words
from schedules.lower.cpu import (
    branches,
    edges,
    matrices,
    narrowing,
    outputs,
    prefetches,
    remainders,
    rounding,
    tiles,
    vectors,
)
from schedules.lower.nest.backend import Backend
from schedules.lower.pipeline import Pipeline, on_loops
from te.lang.opcodes import Op


def pipeline(
    vector_bytes: int, tile_shapes: Mapping[Op, matrices.TileShapes] | None = None
) -> Pipeline:
    """The passes for a CPU whose vector registers hold `vector_bytes`.

    `tile_shapes` are those of its instructions that multiply whole tiles.
    """
    return Pipeline(
        Backend(),
        [
            outputs.keep_scratch_in_outputs,
            on_loops(passes.serialize_inner_parallel_loops),
            on_loops(passes.check_unrolling),
            on_loops(data_bounds.hoist_data_bounds),
            on_loops(passes.narrow_loops),
            # From here on an access has one index, whose stride along the lanes can be read off.
            passes.flatten_buffers,
            on_loops(words.load_whole_words),
            on_loops(matrices.multiply_tiles, shapes=tile_shapes or {}),
            on_loops(narrowing.narrow_integers, vector_bytes=vector_bytes),
            on_loops(rounding.round_by_addition),
            on_loops(vectors.split_vectors, vector_bytes=vector_bytes),
            on_loops(vectors.unroll_patterns),
            on_loops(prefetches.spread_prefetches),
            # A tile is recognized by its loops, so they are unrolled only afterwards.
            on_loops(edges.peel_edges),
            on_loops(tiles.specialize_tiles),
            on_loops(remainders.count_remainders),
            on_loops(branches.prune_branches),
            on_loops(passes.unroll_loops),
            on_loops(vectors.join_strided_vectors),
        ],
    )
