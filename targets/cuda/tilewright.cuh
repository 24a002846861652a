// What Tilewright's CUDA kernels are written in: NumPy's meaning for each operation, and a few
// warp-wide steps. It includes nothing. Only its first part needs a GPU; emulator.h has the twins.
#pragma once

#define TW_INLINE static __device__ __forceinline__

namespace tw {

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

// 16-bit floats are stored as their bits, and computed on as float.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#ifdef __CUDACC__
namespace hardware {

TW_INLINE float from_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

TW_INLINE u16 to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#if __CUDA_ARCH__ >= 800
#define TW_ROUNDS_PAIRS
TW_INLINE u32 round_pair(bool brain, float low, float high) {
  u32 word;
  if (brain) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#endif

TW_INLINE u32 shuffle(u32 word, int distance) { return __shfl_xor_sync(~0u, word, distance); }

#define TW_MMA(kind, sum)                                                        \
  asm volatile("mma.sync.aligned." kind " "                                      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

TW_INLINE void mma(bool brain, float* c, const u32* a, const u32* b) {
#if __CUDA_ARCH__ >= 800
  if (brain) TW_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else TW_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#endif
}

TW_INLINE void mma(bool signed_a, bool signed_b, i32* c, const u32* a, const u32* b) {
#if __CUDA_ARCH__ >= 800
  if (signed_a && signed_b) TW_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  else if (signed_a) TW_MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
  else if (signed_b) TW_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  else TW_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
#endif
}

// `c` plus the products of the four bytes of two words. If only one is signed, it is `b`.
TW_INLINE i32 dot(bool signed_a, bool signed_b, u32 a, u32 b, i32 c) {
#define TW_DOT(kind) asm("dp4a." kind " %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b))
  if (signed_a) TW_DOT("s32.s32"); else if (signed_b) TW_DOT("u32.s32"); else TW_DOT("u32.u32");
  return c;
}

// 8×8 matrices of 16-bit elements from shared memory. Lane n names `row` n % 8 of matrix n / 8. It
// gets a word of each: the pair n % 4 of row n / 4, or if `transposed` of that column.
template <int count, bool transposed> TW_INLINE void load_matrices(u32* words, const void* row) {
#define TW_LOAD(shape, operands, ...)                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " operands \
               : __VA_ARGS__ : "r"((u32)__cvta_generic_to_shared(row)) : "memory")
#define TW_LOAD_2(shape) TW_LOAD(shape, "{%0, %1}, [%2];", "=r"(words[0]), "=r"(words[1]))
#define TW_LOAD_4(shape)                    \
  TW_LOAD(shape, "{%0, %1, %2, %3}, [%4];", \
          "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]))
  if (count == 4 && transposed) TW_LOAD_4("x4.trans");
  else if (count == 4) TW_LOAD_4("x4");
  else if (transposed) TW_LOAD_2("x2.trans");
  else TW_LOAD_2("x2");
}

template <int size> struct Bytes;
template <> struct Bytes<2> { typedef u16 Word; };
template <> struct Bytes<4> { typedef u32 Word; };
template <> struct Bytes<8> { typedef uint2 Word; };
template <> struct Bytes<16> { typedef uint4 Word; };

template <int size> TW_INLINE void copy(void* to, const void* from) {
  typedef typename Bytes<size>::Word Word;
  *(Word*)to = *(const Word*)from;
}

// Unless it `reads`, the source need not exist, and the bytes are zeros.
template <int size> TW_INLINE void copy(void* to, const void* from, bool reads) {
  typedef typename Bytes<size>::Word Word;
  *(Word*)to = reads ? *(const Word*)from : Word{};
}

// 4, 8 or 16 bytes from global to shared memory, which have arrived after `finish_fetches`.
// Only the widest can go past L1.
#if __CUDA_ARCH__ >= 800
#define TW_FETCH(cache, operands, reads)                                                        \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], " operands                         \
               :: "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)), \
                  "n"(size), "r"(reads ? size : 0) : "memory")
#else
#define TW_FETCH(cache, operands, reads) copy<size>(to, from, reads)
#endif

template <int size> TW_INLINE void fetch(void* to, const void* from) {
  if constexpr (size == 16) TW_FETCH("cg", "%2;", true); else TW_FETCH("ca", "%2;", true);
}

template <int size> TW_INLINE void fetch(void* to, const void* from, bool reads) {
  if constexpr (size == 16) TW_FETCH("cg", "%2, %3;", reads); else TW_FETCH("ca", "%2, %3;", reads);
}

TW_INLINE void finish_fetches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Fetches may also be waited for by groups, oldest first. Those in no group yet are not.
TW_INLINE void commit_fetches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int in_flight> TW_INLINE void finish_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(in_flight) : "memory");
#endif
}

// What other threads may be updating atomically.
template <class T> TW_INLINE T peek(const T* place) { return *(const volatile T*)place; }

TW_INLINE char* dynamic_shared() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

}  // namespace hardware
#endif

using hardware::commit_fetches;
using hardware::copy;
using hardware::dynamic_shared;
using hardware::fetch;
using hardware::peek;
using hardware::finish_fetches;
using hardware::finish_groups;
using hardware::load_matrices;

template <class To, class From> TW_INLINE To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

TW_INLINE float infinity() { return bits_as<float>(0x7F800000u); }
TW_INLINE float nan() { return bits_as<float>(0x7FC00000u); }

// Rounding to odd first, a double is rounded only once on its way to 16 bits.
TW_INLINE float to_odd(double x) {
  const float near = (float)x;
  if (near == x || x != x) return near;
  return bits_as<float>((bits_as<u32>(near) - (fabs((double)near) > fabs(x))) | 1);
}

TW_INLINE float widen(f16 x) { return hardware::from_float16(x.bits); }
TW_INLINE float widen(bf16 x) { return bits_as<float>((u32)x.bits << 16); }
TW_INLINE f16 to_f16(float x) { return {hardware::to_float16(x)}; }
TW_INLINE f16 to_f16(double x) { return to_f16(to_odd(x)); }

// A pair is a word, with the first number in its lower half.
#ifdef TW_ROUNDS_PAIRS
TW_INLINE u32 to_f16_pair(float a, float b) { return hardware::round_pair(false, a, b); }
TW_INLINE u32 to_bf16_pair(float a, float b) { return hardware::round_pair(true, a, b); }
TW_INLINE bf16 to_bf16(float x) { return {(u16)to_bf16_pair(x, 0)}; }
#else
TW_INLINE bf16 to_bf16(float x) {
  const u32 bits = bits_as<u32>(x);
  return {(u16)(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}
TW_INLINE u32 to_f16_pair(float a, float b) { return to_f16(a).bits | (u32)to_f16(b).bits << 16; }
TW_INLINE u32 to_bf16_pair(float a, float b) { return to_bf16(a).bits | (u32)to_bf16(b).bits << 16; }
#endif
TW_INLINE bf16 to_bf16(double x) { return to_bf16(to_odd(x)); }

// Integers wrap around. Arithmetic on unsigned words says so, where C++ would leave it undefined.
template <int size> struct Wrapping { typedef u32 Word; };
template <> struct Wrapping<8> { typedef u64 Word; };
template <class T> TW_INLINE typename Wrapping<sizeof(T)>::Word word(T x) { return x; }
template <class T> TW_INLINE T add(T a, T b) { return (T)(word(a) + word(b)); }
template <class T> TW_INLINE T subtract(T a, T b) { return (T)(word(a) - word(b)); }
template <class T> TW_INLINE T multiply(T a, T b) { return (T)(word(a) * word(b)); }
template <class T> TW_INLINE T negative(T x) { return (T)(0 - word(x)); }
template <class T> TW_INLINE bool is_negative(T x) { return (T)-1 < (T)1 && (i64)x < 0; }
template <class T> TW_INLINE T absolute(T x) { return is_negative(x) ? negative(x) : x; }

template <class T> TW_INLINE T left_shift(T a, T count) {
  return (u64)count < 8 * sizeof(T) ? (T)(word(a) << count) : 0;
}
template <class T> TW_INLINE T right_shift(T a, T count) {
  return (u64)count < 8 * sizeof(T) ? (T)(a >> count) : (T)-(int)is_negative(a);
}

// Neither 0 nor -1 reaches the divider.
template <class T> TW_INLINE T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (is_negative(b) && b == (T)-1) return negative(a);
  return (T)(a / b - (a % b != 0 && is_negative(a) != is_negative(b)));
}
template <class T> TW_INLINE T remainder(T a, T b) {
  return b == 0 ? 0 : subtract(a, multiply(floor_divide(a, b), b));
}

template <class T> TW_INLINE T fmod(T a, T b) {
  return b == 0 || (is_negative(b) && b == (T)-1) ? 0 : (T)(a % b);
}

template <class T> TW_INLINE T popcount(T x) {
  return (T)__popcll((u64)x << (64 - 8 * sizeof(T)));
}

template <class T> TW_INLINE bool is_nan(T x) { return x != x; }

// NaN wins.
template <class T> TW_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> TW_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800  // one instruction in place of three
template <> __device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <> __device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// From a float to an integer, saturating. NaN becomes 0.
template <class To, class From> TW_INLINE To saturate(From x) {
  const bool is_signed = (To)-1 < (To)1;
  const u64 highest = ~0ull >> (64 - 8 * sizeof(To) + is_signed);
  const From limit = 2 * (From)(highest / 2 + 1);
  if (x >= limit) return (To)highest;
  if (x <= (is_signed ? -limit : 0)) return (To)~highest;
  return x != x ? 0 : (To)x;
}

// Unlike the operators, these are never fused with each other, whatever the compiler's flags.
TW_INLINE float add(float a, float b) { return __fadd_rn(a, b); }
TW_INLINE float subtract(float a, float b) { return __fsub_rn(a, b); }
TW_INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
TW_INLINE double add(double a, double b) { return __dadd_rn(a, b); }
TW_INLINE double subtract(double a, double b) { return __dsub_rn(a, b); }
TW_INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }

// `x - zero`, each of up to 16 bits. The last bits of the floats around 1.5 × 2²³ count in ones, so
// this takes two additions, where a conversion would run at an eighth of their rate.
TW_INLINE float small_to_float(i32 x, i32 zero) {
  return subtract(bits_as<float>(0x4B400000 + x), (float)(0xC00000 + zero));
}

// NumPy's name, and C's.
#define TW_FROM_C(name, c)                                 \
  TW_INLINE float name(float x) { return ::c##f(x); }      \
  TW_INLINE double name(double x) { return ::c(x); }
TW_FROM_C(absolute, fabs) TW_FROM_C(sqrt, sqrt) TW_FROM_C(floor, floor) TW_FROM_C(ceil, ceil)
TW_FROM_C(trunc, trunc) TW_FROM_C(rint, rint) TW_FROM_C(exp, exp) TW_FROM_C(exp2, exp2)
TW_FROM_C(expm1, expm1) TW_FROM_C(log, log) TW_FROM_C(log2, log2) TW_FROM_C(log10, log10)
TW_FROM_C(log1p, log1p) TW_FROM_C(erf, erf) TW_FROM_C(sin, sin) TW_FROM_C(cos, cos)
TW_FROM_C(tan, tan) TW_FROM_C(sinh, sinh) TW_FROM_C(cosh, cosh) TW_FROM_C(tanh, tanh)
TW_FROM_C(arcsin, asin) TW_FROM_C(arccos, acos) TW_FROM_C(arctan, atan) TW_FROM_C(arcsinh, asinh)
TW_FROM_C(arccosh, acosh) TW_FROM_C(arctanh, atanh)

#define TW_FLOAT_FUNCTIONS(T, f)                                                   \
  TW_INLINE T fma(T x, T y, T z) { return ::fma##f(x, y, z); }                     \
  TW_INLINE T power(T x, T y) { return ::pow##f(x, y); }                           \
  TW_INLINE T fmod(T x, T y) { return ::fmod##f(x, y); }                           \
  TW_INLINE T arctan2(T x, T y) { return ::atan2##f(x, y); }                       \
  TW_INLINE T sigmoid(T x) {                                                       \
    const T small = exp(-absolute(x));                                             \
    return (x < 0 ? small : 1) / (1 + small);                                      \
  }                                                                                \
  TW_INLINE T remainder(T a, T b) {                                                \
    const T rest = fmod(a, b);                                                     \
    if (rest == 0) return copysign##f((T)0, b);                                    \
    return (b < 0) != (rest < 0) ? rest + b : rest;                                \
  }                                                                                \
  TW_INLINE T floor_divide(T a, T b) {                                             \
    if (b == 0) return a / b;                                                      \
    const T rest = fmod(a, b);                                                     \
    const T quotient = (a - rest) / b - (rest != 0 && (b < 0) != (rest < 0));      \
    if (quotient == 0) return copysign##f((T)0, a / b);                            \
    return floor(quotient) + (quotient - floor(quotient) > (T)0.5);                \
  }
TW_FLOAT_FUNCTIONS(float, f)
TW_FLOAT_FUNCTIONS(double, )

// The value of the lane whose number differs in the bits of `distance`. The whole warp calls it.
template <class T> TW_INLINE T shuffle(T x, int distance) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &x, sizeof x);
  for (u32& part : words) part = hardware::shuffle(part, distance);
  memcpy(&x, words, sizeof x);
  return x;
}

TW_INLINE i32 dot_int8(u32 a, u32 b, i32 c) { return hardware::dot(true, true, a, b, c); }
TW_INLINE i32 dot_uint8(u32 a, u32 b, i32 c) { return hardware::dot(false, false, a, b, c); }
TW_INLINE i32 dot_uint8_int8(u32 a, u32 b, i32 c) { return hardware::dot(false, true, a, b, c); }

// The whole warp calls these. Each lane holds a few words of each operand and 4 of the sums, as
// PTX's mma lays down.
#define TW_TILE_PRODUCT(name, Sum, ...)                               \
  TW_INLINE void name(const u32* left, const u32* right, Sum* sums) { \
    hardware::mma(__VA_ARGS__, sums, left, right);                    \
  }
TW_TILE_PRODUCT(mma_float16, float, false)
TW_TILE_PRODUCT(mma_bfloat16, float, true)
TW_TILE_PRODUCT(mma_int8, i32, true, true)
TW_TILE_PRODUCT(mma_uint8, i32, false, false)
TW_TILE_PRODUCT(mma_uint8_int8, i32, false, true)
TW_TILE_PRODUCT(mma_int8_uint8, i32, true, false)

// Stores `value` if the place still holds what has been `seen`. If not, it is seen afresh.
template <class T> TW_INLINE bool replace(T* place, T& seen, T value) {
  typedef typename Wrapping<sizeof(T)>::Word Word;
  const Word expected = bits_as<Word>(seen), wanted = bits_as<Word>(value);
  const Word found = wanted == expected ? expected : atomicCAS((Word*)place, expected, wanted);
  seen = bits_as<T>(found);
  return found == expected;
}

#define TW_BY_REPLACING(f) for (auto seen = peek(place); !replace(place, seen, f(seen, x));) {}
#define TW_ATOMIC_EXTREME(name, native)                                                  \
  template <class T> TW_INLINE void atomic_##name(T* place, T x) { native(place, x); }   \
  TW_INLINE void atomic_##name(float* place, float x) { TW_BY_REPLACING(name) }          \
  TW_INLINE void atomic_##name(double* place, double x) { TW_BY_REPLACING(name) }
TW_ATOMIC_EXTREME(maximum, atomicMax)
TW_ATOMIC_EXTREME(minimum, atomicMin)

template <class T> TW_INLINE void atomic_add(T* place, T x) {
  atomicAdd((typename Wrapping<sizeof(T)>::Word*)place, word(x));
}
TW_INLINE void atomic_add(double* place, double x) { atomicAdd(place, x); }
// In global memory the instruction flushes subnormals to zero. Beside 2^-100 they round away.
TW_INLINE void atomic_add(float* place, float x) {
  if (!(absolute(x) < 0x1p-100f)) atomicAdd(place, x);
  else if (x != 0) TW_BY_REPLACING(add)
}

// Records a failed bounds check for the host, and gives 0.
template <class T> TW_INLINE T fail(i32* status, i32 code) {
  atomicMax(status, code);
  return 0;
}

}  // namespace tw
