"""In each process on the mock, a cubin has its source behind it, which is what the mock runs."""

import os
import sys

from targets.cuda import nvrtc

compiled = nvrtc._compiled


def with_source(source, arch):
    output = compiled(source, arch)
    return output._replace(cubin=output.cubin + source.encode())


nvrtc._compiled = with_source
sys.path.append(os.environ["MOCK_GPU_PYCUDA"])  # last, since it may have another NumPy
