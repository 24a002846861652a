"""Chosen points of a GPU's search space, which a small shape would not get by default."""

import targets
from tests.tuner.test_space import space_of
from tuner.workload import Workload


def built_with(args, target, outline="plain", **wanted):
    """The best point of an outline, but for the knobs that these words name."""
    space = space_of(Workload.of(args), target=target)
    [space] = [x for x in space._outlines if x.name == outline]
    point, unused = space.promising[0].copy(), set(wanted)
    for n, knob in enumerate(space.knobs):
        for word, option in wanted.items():
            if knob.name.rstrip(" 0123456789").endswith(word) and option in knob.options:
                point[n] = knob.options.index(option)
                unused.discard(word)
    assert not unused, unused
    return targets.build(space.schedule(point), args, target)
