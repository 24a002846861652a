"""Cases for a GPU's tensor cores: a product of 16-bit floats, in random tiles and memories."""

import schedules
import te
from schedules.lower.gpu.fragments import tensor_core
from tests.fuzz import programs
from tests.fuzz.runner import Case
from tests.targets.cuda.common import bind

MASKS = (
    *[lambda i, j, k: True] * 4,
    lambda i, j, k: k <= i,
    lambda i, j, k: k % 5 != 1,
    lambda i, j, k: (k > j) & (i + k < 50),
)


def draw_program(rng, may_call_python=True):
    draft, dtype = programs.Draft(rng, may_call_python), rng.choice(("float16", "bfloat16"))
    draft.sizes = draft.sizes[:1]
    sides = [rng.choice((16, 19, 32, 40, 64, 72)) for _ in range(3)]
    for size in draft.sizes:
        sides[rng.randrange(3)] = size
    (m, n, depth), first, second = sides, rng.choice((1, -1)), rng.choice((1, -1))
    A, B = te.placeholder((m, depth)[::first], dtype, "A"), draft.input((depth, n)[::second], dtype)
    k, mask, function = te.reduce_axis((0, depth), "k"), rng.choice(MASKS), rng.choice((None, abs))

    def element(i, j):
        left, right = A[(i, k)[::first]], B[(k, j)[::second]]
        left = function(left) if function else left
        return te.sum(left.astype("float32") * right.astype("float32"), k, where=mask(i, j, k))

    C = draft.compute((m, n), element, rounds=True)
    draft.tensors += [A, draft.compute((m, n), lambda i, j: (C[i, j] + 1).astype(dtype), True)]
    return programs.finished(draft)


def schedule(rng, s, result):
    """The sums are at the root, in shared memory or in the lanes; each operand, perhaps staged."""
    [C], place = result.op.input_tensors, rng.choice(("root", "shared", "local"))
    (rows, columns), warps = (rng.choice((1, 2, 3)) for _ in range(2)), rng.choice((1, 2))
    threads = {"tx": 4, "ty": 8, "tz": warps} if place == "local" else {"tx": 32, "ty": warps}
    tiled = s[C if place == "root" else result]
    down, across, i, j = tiled.tile(*tiled.op.axis, 16 * rows * warps, 8 * columns)
    bind(tiled, bx=down, by=across)
    if place != "root":
        halves, group = tiled.split(i, 8)
        _, member = tiled.split(tiled.split(j, 2)[0], 4)
        if place == "local":
            bind(tiled, tz=tiled.split(halves, 2 * rows)[0], ty=group, tx=member)
        s[C].compute_at(tiled, across)
        s[C].set_scope(place)
        i, j = C.op.axis
    warp, i = s[C].split(i, 16 * rows)
    tiles = s[C].tile(i, j, 16, 8)
    chunks, k = s[C].split(C.op.reduce_axis[0], rng.choice((16, 32)))
    steps, k = s[C].split(k, 16)
    s[C].reorder(warp, chunks, steps, *tiles, k)
    bind(s[C], **{[*threads][-1]: warp})
    operands = C.op.input_tensors
    s[C].tensorize(tiles[2], tensor_core((operands[0].dtype,) * 2))
    for operand in (x for x in operands if rng.random() < 0.75):
        copy = s[s.cache_read(operand, "shared", [C])]
        copy.compute_at(s[C], chunks)
        if rng.random() < 0.7:
            copy.storage_align(copy.op.axis[0], 64, 8, swizzle=rng.random() < 0.7)
        if stages := rng.choice((0, 2, 3, 4)):
            copy.double_buffer(stages)
        runs, run = copy.split(copy.op.axis[1], rng.choice((2, 8)))
        copy.vectorize(run)
        rest = copy.fuse(copy.op.axis[0], runs)
        for name, count in threads.items():
            rest, own = copy.split(rest, count)
            bind(copy, **{name: own})


class TensorCoreCase(Case):
    draw_program = staticmethod(draw_program)

    def __init__(self, seed, target=None):
        super().__init__(seed, target or "cuda -emulate")

    def draw(self):
        self.program = self.draw_program(self.rng)
        self.schedule = schedules.create_schedule(self.program.outputs)
        if not (self.takes_the_tuners() and self._sample_the_tuners_space()):
            schedule(self.rng, self.schedule, self.program.outputs[0])
