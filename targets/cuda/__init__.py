"""The back end for GPUs: CUDA C++, compiled by NVRTC for a GPU, or for the host to emulate one.

`gpu` is the way in. From there, in the order in which a kernel meets them:

    codegen       a `__global__` function for each launch, with `expressions` for its values
    nvrtc         the compiler
    compilation   the limits that code must keep, and the launches that a call makes
    executable    loaded code, with its constants
    kernel        checking arguments and moving them; `sequence` for several steps
    queue         what does the work: the `driver`, or `emulation`
    launcher      an export, in place of the last three

`launches` describes a kernel's functions, with what `counters` has the emulator count of them.
"""
