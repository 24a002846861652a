// As much of CUDA as Tilewright's kernels use, for the host's C++ compiler. A block's threads run
// as fibers, each until it has to wait for others; emulator.cpp switches between them.
#pragma once

// To be counted, each access must have a place of its own in the kernel's machine code.
#ifdef EMULATOR_COUNTS
#define inline inline __attribute__((always_inline))
#endif

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __popcll __builtin_popcountll
#define __syncthreads() emulator::barrier(__LINE__)

// In a section of their own, shared buffers can be poisoned for each block. AddressSanitizer
// would then not watch their ends.
#ifdef EMULATOR_ADDRESS
#define __shared__ static
#else
#define __shared__ static __attribute__((section("emulator_shared")))
#endif

extern "C" {
void* memcpy(void*, const void*, decltype(sizeof 0)) noexcept;
#define EMULATOR_MATHS(T, f)                                                                  \
  T fabs##f(T) noexcept, sqrt##f(T) noexcept, floor##f(T) noexcept, ceil##f(T) noexcept,      \
      rint##f(T) noexcept, exp##f(T) noexcept, log##f(T) noexcept, tanh##f(T) noexcept,       \
      erf##f(T) noexcept, sin##f(T) noexcept, cos##f(T) noexcept, pow##f(T, T) noexcept,      \
      trunc##f(T) noexcept, exp2##f(T) noexcept, expm1##f(T) noexcept, log2##f(T) noexcept,   \
      log10##f(T) noexcept, log1p##f(T) noexcept, tan##f(T) noexcept, sinh##f(T) noexcept,    \
      cosh##f(T) noexcept, asin##f(T) noexcept, acos##f(T) noexcept, atan##f(T) noexcept,     \
      asinh##f(T) noexcept, acosh##f(T) noexcept, atanh##f(T) noexcept,                       \
      atan2##f(T, T) noexcept,                                                                \
      fmod##f(T, T) noexcept, copysign##f(T, T) noexcept, fma##f(T, T, T) noexcept;
EMULATOR_MATHS(float, f)
EMULATOR_MATHS(double, )
}

#define EMULATOR_ARITHMETIC(T, prefix)                   \
  inline T prefix##add_rn(T a, T b) { return a + b; }    \
  inline T prefix##sub_rn(T a, T b) { return a - b; }    \
  inline T prefix##mul_rn(T a, T b) { return a * b; }
EMULATOR_ARITHMETIC(float, __f)
EMULATOR_ARITHMETIC(double, __d)

struct EmulatorIndex { unsigned x, y, z; };
extern EmulatorIndex blockIdx, threadIdx;

namespace emulator {

// The generated code defines these: each kernel, called with the 8-byte words of its arguments.
extern void (*const kernels[])(void* const* arguments);

void barrier(int line);
void check_aligned(const void* address, int size);
void copy(void* to, const void* from, int size);
void note_atomic(const void* address, int size, bool only_loads = false);
void copy_unseen(void* to, const void* from, int size);

// No fiber runs between an atomic load and store. The sanitizers see both, but not the counters.
#ifdef EMULATOR_COUNTS
#define __atomic_load(place, value, order) emulator::copy_unseen(value, place, sizeof *place)
#define __atomic_store(place, value, order) emulator::copy_unseen(place, value, sizeof *place)
#endif

// As a GPU's atomic addition in global memory has it.
template <class T> inline T flushed(T x) { return x; }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }

}  // namespace emulator

#define EMULATOR_ATOMIC(name, result, ...)                   \
  template <class T> inline T name(T* place, __VA_ARGS__) {  \
    T old;                                                   \
    emulator::note_atomic(place, sizeof old);                \
    __atomic_load(place, &old, __ATOMIC_RELAXED);            \
    T value = result;                                        \
    __atomic_store(place, &value, __ATOMIC_RELAXED);         \
    return old;                                              \
  }
EMULATOR_ATOMIC(atomicAdd, emulator::flushed(emulator::flushed(old) + emulator::flushed(x)), T x)
EMULATOR_ATOMIC(atomicMax, x > old ? x : old, T x)
EMULATOR_ATOMIC(atomicMin, x < old ? x : old, T x)
EMULATOR_ATOMIC(atomicCAS, old == expected ? x : old, T expected, T x)

namespace tw::hardware {

float from_float16(unsigned short bits);
unsigned short to_float16(float x);
unsigned shuffle(unsigned word, int distance);
void mma(bool brain, float* c, const unsigned* a, const unsigned* b);
void mma(bool signed_a, bool signed_b, int* c, const unsigned* a, const unsigned* b);
int dot(bool signed_a, bool signed_b, unsigned a, unsigned b, int c);
void load_matrices(int count, bool transposed, unsigned* words, const void* row);
void fetch(void* to, const void* from, int size, bool reads);
void finish_fetches(), commit_fetches(), finish_groups(int in_flight);
char* dynamic_shared();

template <int count, bool transposed>
inline void load_matrices(unsigned* words, const void* row) {
  load_matrices(count, transposed, words, row);
}

template <int in_flight> inline void finish_groups() { finish_groups(in_flight); }

template <int size> inline void fetch(void* to, const void* from, bool reads = true) {
  fetch(to, from, size, reads);
}

template <class T> inline T peek(T* place) {
  T value;
  emulator::note_atomic(place, sizeof value, true);
  __atomic_load(place, &value, __ATOMIC_RELAXED);
  return value;
}

template <int size> inline void copy(void* to, const void* from) {
  emulator::check_aligned(to, size);
  emulator::check_aligned(from, size);
  emulator::copy(to, from, size);
}

template <int size> inline void copy(void* to, const void* from, bool reads) {
  __align__(16) const char zeros[size] = {};
  copy<size>(to, reads ? from : zeros);
}

}  // namespace tw::hardware
