"""Many cases, run in a child process so that one which crashes or hangs is only a failure."""

import multiprocessing
import statistics
from collections import Counter

from tests.fuzz.runner import Case, Outcome
from tests.fuzz.steps import STEPS

# A child is replaced after this many cases, which returns the memory that LLVM keeps.
BATCH = 500
PATIENCE_SECONDS = 120


def run_cases(seeds):
    """Yield the outcome of each seed in a range."""
    context = multiprocessing.get_context("spawn")
    while seeds:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(seeds[:BATCH], sender), daemon=True)
        child.start()
        sender.close()
        try:
            for seed in seeds[:BATCH]:
                seeds = seeds[1:]
                try:
                    if receiver.poll(PATIENCE_SECONDS):
                        yield receiver.recv()
                        continue
                    fate = "hung"
                except EOFError:
                    child.join()
                    fate = f"crashed with status {child.exitcode}"
                yield Outcome(seed, failure=f"# seed {seed} {fate}; print it with --show {seed}")
                break
        finally:
            child.kill()
            child.join()
            receiver.close()


def median_accepted(outcomes):
    return statistics.median(x.accepted for x in outcomes)


def kernels_changed(outcomes):
    """For each primitive, the non-empty kernels that ran and whose lowered code it changed."""
    counts = Counter(name for x in outcomes if x.ran for name in x.changed)
    return {step.__name__: counts[step.__name__] for step in STEPS}


def summary(outcomes):
    lines = [
        f"cases: {len(outcomes)}",
        f"failed seeds: {[x.seed for x in outcomes if x.failure] or 'none'}",
        f"kernels that ran: {sum(x.ran for x in outcomes)}",
        f"median accepted steps: {median_accepted(outcomes):g}",
        f"refused steps: {sum(x.refused for x in outcomes)}",
        "non-empty kernels whose lowered code each primitive changed:",
    ]
    lines += [f"  {name:<17}{count:>6}" for name, count in kernels_changed(outcomes).items()]
    return "\n".join(lines)


def _serve(seeds, sender):
    for seed in seeds:
        sender.send(Case(seed).run())
