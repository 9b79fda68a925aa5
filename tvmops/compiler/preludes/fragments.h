// NVIDIA's header loads a fragment of bfloat16 without saying that it is in shared memory, which rules out LDSM. This is
// the same instruction with that word. The layout of a fragment is not documented, and nothing here depends on it.
#ifdef __CUDA_MMA_H__
#define LOAD_FRAGMENT(use, order, letters)                                                                          \
  INLINE void load_fragment(nvcuda::wmma::fragment<nvcuda::wmma::use, 16, 16, 16, nv_bfloat16, nvcuda::wmma::order> &to, \
                            const nv_bfloat16 *from, uint pitch) {                                                  \
    uint *words = (uint *)&to, address = __cvta_generic_to_shared(from);                                            \
    asm volatile("wmma.load." letters ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;"                          \
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])                               \
                     : "r"(address), "r"(pitch) : "memory");                                                        \
  }
LOAD_FRAGMENT(matrix_a, row_major, "a.sync.aligned.row")
LOAD_FRAGMENT(matrix_a, col_major, "a.sync.aligned.col")
LOAD_FRAGMENT(matrix_b, row_major, "b.sync.aligned.row")
LOAD_FRAGMENT(matrix_b, col_major, "b.sync.aligned.col")
#else
#define load_fragment nvcuda::wmma::load_matrix_sync
#endif
