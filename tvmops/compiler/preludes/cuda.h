// What generated CUDA C uses besides the language itself.
#include <cuda_fp16.h>

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define INLINE static __device__ __forceinline__

INLINE float as_float(uint bits) { return __uint_as_float(bits); }
INLINE float as_float(int bits) { return __uint_as_float(bits); }
INLINE uint as_uint(float value) { return __float_as_uint(value); }
INLINE uint as_uint(int value) { return value; }
INLINE int as_int(float value) { return __float_as_uint(value); }
INLINE int as_int(uint value) { return value; }
INLINE double as_double(uint64_t bits) { return __longlong_as_double(bits); }
INLINE double as_double(int64_t bits) { return __longlong_as_double(bits); }
INLINE uint64_t as_ulong(double value) { return __double_as_longlong(value); }
INLINE uint64_t as_ulong(int64_t value) { return value; }
INLINE int64_t as_long(double value) { return __double_as_longlong(value); }
INLINE int64_t as_long(uint64_t value) { return value; }

INLINE float float16_to_float32(ushort bits) { return __half2float(__ushort_as_half(bits)); }
INLINE ushort float32_to_float16(float value) { return __half_as_ushort(__float2half_rn(value)); }

// The first of two numbers goes into the low half of the word.
INLINE uint pair_to_float16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return float32_to_float16(low) | (uint)float32_to_float16(high) << 16;
#endif
}

#if __CUDA_ARCH__ >= 800
#define HAS_OWN_ROUNDING_AND_CLAMPS
INLINE uint pair_to_bfloat16(float low, float high) {
  uint word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
INLINE ushort float32_to_bfloat16(float value) { return pair_to_bfloat16(value, 0); }

INLINE float at_most(float x, float limit) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit)); return x; }
INLINE float at_least(float x, float limit) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit)); return x; }
#endif

// No result of these needs subnormal numbers, whose handling would take three more instructions.
INLINE float approximate_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float approximate_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float approximate_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

#define misalignment(address) ((int)((uint64_t)(address) & 15))

// The intrinsics ask for the usual caching. With plain accesses, the compiler merges a vector with the single
// elements in the other branch, and splits it.
INLINE void unpack(uint4 words, uint &x, uint &y, uint &z, uint &w) { x = words.x, y = words.y, z = words.z, w = words.w; }
#define load_global(from, ...) unpack(__ldca((const uint4 *)(from)), __VA_ARGS__)
#define load_shared(from, ...) unpack(*(const uint4 *)(from), __VA_ARGS__)
#define store_global(to, ...) __stwb((uint4 *)(to), make_uint4(__VA_ARGS__))
#define store_shared(to, ...) *(uint4 *)(to) = make_uint4(__VA_ARGS__)

// The assembler would sooner compute a value anew on each trip of a loop than hold it, but it never repeats a shuffle.
// All lanes of the warp must come.
template <class T> INLINE T pinned(T value) { return __shfl_xor_sync(0xffffffff, value, 0); }
#define address_bits(pointer) (uint64_t)(pointer)
#define with_bits(pointer, bits) (decltype(pointer))(bits)
#define keep_branch() __syncwarp(__activemask())
#define mul_hi __umulhi

#define GLOBAL
#define AT(base, at) ((base) + (uint)(at))
#define GET __ldca
#define PUT __stwb
// For what the kernel does not write, and many threads read.
#define GET_CONSTANT __ldg

// The value of the lane whose number differs from ours in the bit `distance`.
template <class T> INLINE T exchange(T value, int distance) { return __shfl_xor_sync(0xffffffff, value, distance); }

// TVM cannot choose between two pointers.
#define either(condition, yes, no) ((condition) ? (yes) : (no))

// Integer parameters that can be indexed.
template <int count> struct Packed { int64_t cells[count]; };
#define packed_cell(packed, at) (packed).cells[at]
#define as_pointer(address) (uchar *)(address)
