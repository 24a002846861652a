"""Kernels for programs that have no Python: a C header, with a library or with CUDA source."""
