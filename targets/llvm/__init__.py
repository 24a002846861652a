"""The CPU target: loop IR to LLVM IR to machine code, and the runtime that calls it."""
