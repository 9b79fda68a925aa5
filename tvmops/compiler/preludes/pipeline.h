// The instructions of the pipelined product, from sm_80. An offset is in bytes, into the launch's shared memory.
extern __shared__ __align__(1024) uchar pipeline_memory[];

INLINE uint shared_address(int offset) { return (uint)__cvta_generic_to_shared(pipeline_memory) + offset; }

// Of 16 bytes, `size` are read and the others become 0. They are there once `await_copies` has waited for their group.
INLINE void copy_later(int offset, const void *from, int size) {
  uint to = shared_address(offset);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(size) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> INLINE void await_groups() { asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory"); }
#define await_copies(pending) await_groups<pending>()

// Four matrices of 8 by 8. Each lane names a row of one, and receives two elements of each.
INLINE void load_rows(int offset, uint &x, uint &y, uint &z, uint &w) {
  uint from = shared_address(offset);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(from) : "memory");
}
INLINE void load_columns(int offset, uint &x, uint &y, uint &z, uint &w) {
  uint from = shared_address(offset);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(from) : "memory");
}

// Add the product of 16 by 16 and 16 by 8 elements to 16 by 8 sums.
INLINE void multiply_float16(float &p, float &q, float &r, float &s, uint a, uint b, uint c, uint d, uint e, uint f) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(p), "+f"(q), "+f"(r), "+f"(s) : "r"(a), "r"(b), "r"(c), "r"(d), "r"(e), "r"(f));
}
INLINE void multiply_bfloat16(float &p, float &q, float &r, float &s, uint a, uint b, uint c, uint d, uint e, uint f) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(p), "+f"(q), "+f"(r), "+f"(s) : "r"(a), "r"(b), "r"(c), "r"(d), "r"(e), "r"(f));
}

// The sums go out through the same memory.
struct __align__(8) Pair { float first, second; };
#define put_sums(offset, first, second) *(Pair *)(pipeline_memory + (offset)) = Pair{first, second}
#define get_sums(offset, ...) load_shared(pipeline_memory + (offset), __VA_ARGS__)
