// Stands in for NVIDIA's header. A lane holds the eight sums from position 8·lane, and the factors that those need.
#pragma once
namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static constexpr bool by_rows = true; };
struct col_major { static constexpr bool by_rows = false; };
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment;
template <class T, class Layout> struct fragment<matrix_a, 16, 16, 16, T, Layout> { float row[16]; };
template <class T, class Layout> struct fragment<matrix_b, 16, 16, 16, T, Layout> { float columns[16][8]; };
template <> struct fragment<accumulator, 16, 16, 16, float> { float sums[8]; };
using Sums = fragment<accumulator, 16, 16, 16, float>;

static inline int own_row() { return threadIdx.x % 32 / 2; }
static inline int own_column() { return threadIdx.x % 2 * 8; }

// The programming guide's rules: a 256-bit aligned pointer, a pitch of whole 16 bytes, and one call by the whole warp.
template <class T> static void enter(const T *start, unsigned pitch) {
  require_alignment(start, 32), require_alignment((const T *)0 + pitch, 16);
  if (emulated_shuffle((unsigned long)start, 31) != (unsigned long)start) emulated_fault(715);
}

template <class Layout, class T> static float element(const T *start, unsigned pitch, int row, int column) {
  return Layout::by_rows ? start[row * pitch + column] : start[column * pitch + row];
}

template <class T, class L> static void load_matrix_sync(fragment<matrix_a, 16, 16, 16, T, L> &a, const T *start, unsigned pitch) {
  enter(start, pitch);
  for (int term = 0, row = own_row(); term < 16; term++) a.row[term] = element<L>(start, pitch, row, term);
}

template <class T, class L> static void load_matrix_sync(fragment<matrix_b, 16, 16, 16, T, L> &b, const T *start, unsigned pitch) {
  enter(start, pitch);
  for (int term = 0, column = own_column(); term < 16; term++)
    for (int j = 0; j < 8; j++) b.columns[term][j] = element<L>(start, pitch, term, column + j);
}

template <class A, class B> UNCHECKED static void mma_sync(Sums &result, const A &a, const B &b, const Sums &given) {
  result = given;
  for (int term = 0; term < 16; term++)
    for (int j = 0; j < 8; j++) result.sums[j] += a.row[term] * b.columns[term][j];
}

static inline void fill_fragment(Sums &result, float value) {
  for (float &sum : result.sums) sum = value;
}

static inline void store_matrix_sync(float *start, const Sums &given, unsigned pitch, layout_t) {
  enter(start, pitch);
  for (int j = 0; j < 8; j++) start[own_row() * pitch + own_column() + j] = given.sums[j];
}
}
