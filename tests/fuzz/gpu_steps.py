"""Random steps for a GPU: single bindings, and the short sequences that kernels are made of."""

import te
from schedules.state import BLOCKS, BOUND, THREADS, LoopKind
from te.lang.expr import nodes
from tests.fuzz import steps

THREAD_COUNTS = (2, 3, 4, 8, 16, 32, 32, 48, 64)


def bind(pick):
    state, stage = pick.stage()
    kinds = THREADS if state.attachment and not pick.careless else BOUND
    stage.bind(pick.free_loop(state), _index(pick.one(kinds)))


def spread(pick):
    """A spatial loop is divided among threads, and at the root among blocks."""
    state, stage = pick.stage()
    axis = pick.free_loop(state, lambda x: not x.is_reduction)
    outer, inner = stage.split(axis, pick.rng.choice(THREAD_COUNTS[:6]))
    yield
    stage.bind(inner, _unused(pick, state, THREADS))
    yield
    if not state.attachment:
        stage.bind(outer, _unused(pick, state, BLOCKS))


def virtual_threads(pick):
    state, stage = pick.stage(lambda x: not x.attachment)
    axis = pick.free_loop(state, lambda x: not x.is_reduction)
    outer, _ = stage.split(axis, nparts=pick.rng.choice((2, 3)))
    yield
    stage.bind(outer, te.thread_axis("vthread"))


def share_reduction(pick):
    state, stage = pick.stage(lambda x: x.op.reduce_axis)
    axis = pick.free_loop(state, lambda x: x.is_reduction)
    halves = stage.split(axis, pick.rng.choice(THREAD_COUNTS))
    yield
    stage.bind(halves[pick.rng.random() < 0.85], _unused(pick, state, THREADS))


def stage_in_shared(pick):
    """A reader's threads fetch a window of its operand together."""
    state, stage = pick.stage(lambda x: x.op.input_tensors and x.loops)
    tensor, at = pick.one(state.op.input_tensors, lambda x: x.ndim), pick.loop(state)
    copy = pick.s[pick.s.cache_read(tensor, "shared", [state.op])]
    yield
    copy.compute_at(stage, at)
    yield
    loops = list(copy.leaf_iter_vars)
    if pick.rng.random() < 0.5:
        loops[-1], lanes = copy.split(loops[-1], pick.rng.choice((2, 4, 8)))
        yield
        copy.vectorize(lanes)
        yield
    loop = copy.fuse(*loops)
    for kind in THREADS[: pick.rng.choice((0, 1, 1, 2))]:
        yield
        loop, inner = copy.split(loop, pick.rng.choice(THREAD_COUNTS[:6]))
        yield
        copy.bind(inner, _index(kind))


def double_buffer(pick):
    _, stage = pick.stage(lambda x: x.attachment and x.scope == "shared")
    stage.double_buffer(pick.rng.choice((2, 2, 3, 4)))


def swizzle(pick):
    state, stage = pick.stage(lambda x: x.attachment and len(x.stored_axes) > 1)
    factor, offset = pick.rng.choice((2, 4, 6, 8, 32)), pick.rng.choice((1, 1, 2, 3, 4))
    stage.storage_align(pick.one(state.stored_axes[-2:-1]), factor, offset, swizzle=True)


def stage_by_axes(pick):
    """A copy with an element for each value of a reader's axes, some of them fused."""
    state, stage = pick.stage(lambda x: x.op.input_tensors and x.loops)
    read = pick.one(getattr(state.op, "reads", ()), lambda x: x.operands)
    axes = [x for x in nodes([read]) if isinstance(x, te.Axis)]
    pick.rng.shuffle(axes)
    cut = pick.rng.randrange(len(axes) + 1)
    groups = [group for group in (axes[:cut], axes[cut:]) if group]
    copy = pick.s[pick.s.cache_read(read.tensor, "shared", [state.op], axes=groups)]
    yield
    copy.compute_at(stage, pick.loop(state))


def divide_alike(pick):
    """Threads divide a stage and its local producer, so that each may read only its own part."""
    state, stage = pick.stage(lambda x: x.op.input_tensors and x.loops and not x.kinds)
    tensor, count = pick.one(state.op.input_tensors, lambda x: x.ndim), pick.rng.choice((2, 4, 8))
    copy = pick.s[pick.s.cache_read(tensor, "local", [state.op])]
    yield
    outer, inner = stage.split(pick.free_loop(state, lambda x: not x.is_reduction), count)
    yield
    stage.bind(inner, _index(THREADS[0]))
    yield
    copy.compute_at(stage, pick.rng.choice((outer, inner)))
    yield
    _, inner = copy.split(pick.rng.choice(copy.leaf_iter_vars), count)
    yield
    copy.bind(inner, _index(THREADS[0]))


def _index(kind):
    return te.thread_axis(kind.value)


def _unused(pick, state, kinds):
    """Mostly the first that the stage has not bound."""
    free = [kind for kind in kinds if kind not in state.kinds.values()] or [LoopKind.VIRTUAL]
    return _index(free[0] if pick.rng.random() < 0.7 else pick.rng.choice(free))


_ON_A_CPU_ONLY = (steps.parallel, steps.prefetch, steps.tensorize)
GPU_STEPS = {
    **{step: weights for step, weights in steps.STEPS.items() if step not in _ON_A_CPU_ONLY},
    steps.set_scope: (1, 3),
    bind: (2, 6),
    spread: (16, 6),
    virtual_threads: (4, 1),
    share_reduction: (14, 6),
    stage_in_shared: (3, 14),
    double_buffer: (2, 30),
    swizzle: (1, 8),
    stage_by_axes: (4, 4),
    divide_alike: (6, 2),
}
