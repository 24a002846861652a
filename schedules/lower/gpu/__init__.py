"""Lowering for a GPU: from loops bound to blocks and threads to the program of one thread."""

from schedules.lower import data_bounds, passes, words
from schedules.lower.gpu import (
    barriers,
    fetches,
    guards,
    masks,
    overlays,
    pipelining,
    registers,
    shuffles,
    threads,
    vectors,
    virtual,
)
from schedules.lower.gpu.backend import GpuBackend
from schedules.lower.pipeline import Pipeline, on_launches, on_loops


def pipeline() -> Pipeline:
    """The passes for a GPU. Loops stay marked as unrolled, for the CUDA compiler to unroll."""
    return Pipeline(
        GpuBackend(),
        [
            on_launches(threads.bind_free_loops),
            on_launches(guards.sink_guards),
            on_launches(guards.drop_idle_guards),
            on_launches(registers.keep_in_registers),
            # From here on the body of a launch is what one thread runs.
            on_launches(threads.map_threads),
            on_launches(virtual.inject_virtual_threads),
            on_loops(passes.check_unrolling),
            on_launches(shuffles.expand_all_reduces),
            on_launches(pipelining.double_buffer),
            on_launches(overlays.overlay_buffers),
            # Every access to shared memory is now in its place.
            on_launches(barriers.insert_barriers),
            on_launches(masks.specialize_steps),
            on_loops(data_bounds.hoist_data_bounds),
            on_loops(passes.narrow_loops),
            passes.flatten_buffers,
            on_loops(words.load_whole_words, scope="global"),
            on_loops(vectors.widen_accesses),
            on_loops(fetches.mark_fetches),
        ],
    )
