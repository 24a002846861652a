"""The back end for GPUs: CUDA C++, compiled by NVRTC for a GPU, or for the host to emulate one.

`gpu` is the way in. From there, in the order in which a kernel meets them:

    codegen       a `__global__` function for each launch, with `expressions` for its values
    nvrtc         the compiler
    compilation   the limits that code must keep, and the `launch_list` of a call
    executable    loaded code with its constants, and the intermediates of each stream
    kernel        checking `arrays`, `staging` them, making `results`; `sequence` for several steps
    queue         what does the work: a `stream`, or `emulation`
    launcher      an export, in place of the last three

A stream is in a `context`, launches one by one or as a `graph`, and calls the `driver`.

`launches` describes a kernel's functions, with what `counters` has the emulator count of them.
"""
