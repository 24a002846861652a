"""Tilewright's kernels against the libraries. Run `python -m benchmarks --help`."""
