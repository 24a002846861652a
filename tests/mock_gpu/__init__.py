"""The real pycuda and Tilewright's calls, on a mock of NVIDIA's driver. `make mock-check` runs it.

__main__        builds the mock, finds pycuda, and starts Python with both
libcuda.cpp     the mock, with `cubin.h`; `multiprocessor` runs its launches in the emulator
startup/        what each process does first
controls        how tests look into the mock, and stand in for other libraries
pytorch         tensors that pass for PyTorch's CUDA tensors
"""
