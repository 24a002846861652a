"""The back end for CPUs: loop IR to LLVM IR to machine code, and the runtime that calls it.

`cpu` is the way in. From there, in the order in which a kernel meets them:

    codegen      statements: loops, buffers, parallel tasks
    values       expressions and memory accesses, with `shuffles` and `tables` in place of gathers
    operations   each elementwise operation, with `maths` and `halves`
    builder      the IR's text
    jit          LLVM's optimiser, code generator and linker
    executable   loaded code, with its constants; `specializations` for slices and updates in place
    kernel       checking and converting arguments, with `borrowing`; `sequence` for several steps
    runtime      the entry from Python, and the thread pool
    library      an export, in place of the last three
"""
