// The calls of CUDA that a launcher makes, on the host. Threads run one after another, so it suits
// only kernels without barriers or shuffles.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_runtime_api.h"
#include "emulator.h"

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct cudaLaunchConfig_t { dim3 gridDim, blockDim; size_t dynamicSmemBytes; cudaStream_t stream; };

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return free(memory), cudaSuccess; }
inline cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t) {
  return memset(*memory = malloc(bytes), -1, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, cudaMemcpyKind, cudaStream_t) {
  return memcpy(to, from, n), cudaSuccess;
}
template <class F> cudaError_t cudaFuncSetAttribute(F, cudaFuncAttribute, int) { return cudaSuccess; }

template <class F> void for_each(EmulatorIndex& at, dim3 count, F body) {
  for (at.z = 0; at.z < count.z; at.z++)
    for (at.y = 0; at.y < count.y; at.y++)
      for (at.x = 0; at.x < count.x; at.x++) body();
}

template <class... Types>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* c, void (*kernel)(Types...), Types... x) {
  for_each(blockIdx, c->gridDim, [&] { for_each(threadIdx, c->blockDim, [&] { kernel(x...); }); });
  return cudaSuccess;
}

EmulatorIndex blockIdx, threadIdx;
void emulator::note_atomic(const void*, int, bool) {}
void emulator::check_aligned(const void* address, int size) { if ((size_t)address % size) abort(); }
void emulator::copy(void* to, const void* from, int size) { memcpy(to, from, size); }
