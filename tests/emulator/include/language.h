// The parts of the CUDA language that generated kernels use, for a C++ compiler.
#pragma once
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static __attribute__((section("shared_memory")))
#define alignas(bytes) __attribute__((aligned(bytes)))
#define __align__ alignas
#define UNCHECKED __attribute__((no_sanitize_address, noinline))

extern "C" {
extern unsigned emulated_thread, emulated_block;
void emulated_fault(int status);
void emulated_block_barrier();
void emulated_warp_barrier();
unsigned long emulated_shuffle(unsigned long value, int distance);
const void *const *emulated_gather(const void *own);
void emulated_check(const void *address, unsigned long size, unsigned long alignment);
void emulated_copy_later(void *to, const void *from, unsigned size);
void emulated_commit();
void emulated_wait(int groups);
char *emulated_dynamic_shared();
}

struct Index { unsigned x; };
UNCHECKED static Index thread_index() { return {emulated_thread}; }
UNCHECKED static Index block_index() { return {emulated_block}; }
#define threadIdx thread_index()
#define blockIdx block_index()
#define __syncwarp(mask)
#define __syncthreads emulated_block_barrier

static inline void require_alignment(const void *address, unsigned long bytes) {
  if ((unsigned long)address % bytes) emulated_fault(716);
}

struct alignas(16) uint4 {
  unsigned x, y, z, w;
  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4 &other) { require_alignment(&other, 16), *this = other; }
  void operator=(const uint4 &other) { require_alignment(this, 16), x = other.x, y = other.y, z = other.z, w = other.w; }
};
#define make_uint4 uint4
template <class T> static inline T __ldca(const T *from) { return *from; }
template <class T> static inline T __ldg(const T *from) { return *from; }
template <class T> static inline void __stwb(T *to, T value) { *to = value; }

#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
#define __double_as_longlong(value) __builtin_bit_cast(long long, value)

template <class T> static inline T min(T a, T b) { return a < b ? a : b; }
template <class T> static inline T max(T a, T b) { return a > b ? a : b; }
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
static inline float sqrt(float x) { return __builtin_sqrtf(x); }
static inline double sqrt(double x) { return __builtin_sqrt(x); }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
static inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
static inline float fabs(float x) { return __builtin_fabsf(x); }
static inline double fabs(double x) { return __builtin_fabs(x); }

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != 0xffffffff || distance < 0 || distance > 31) emulated_fault(715);
  unsigned long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulated_shuffle(bits, distance);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T> UNCHECKED static T parameter(const char *buffer, int offset) { return *(const T *)(buffer + offset); }

// An address in shared memory is its distance from the start of the launch's dynamic part.
static inline unsigned long __cvta_generic_to_shared(const void *address) { return (const char *)address - emulated_dynamic_shared(); }

__shared__ __attribute__((used)) char keeps_the_section;
extern "C" __attribute__((visibility("hidden"))) char __start_shared_memory[], __stop_shared_memory[];
extern "C" { char *shared_range[] = {__start_shared_memory, __stop_shared_memory}; }
