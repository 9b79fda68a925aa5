// Models of the PTX instructions that kernels write as assembly, after NVIDIA's "Parallel Thread Execution ISA".
// Each has the instruction's name, and takes its operands in their order. One that is missing here fails to compile.
#pragma once
namespace ptx {

static inline unsigned bits_of(float value) { return __builtin_bit_cast(unsigned, value); }
static inline float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline float flushed(float x) { return bits_of(x) & 0x7f800000 ? x : from_bits(bits_of(x) & 0x80000000); }

// An approximation has the worst error that the manual allows. Its sign depends on the argument, as if at random.
static inline int sign_for(float x) { return bits_of(x) * 2654435761u >> 31 ? 1 : -1; }
static inline float off_by(int units, float exact) {
  unsigned size = bits_of(exact) & 0x7fffffff;
  return size < 0x00800004 || size > 0x7f7ffffb ? flushed(exact) : from_bits(bits_of(exact) + units);
}

// "2 ulp from correctly rounded result", and exactly 1 at 0.
static void ex2_approx_ftz_f32(float &d, float a) { d = flushed(a) == 0 ? 1 : off_by(2 * sign_for(a), __builtin_exp2(a)); }
// 1 ulp.
static void rcp_approx_ftz_f32(float &d, float a) { d = off_by(sign_for(a), 1 / flushed(a)); }
// 2^-22: absolute between 0.5 and 2, and else relative.
static void lg2_approx_ftz_f32(float &d, float a) {
  double exact = __builtin_log2(flushed(a)), error = 0x1p-22 * (a > 0.5f && a < 2 ? 1 : __builtin_fabs(exact));
  d = __builtin_isfinite(exact) ? exact + sign_for(a) * error : exact;
  if (__builtin_fabs(d - exact) > error) d = __builtin_nextafterf(d, exact);
}

const unsigned CANONICAL_NAN = 0x7fffffff;
static void min_NaN_f32(float &d, float a, float b) { d = a != a || b != b ? from_bits(CANONICAL_NAN) : a < b || (a == b && bits_of(a) >> 31) ? a : b; }
static void max_NaN_f32(float &d, float a, float b) { d = a != a || b != b ? from_bits(CANONICAL_NAN) : a > b || (a == b && bits_of(b) >> 31) ? a : b; }

// The operand a goes to the upper half of d, and b to the lower.
static inline unsigned to_f16(float x) { return x != x ? 0x7fff : __builtin_bit_cast(unsigned short, (_Float16)x); }
static inline unsigned to_bf16(float x) { return x != x ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16; }
static void cvt_rn_f16x2_f32(unsigned &d, float a, float b) { d = to_f16(a) << 16 | to_f16(b); }
static void cvt_rn_bf16x2_f32(unsigned &d, float a, float b) { d = to_bf16(a) << 16 | to_bf16(b); }

UNCHECKED static char *shared_at(unsigned address) {
  char *place = emulated_dynamic_shared() + address;
  emulated_check(place, 16, 16);
  return place;
}

// Only `given` bytes are read, and the others become 0.
UNCHECKED static void cp_async_cg_shared_global(unsigned to, const void *from, int size, unsigned given) {
  if (size != 16 || given > 16) emulated_fault(715);
  require_alignment(from, 16);
  if (given) emulated_check(from, given, 1);
  emulated_copy_later(shared_at(to), from, given);
}
static void cp_async_commit_group() { emulated_commit(); }
// A warpgroup's product sees a thread's copies only after a fence.
static bool has_unpublished_copies[1024];
UNCHECKED static void cp_async_wait_group(int pending) { emulated_wait(pending), has_unpublished_copies[threadIdx.x] = true; }

// Lanes 8m to 8m + 7 give the rows of matrix m. Four neighbouring lanes receive a row, or transposed a column.
UNCHECKED static void load_matrices(unsigned *(&d)[4], unsigned address, bool transposed) {
  auto rows = (const unsigned short *const *)emulated_gather(shared_at(address));
  int lane = threadIdx.x % 32, line = lane / 4, first = lane % 4 * 2;
  for (int m = 0; m < 4; m++, rows += 8)
    *d[m] = transposed ? rows[first][line] | rows[first + 1][line] << 16 : rows[line][first] | rows[line][first + 1] << 16;
  emulated_warp_barrier();
}
#define LOAD_MATRICES(name, transposed)                                                                \
  UNCHECKED static void name(unsigned &d0, unsigned &d1, unsigned &d2, unsigned &d3, unsigned address) { \
    unsigned *d[] = {&d0, &d1, &d2, &d3};                                                              \
    load_matrices(d, address, transposed);                                                             \
  }
LOAD_MATRICES(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
LOAD_MATRICES(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

// "Matrix Fragments for mma.m16n8k16 with floating point type": where element i of a lane lies in its matrix.
struct Place { int row, column; };
static inline Place in_a(int lane, int i) { return {lane / 4 + (i % 4 >= 2 ? 8 : 0), lane % 4 * 2 + i % 2 + (i >= 4 ? 8 : 0)}; }
static inline Place in_b(int lane, int i) { return {lane % 4 * 2 + i % 2 + (i >= 2 ? 8 : 0), lane / 4}; }
static inline Place in_c(int lane, int i) { return {lane / 4 + (i >= 2 ? 8 : 0), lane % 4 * 2 + i % 2}; }

static inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static inline float from_bf16(unsigned short bits) { return from_bits(bits << 16); }

// Each lane puts its elements where the manual says, and the whole warp then multiplies the matrices.
UNCHECKED static void multiply(float *(&d)[4], const unsigned (&words)[6], const float (&c)[4], float (*widen)(unsigned short)) {
  static float matrices[32][16][16 + 8];
  auto &factors = matrices[threadIdx.x / 32];
  int lane = threadIdx.x % 32;
  for (int i = 0; i < 8; i++) factors[in_a(lane, i).row][in_a(lane, i).column] = widen(words[i / 2] >> i % 2 * 16);
  for (int i = 0; i < 4; i++) factors[in_b(lane, i).row][16 + in_b(lane, i).column] = widen(words[4 + i / 2] >> i % 2 * 16);
  emulated_warp_barrier();
  for (int i = 0; i < 4; i++) {
    Place own = in_c(lane, i);
    *d[i] = c[i];
    for (int term = 0; term < 16; term++) *d[i] += factors[own.row][term] * factors[term][16 + own.column];
  }
  emulated_warp_barrier();
}
#define MULTIPLY(type)                                                                                              \
  UNCHECKED static void mma_sync_aligned_m16n8k16_row_col_f32_##type##_##type##_f32(                                \
      float &d0, float &d1, float &d2, float &d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,  \
      unsigned b1, float c0, float c1, float c2, float c3) {                                                        \
    float *d[] = {&d0, &d1, &d2, &d3};                                                                              \
    multiply(d, {a0, a1, a2, a3, b0, b1}, {c0, c1, c2, c3}, from_##type);                                           \
  }
MULTIPLY(f16)
MULTIPLY(bf16)
}
