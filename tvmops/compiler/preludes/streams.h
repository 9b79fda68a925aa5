// What lean kernels use, in either language. Each access is at a 32-bit number of elements from a base.
#define misalignment_at(base, at) misalignment(AT(base, at))
#define load_one(base, at) GET(AT(base, at))
#define store_one(base, at, value) PUT(AT(base, at), value)
#define load_constant(base, at) GET_CONSTANT(AT(base, at))
#define load_vector(base, at, x, y, z, w) load_global(AT(base, at), x, y, z, w)
#define store_vector(base, at, x, y, z, w) store_global(AT(base, at), x, y, z, w)

// The same 16 bytes at an address that is aligned only to an element, whose bytes the name gives.
#define WORD(b, at, n) (GLOBAL uint *)AT(b, at) + n
#define HALF(b, at, n) (GLOBAL ushort *)AT(b, at) + n
#define GET_4(b, at, n, word) word = GET(WORD(b, at, n))
#define PUT_4(b, at, n, word) PUT(WORD(b, at, n), word)
#define GET_2(b, at, n, word) word = GET(HALF(b, at, 2 * n)) | (uint)GET(HALF(b, at, 2 * n + 1)) << 16
#define PUT_2(b, at, n, word) PUT(HALF(b, at, 2 * n), (ushort)(word)), PUT(HALF(b, at, 2 * n + 1), (ushort)((word) >> 16))
#define EACH_WORD(move, b, at, x, y, z, w) move(b, at, 0, x), move(b, at, 1, y), move(b, at, 2, z), move(b, at, 3, w)
#define load_by_4(b, at, x, y, z, w) EACH_WORD(GET_4, b, at, x, y, z, w)
#define load_by_2(b, at, x, y, z, w) EACH_WORD(GET_2, b, at, x, y, z, w)
#define store_by_4(b, at, x, y, z, w) EACH_WORD(PUT_4, b, at, x, y, z, w)
#define store_by_2(b, at, x, y, z, w) EACH_WORD(PUT_2, b, at, x, y, z, w)

#ifndef HAS_OWN_ROUNDING_AND_CLAMPS
INLINE ushort float32_to_bfloat16(float value) {
  uint bits = value == value ? as_uint(value) : 0x7fc00000;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE uint pair_to_bfloat16(float low, float high) {
  return float32_to_bfloat16(low) | (uint)float32_to_bfloat16(high) << 16;
}

INLINE float at_most(float x, float limit) { return x > limit || limit != limit ? limit : x; }
INLINE float at_least(float x, float limit) { return x < limit || limit != limit ? limit : x; }
#endif
