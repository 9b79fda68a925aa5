// What generated OpenCL C uses besides the language itself.
#pragma OPENCL FP_CONTRACT OFF

// vload_half and vstore_half work without cl_khr_fp16.
float float16_to_float32(ushort bits) { return vload_half(0, (const __private half *)&bits); }

ushort float32_to_float16(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (__private half *)&bits);
  // Some implementations round a NaN's payload away.
  return value == value ? bits : 0x7e00;
}

#define INLINE

// The first of two numbers goes into the low half of the word.
uint pair_to_float16(float low, float high) { return float32_to_float16(low) | (uint)float32_to_float16(high) << 16; }

// A buffer made from a host pointer may start at any element, so an offset into it does not tell this.
#define misalignment(address) ((int)((size_t)(address) & 15))

// These take addresses that are aligned to 16 bytes, and say so through the pointer's type. vload4 and vstore4 promise
// only the alignment of one word, so a driver may split them.
#define LOAD(from, a, b, c, d) do { uint4 words = *(from); a = words.x, b = words.y, c = words.z, d = words.w; } while (0)
#define load_global(from, x, y, z, w) LOAD((const __global uint4 *)(from), x, y, z, w)
#define load_shared(from, x, y, z, w) LOAD((const __local uint4 *)(from), x, y, z, w)
#define store_global(to, x, y, z, w) *(__global uint4 *)(to) = (uint4)(x, y, z, w)
#define store_shared(to, x, y, z, w) *(__local uint4 *)(to) = (uint4)(x, y, z, w)

#define keep_branch()
#define GLOBAL __global
#define AT(base, at) ((base) + (uint)(at))
#define GET(from) (*(from))
#define PUT(to, value) (*(to) = (value))
#define GET_CONSTANT GET

// TVM cannot choose between two pointers.
#define either(condition, yes, no) ((condition) ? (yes) : (no))
