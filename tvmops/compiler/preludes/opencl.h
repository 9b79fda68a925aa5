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

#define LOAD(from, a, b, c, d) \
  do { uint4 words = vload4(0, from); a = words.x, b = words.y, c = words.z, d = words.w; } while (0)
#define load_global(from, x, y, z, w) LOAD((const __global uint *)(from), x, y, z, w)
#define load_shared(from, x, y, z, w) LOAD((const __local uint *)(from), x, y, z, w)
#define store_global(to, x, y, z, w) vstore4((uint4)(x, y, z, w), 0, (__global uint *)(to))
#define store_shared(to, x, y, z, w) vstore4((uint4)(x, y, z, w), 0, (__local uint *)(to))
