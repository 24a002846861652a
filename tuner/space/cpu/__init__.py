"""The search space of a CPU: its sketches, and the rules that it adds to those of `rules`.

`tiled` is the sketch that applies to every ordinary group. Its knobs are in `tiling`, and their
analytic model in `estimate`. `scanlines` competes with it for pipelines of stencils. The group of a
recurrence has `scan`, and that of a scatter or of ragged rows `irregular`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from schedules import Schedule
from schedules.state import StageState
from targets.llvm.cpu import Cpu
from te.lang.shapes import Sizes
from te.lang.tensor import ComputeOp, Tensor
from tuner.space.analysis import Access, Summary, is_stored_whole, join
from tuner.space.chains import Style
from tuner.space.cpu.estimate import FEATURES
from tuner.space.cpu.irregular import Irregular
from tuner.space.cpu.scan import Scan
from tuner.space.cpu.scanlines import Scanlines
from tuner.space.cpu.tiled import Tiled
from tuner.space.rules import PARTS_PER_THREAD, fuse_short_rows, is_untouched
from tuner.space.sketch import Policy

_REDUCTION_WORTH_THREADS = 1 << 16  # terms
_CONSTANT_WORTH_VECTORS = 1 << 14  # elements
_LONG_ROW = 8  # vectors, of which little is lost to a ragged end
_LONG_IMAGE_ROW = 128  # elements, likewise for register tiles


def _is_narrow(elements: int, terms: int, cpu: Cpu) -> bool:
    is_worth_threads = elements * terms >= _REDUCTION_WORTH_THREADS
    return is_worth_threads and elements < PARTS_PER_THREAD * cpu.threads


def _lowers(schedule: Schedule, args: Sequence[Tensor], cpu: Cpu) -> bool:
    cpu.pipeline.lower(schedule, args, until="check_unrolling")  # no later pass refuses any
    return True


def _lengthen_rows(schedule: Schedule, summary: Summary, sizes: Sizes, cpu: Cpu) -> None:
    lanes = cpu.vector_bytes // summary.widest_bytes
    fuse_short_rows(schedule, summary, sizes, lambda n: n % lanes > 0 and n < _LONG_ROW * lanes)


def _join_rows(schedule: Schedule, product: Summary, epilogue: Summary, cpu: Cpu) -> bool:
    """Give a product one axis for two, if all that it touches runs on across them.

    The 14 × 14 pixels of a 1×1 convolution become 196, which any register tile nearly divides.
    """
    stage, own = product.stage, [x for x in epilogue.accesses if x.source is product.stage]
    if not (product.has_reuse and is_untouched(stage) and len(own) == 1):
        return False
    others = [x for x in (*epilogue.accesses, epilogue.store) if x is not own[0]]
    for n in reversed(range(product.spatial - 1)):
        height, width = (axis.extent.value or 0 for axis in product.axes[n : n + 2])
        outer, inner = own[0].exact[n : n + 2]
        if height < 2 or not 1 < width < _LONG_IMAGE_ROW or outer is None or inner is None:
            continue
        is_tested = (
            product.step.tested[n : n + 2].any() or epilogue.step.tested[[outer, inner]].any()
        )
        is_whole = epilogue.extents[[outer, inner]].tolist() == [height, width]
        pairs = [(x, n, n + 1) for x in product.accesses] + [(x, outer, inner) for x in others]
        if is_whole and not is_tested and all(_runs_on(*pair, width) for pair in pairs):
            schedule[stage.op].transform_layout(lambda *i, n=n, width=width: join(i, n, width))
            return True
    return False


def _runs_on(access: Access, outer: int, inner: int, width: int) -> bool:
    """Whether two axes leave it where it is, or else are two neighbouring whole dimensions."""
    if not access.depends[[outer, inner]].any():
        return True
    is_plain = outer in access.exact and inner in access.exact and is_stored_whole(access.source)
    n = access.exact.index(outer) if is_plain else 0
    return is_plain and access.exact[n + 1 : n + 2] == (inner,) and access.shape[n + 1] == width


def _vectorize_constant(schedule: Schedule, state: StageState) -> None:
    """Vectorize a large stage that runs only at build, since that is once for each trial."""
    is_plain = isinstance(state.op, ComputeOp) and not state.op.reduce_axis and is_untouched(state)
    if is_plain and math.prod(x.extent.low for x in state.loops) >= _CONSTANT_WORTH_VECTORS:
        schedule[state.op].vectorize(state.loops[-1])


POLICY = Policy(
    sketches=[Tiled, Scanlines, Scan, Irregular],
    features=FEATURES,
    is_narrow=_is_narrow,
    is_usable=_lowers,
    fuses_selectors=True,
    finishes_marked_nests=True,
    largest_state=math.inf,
    styles=[Style(64, 160, rows_in_lanes=True), Style(192, 512, rows_in_lanes=False)],
    cache_bytes=lambda cpu: cpu.caches[1],
    unpacks_weights=True,
    elementwise_rules=[_lengthen_rows],
    product_rules=[_join_rows],
    constant_rules=[_vectorize_constant],
)
