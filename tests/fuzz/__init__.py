"""Random programs under random schedules, compared with the evaluator.

    python -m tests.fuzz --cases 1000 --seed 0    seeds 0 to 999, with counts
    python -m tests.fuzz --cases 1000 --jobs 2    the same, in two processes
    python -m tests.fuzz --show 17                one case, as Python

To extend it, add a function to `programs.STAGES` or `steps.STEPS`, or a target to `executors`.
"""
